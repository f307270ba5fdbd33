"""Collects the evidence of a crash or a hang: stacks, core files and device logs."""
