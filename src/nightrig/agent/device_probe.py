"""The one check that a device computes correctly. The agent and the replay of recordings both use it."""

from __future__ import annotations

import importlib
import random

_sizes = random.Random()  # Suites seed the shared generator, and must not see it advance.


def probe_device(device: str) -> str:
    """Sums a vector of ones on `device`. Returns what went wrong, or an empty string if the sum is right.

    A broken device may raise nothing and return old memory. So the length is chosen at random, and the
    result of an earlier probe is unlikely to be right for this one.
    """
    torch = importlib.import_module("torch")
    size = _sizes.randrange(4, 64)
    try:
        total = torch.ones(size, device=device).sum().item()
    except Exception as error:
        return f"a sum of ones raised {type(error).__name__}: {error}"
    return "" if total == size else f"the sum of {size} ones came out as {total}"
