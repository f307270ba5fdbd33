"""Makes each lookup once in a run, and stores its answer for later runs while it stays valid."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

import msgspec

from nightrig import __version__
from nightrig.cache import Cache
from nightrig.cache.network import OutOfReach
from nightrig.cache.storage import mark_used
from nightrig.cache.urls import is_web, local_path
from nightrig.cache.uv import FileLink
from nightrig.concurrency import in_parallel
from nightrig.errors import NightrigError
from nightrig.values.base import Say, digest, write_atomically

T = TypeVar("T")
K = TypeVar("K")

HOUR = 3600.0
THREADS = 8
REVISION = 2
"""Raising this discards the answers that earlier code stored."""


class Answer(msgspec.Struct, Generic[T]):
    """The result of a lookup, with the conditions under which a later run may use it."""

    value: T
    lifetime: float | None = None
    """In seconds. None means that the answer never expires."""
    files: tuple[str, ...] = ()
    """The local files that the value names. The answer is discarded when one of them is gone."""
    made: float = msgspec.field(default_factory=time.time)

    def is_current(self) -> bool:
        return self.lifetime is None or 0 <= time.time() - self.made < self.lifetime


def local_files(links: Iterable[FileLink]) -> tuple[str, ...]:
    return tuple(str(local_path(link.url)) for link in links if not is_web(link.url))


class Memo:
    """The lookups of one run. With `refresh`, stored answers are used only if an index is out of reach."""

    def __init__(self, cache: Cache, say: Say = lambda text: None, refresh: bool = False) -> None:
        self.cache = cache
        self.say = say
        self.refresh = refresh
        self._locks: dict[Hashable, threading.Lock] = {}
        self._outcomes: dict[Hashable, Any] = {}

    def once(self, key: Hashable, look_up: Callable[[], T]) -> T:
        """Calls `look_up` once for each key, so that all jobs get the same answer or the same error."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                self._outcomes[key] = _result_or_error(look_up)
        outcome: T | NightrigError = self._outcomes[key]
        if isinstance(outcome, NightrigError):
            raise outcome
        return outcome

    def stored(
        self, inputs: object, kind: type[T], look_up: Callable[[bool], Answer[T]], notes: list[str]
    ) -> T:
        """Returns the stored answer for these inputs, or calls `look_up` and stores its answer.

        `look_up` is told whether an expired answer exists. If so it need not retry for long, because
        that answer is used, with a note, when an index is out of reach.
        """
        key = digest([__version__, REVISION, inputs])

        def answer() -> tuple[T, list[str]]:
            old: Answer[T] | None = self._read(key, kind)
            if old and old.is_current() and not self.refresh:
                return old.value, []
            try:
                new = look_up(old is not None)
            except OutOfReach:
                if old is None:
                    raise
                when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(old.made))
                return old.value, [f"An index is out of reach, so versions are those resolved at {when}."]
            write_atomically(self.cache.files.section("memos") / key, msgspec.json.encode(new))
            return new.value, []

        value, new_notes = self.once(key, answer)
        notes += new_notes
        return value

    def _read(self, key: str, kind: Any) -> Answer[Any] | None:
        path = self.cache.files.section("memos") / key
        try:
            old: Answer[Any] = msgspec.json.decode(path.read_bytes(), type=Answer[kind])
        except (OSError, msgspec.DecodeError):
            return None
        return old if mark_used(path) and all(map(os.path.exists, old.files)) else None

    def wheelhouse_files(self) -> list[FileLink]:
        return self.once("wheelhouse files", self.cache.wheels.wheelhouse_files)

    def host_digest(self, default_index: str) -> str:
        """Returns a hash of this host's indexes, mirrors and wheelhouse files, on which answers depend."""

        def compute() -> str:
            statuses = {link.url: local_path(link.url).stat() for link in self.wheelhouse_files()}
            files = [(url, status.st_size, status.st_mtime_ns) for url, status in statuses.items()]
            return digest([files, self.cache.solver.sources(default_index), self.cache.host.mirrors])

        return self.once(("host", default_index), compute)


def for_each_job(step: Callable[[K], T], jobs: dict[str, K]) -> dict[str, T | NightrigError]:
    """Runs `step` on each value in parallel. Returns the result or the error for each key."""
    outcomes = in_parallel(lambda job: _result_or_error(lambda: step(job)), jobs.values(), THREADS)
    return dict(zip(jobs, outcomes, strict=True))


def _result_or_error(action: Callable[[], T]) -> T | NightrigError:
    try:
        return action()
    except NightrigError as error:
        return error
