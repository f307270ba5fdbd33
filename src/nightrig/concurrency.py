"""Runs work in parallel threads, cancels it on Ctrl-C or SIGTERM, and takes file locks.

All threads here are daemons, so that a cancelled run does not wait for a download to end.
"""

import contextlib
import fcntl
import functools
import math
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
R = TypeVar("R")

POLL = 0.05
"""Seconds between two checks for a cancel."""

GRACE = 5.0
"""Seconds that attempts get to stop after a cancel, before the partial report is written."""


class Stop(threading.Event):
    """An event that counts as set when its parent is, or from a given time on. It knows why it was set."""

    def __init__(self, parent: threading.Event, reason: str, at: float = math.inf) -> None:
        """`at` is a `time.time()`."""
        super().__init__()
        self._parent, self._reason, self._at = parent, reason, at

    def is_set(self) -> bool:
        return super().is_set() or time.time() >= self._at or self._parent.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.is_set() and (left := deadline - time.monotonic()) > 0:
            super().wait(min(left, POLL))
        return self.is_set()

    @property
    def reason(self) -> str:
        """The reason of the outermost event that is set. It is empty for a cancel, and if none is set."""
        if self._parent.is_set():
            return stop_reason(self._parent)
        return self._reason if self.is_set() else ""


def stop_reason(event: threading.Event) -> str:
    return event.reason if isinstance(event, Stop) else ""


def in_background(action: Callable[[], T]) -> Future[T]:
    """Starts `action` in a new thread, and returns its future result."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def in_parallel(work: Callable[[T], R], items: Iterable[T], limit: int) -> list[R]:
    """Calls `work` on each item, `limit` at a time, and returns the results in the items' order.

    If calls fail, the first item's error is raised after all calls have ended.
    """
    slots = threading.Semaphore(limit)
    futures = []
    for item in items:
        slots.acquire()
        futures.append(in_background(functools.partial(work, item)))
        futures[-1].add_done_callback(lambda _: slots.release())
    wait(futures)
    return [future.result() for future in futures]


def wait_for(future: Future[T], cancel: threading.Event, grace: float = 0) -> T:
    """Returns the future's result. Raises Cancelled if it is not ready `grace` seconds after a cancel."""
    deadline = math.inf
    while not wait([future], POLL).done:
        if cancel.is_set():
            deadline = min(deadline, time.monotonic() + grace)
        if time.monotonic() >= deadline:
            raise Cancelled
    return future.result()


def cancellable(action: Callable[[], T], cancel: threading.Event) -> T:
    """Makes one blocking call, and raises Cancelled on a cancel without waiting for the call to end."""
    if cancel.is_set():
        raise Cancelled
    return wait_for(in_background(action), cancel)


def unless_cancelled(stage: Callable[[], T], cancel: threading.Event, grace: float = GRACE) -> T:
    """Runs a whole stage of a command, which gets `grace` seconds to end after a cancel.

    After that time, all child processes of the orchestrator are killed and Cancelled is raised.
    """
    future = in_background(stage)
    try:
        return wait_for(future, cancel, grace)
    finally:
        if not future.done():
            _kill_children()


def _kill_children() -> None:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            if parent == os.getpid():
                os.kill(int(stat.parent.name), signal.SIGKILL)


@contextlib.contextmanager
def on_signals() -> Iterator[threading.Event]:
    """Yields an event that SIGINT, SIGTERM and SIGHUP set, instead of interrupting the program."""
    cancel = threading.Event()
    wanted = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        wanted.append(signal.SIGHUP)
    before = {number: signal.signal(number, lambda *_: cancel.set()) for number in wanted}
    try:
        yield cancel
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def try_flock(descriptor: int, *, shared: bool = False) -> bool:
    """Locks an open file until it is closed. Returns False at once if someone else holds the lock."""
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def try_lock(path: Path) -> Iterator[int | None]:
    """Locks a folder or a file, which is created if missing. Yields its descriptor, or None if it is taken.

    A child process that inherits the descriptor keeps the lock until it ends too.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        yield descriptor if try_flock(descriptor) else None
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def file_lock(
    path: Path, cancel: threading.Event | None = None, on_wait: Callable[[], object] | None = None
) -> Iterator[None]:
    """Waits until no other thread or process holds `path`, and then holds it.

    `on_wait` is called once, if there is a wait.
    """
    cancel = cancel or threading.Event()
    while True:
        with try_lock(path) as descriptor:
            if descriptor is not None:
                yield
                return
        if on_wait:
            on_wait()
            on_wait = None
        if cancel.wait(POLL):
            raise Cancelled
