"""Keeps a program that ends with `backward()` from aborting on its way out."""

import contextlib
import time
from pathlib import Path


def let_autograd_rest() -> None:
    """Autograd's thread frees its last tensors just after `backward` returns, and ours need the GIL for that.

    If the interpreter has begun to exit by then, the process aborts.
    """
    with contextlib.suppress(OSError):
        threads = [f for f in Path("/proc/self/task").glob("*/stat") if "(pt_autograd" in f.read_text()]
        for _ in range(500 if threads else 0):
            time.sleep(0.01)
            if not any(") R " in thread.read_text() for thread in threads):
                return
