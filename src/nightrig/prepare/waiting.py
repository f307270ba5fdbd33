"""Waits that a cancel ends."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Callable, Iterator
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
