"""Checks that a torch device computes what the CPU does. See docs/parity.md."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nightrig.parity.assertions import assert_gradients, assert_matches
    from nightrig.parity.autotests import autotest
    from nightrig.parity.generators import constant, integer, module, nothing, oneof, real, tensor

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

_HOMES = {"assert_gradients": "assertions", "assert_matches": "assertions", "autotest": "autotests"}


def __getattr__(name: str) -> Any:
    """Import late: the command line and the recorder's start-up do without torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'generators')}"), name)
