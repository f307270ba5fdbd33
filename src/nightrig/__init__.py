"""A CI orchestrator for PyTorch accelerator backends.

This file is copied into every job beside `agent` and `parity`, so it imports nothing.
"""

__version__ = "0.1.0"
