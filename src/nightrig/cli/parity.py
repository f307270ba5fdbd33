"""`nightrig parity` is `python -m nightrig.parity`, which also runs without the orchestrator."""

from nightrig.parity.cli import EXAMPLES, add_arguments, main

__all__ = ["EXAMPLES", "add_arguments", "main"]
