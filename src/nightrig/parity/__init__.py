"""Checks that a torch device computes what the CPU does."""
