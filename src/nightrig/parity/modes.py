"""The ways to execute a function: `eager`, `compile` or `compile:BACKEND`."""

from collections.abc import Callable
from typing import Any

import torch

from nightrig.parity import settings

EAGER = "eager"
TRACED = "compile:aot_eager"
"""This mode captures and differentiates a graph, as every compiler does, but generates no code."""


def selected() -> tuple[str, ...]:
    """Returns the modes that NIGHTRIG_PARITY_MODES names, after checking them."""
    modes = settings.words("NIGHTRIG_PARITY_MODES") or (EAGER, TRACED)
    for mode in modes:
        if mode != EAGER:
            backend_of(mode)
    return modes


def backend_of(mode: str) -> str:
    kind, _, backend = mode.partition(":")
    if kind != "compile":
        raise settings.SettingError(f"{mode!r} is not a mode: use eager, compile or compile:BACKEND")
    return backend or "inductor"


def prepare(function: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """Returns `function` ready to run in `mode`."""
    if mode == EAGER:
        return function

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Past its recompilation limit, or at a graph break, torch.compile would quietly run eagerly.
    torch.compiler.reset()
    return torch.compile(entry, backend=backend_of(mode), fullgraph=True, dynamic=False)
