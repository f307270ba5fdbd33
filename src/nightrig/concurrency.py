"""Runs work in parallel threads, cancels it on Ctrl-C or SIGTERM, and takes file locks."""

import contextlib
import fcntl
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from nightrig.errors import Cancelled

T = TypeVar("T")

POLL = 0.05


def in_background(action: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not hold up the interpreter's exit."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def result(future: Future[T], cancel: threading.Event) -> T:
    while not wait([future], POLL).done:
        if cancel.is_set():
            raise Cancelled
    return future.result()


def cancellable(action: Callable[[], T], cancel: threading.Event) -> T:
    """Call something that blocks. A cancel abandons it."""
    if cancel.is_set():
        raise Cancelled
    return result(in_background(action), cancel)


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[int | None]:
    """The descriptor of an exclusive lock, or None if it is taken.

    A child that inherits the descriptor holds the lock until it ends too, which `filelock` cannot offer.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = descriptor
        except BlockingIOError:
            held = None
        yield held
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def exclusively(path: Path, cancel: threading.Event, waiting: Callable[[], None]) -> Iterator[int]:
    """One thread or process at a time. `waiting` is called once, if another is ahead."""
    told = False
    while True:
        with claimed(path) as descriptor:
            if descriptor is not None:
                yield descriptor
                return
        if not told:
            told = True
            waiting()
        if cancel.wait(POLL):
            raise Cancelled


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


def in_parallel(work: Callable[[T], R], items: Iterable[T], limit: int) -> list[R]:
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
