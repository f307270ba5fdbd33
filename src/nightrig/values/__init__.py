"""The frozen values that pass between stages. Stages import these, never each other."""
