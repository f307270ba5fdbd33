"""Reads baselines of known failures, compares results with them, and updates them."""
