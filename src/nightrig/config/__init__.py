"""Loads the YAML files and expands the matrix into jobs. Mistakes become `file:line` messages."""
