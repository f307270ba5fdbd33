"""Finds out why a test failed, by running it again: the command `explain`, and the option `run --explain`."""
