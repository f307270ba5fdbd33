"""The load stage: YAML files become values, and mistakes become `file:line` messages."""
