"""Checks a recording's calls in worker processes. Only the workers import torch."""
