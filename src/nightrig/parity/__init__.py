"""Checks that a torch device computes what the CPU does. See docs/parity.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nightrig.parity.assertions import assert_gradients, assert_matches
    from nightrig.parity.autotests import autotest, constant, integer, module, nothing, oneof, real, tensor

__all__ = [
    "assert_gradients",
    "assert_matches",
    "autotest",
    "constant",
    "integer",
    "module",
    "nothing",
    "oneof",
    "real",
    "tensor",
]


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that the command line can start without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "assertions" if name.startswith("assert_") else "autotests"
    return getattr(import_module(f"{__name__}.{module}"), name)
