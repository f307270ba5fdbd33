"""Asks the device for a known value. A poisoned one may raise nothing and return stale memory."""

from __future__ import annotations

import os
import sys

from nightrig_startup import device_use  # type: ignore[import-not-found]

TYPE = os.environ.get("NIGHTRIG_DEVICE", "cpu")


def in_use() -> bool:
    """Whether this process has opened the device. A probe must not be the first to: that breaks forking."""
    if TYPE == "cpu":
        return False
    device_use.sample()
    module = getattr(sys.modules.get("torch"), TYPE, None)
    try:
        return module is not None and bool(getattr(module, "is_initialized", lambda: True)())
    except Exception:
        return True


def probe() -> str:
    """What is wrong; empty if nothing is."""
    torch = sys.modules["torch"]
    # A new value each time, so that the memory of the last probe cannot pass for this one's result.
    size = 4 + os.urandom(1)[0] % 60
    with device_use.ignored():
        try:
            total = torch.ones(size, device=TYPE).sum().item()
        except Exception as error:
            return f"a sum of ones raised {type(error).__name__}: {error}"
        device_use.forget_peak()
    return "" if total == size else f"the sum of {size} ones came out as {total}"
