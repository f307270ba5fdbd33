"""Gets a native stack where there are no cores: a crashed thread waits until its stack has been read.

The signal handler is libc's `pause`, so none of our code runs in the broken process. The supervisor finds
the thread by its signal mask: every signal is blocked, except the fatal ones that did not arrive.
"""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import re
import signal
from pathlib import Path

FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)

_SA_ONSTACK = 0x08000000
_LAST_SIGNAL = 64


class _SigAction(ctypes.Structure):
    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_uint64 * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _bit(number: int) -> int:
    return 1 << (number - 1)


def _set_action(action: _SigAction) -> None:
    for number in FATAL_SIGNALS:
        ctypes.CDLL(None).sigaction(number, ctypes.byref(action), None)


def install() -> None:
    """Installs the handler in this process."""
    action = _SigAction(handler=ctypes.cast(ctypes.CDLL(None).pause, ctypes.c_void_p), flags=_SA_ONSTACK)
    action.mask[0] = (1 << _LAST_SIGNAL) - 1 - sum(map(_bit, FATAL_SIGNALS))
    _set_action(action)
    os.register_at_fork(after_in_child=_uninstall)


def _uninstall() -> None:
    """Lets a forked child really die, since its parent waits for that and no supervisor watches it."""
    faulthandler.disable()  # A rank enables it again, which works only if it knows that its handler is gone.
    _set_action(_SigAction())


def paused_thread(pid: int) -> tuple[int, int] | None:
    """Returns the thread that waits in the handler and its signal, or None if no thread does."""
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with contextlib.suppress(OSError):
            found = re.search(rb"^SigBlk:\s*(\w+)", status.read_bytes(), re.MULTILINE)
            mask = int(found[1], 16) if found else 0
            blocked = [number for number in FATAL_SIGNALS if mask & _bit(number)]
            if mask & _bit(_LAST_SIGNAL) and len(blocked) == 1:
                return int(status.parent.name), blocked[0]
    return None
