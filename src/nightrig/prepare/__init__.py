"""Holds what all runtimes share to make a job's environment: steps, wheel builds and variables."""
