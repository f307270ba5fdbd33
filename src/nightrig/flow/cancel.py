"""Ctrl-C and SIGTERM: stop the work, and be done within the 7.5 s that GitHub Actions allows."""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from nightrig.errors import Cancelled
from nightrig.prepare.waiting import in_background

T = TypeVar("T")
R = TypeVar("R")

GRACE = 5.0
"""For attempts to stop. The rest of the time is for the partial report."""


@contextlib.contextmanager
def on_signals() -> Iterator[threading.Event]:
    """The event is set by a signal; nothing is interrupted."""
    cancel = threading.Event()
    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        wanted.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda *_: cancel.set()) for number in wanted}
    try:
        yield cancel
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def side_by_side(work: Callable[[T], R], items: Iterable[T], limit: int) -> list[R]:
    """Start `work` on each item in order, `limit` at a time. An error is raised once all have ended."""
    slots = threading.Semaphore(limit)
    futures = []
    for item in items:
        slots.acquire()
        futures.append(in_background(functools.partial(work, item)))
        futures[-1].add_done_callback(lambda _: slots.release())
    for future in futures:
        future.exception()
    return [future.result() for future in futures]


def unless_cancelled(work: Callable[[], T], cancel: threading.Event, grace: float = GRACE) -> T:
    """Wait for `work`. After a cancel it has `grace` seconds; then it is left, and its children killed."""
    future, done = in_background(work), threading.Event()
    future.add_done_callback(lambda _: done.set())
    deadline = float("inf")
    while not done.wait(0.05):
        if cancel.is_set():
            deadline = min(deadline, time.monotonic() + grace)
        if time.monotonic() >= deadline:
            _kill_children()
            raise Cancelled
    return future.result()


def _kill_children() -> None:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                os.kill(int(stat.parent.name), signal.SIGKILL)
