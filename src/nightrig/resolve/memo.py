"""Asks each question once in a run, and keeps answers between runs for as long as they hold."""

import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import msgspec

from nightrig import __version__
from nightrig.cache import Cache
from nightrig.cache.files import used
from nightrig.cache.network import OutOfReach
from nightrig.cache.urls import is_web, local_path
from nightrig.cache.uv import Link
from nightrig.errors import ConfigError, NightrigError
from nightrig.values.base import Say, digest, write_atomically

T = TypeVar("T")
K = TypeVar("K")

HOUR = 3600.0
"""How long an answer stands when a new release on an index could change it."""
THREADS = 8
REVISION = 2
"""Raising this discards the answers that earlier code stored."""


class Answer(msgspec.Struct, Generic[T]):
    value: T
    life: float | None = None
    """In seconds; None is for ever."""
    files: tuple[str, ...] = ()
    """Local files that it names. It is void once one is gone."""
    made: float = msgspec.field(default_factory=time.time)


def local_files(links: Iterable[Link]) -> tuple[str, ...]:
    return tuple(str(local_path(link.url)) for link in links if not is_web(link.url))


class Memo:
    def __init__(self, cache: Cache, say: Say = lambda text: None, refresh: bool = False) -> None:
        self.cache = cache
        self.say = say
        self.refresh = refresh
        self._locks: dict[Hashable, threading.Lock] = {}
        self._outcomes: dict[Hashable, Any] = {}

    def once(self, key: Hashable, ask: Callable[[], T]) -> T:
        """All jobs of a run get the same answer, or the same error."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._outcomes:
                self._outcomes[key] = attempt(ask)
        outcome: T | NightrigError = self._outcomes[key]
        if isinstance(outcome, NightrigError):
            raise outcome
        return outcome

    def remembered(
        self, inputs: object, kind: type[T], ask: Callable[[bool], Answer[T]], notes: list[str] | None = None
    ) -> T:
        """The answer for these inputs. `ask` is told whether an old answer can stand in if it fails."""
        key = digest([__version__, REVISION, inputs])
        value, note = self.once(key, lambda: self._recall(key, kind, ask))
        if note and notes is not None:
            notes.append(note)
        return value

    def _recall(self, key: str, kind: Any, ask: Callable[[bool], Answer[T]]) -> tuple[T, str]:
        path = self.cache.files.shelf("memos") / key
        old: Answer[T] | None
        try:
            old = msgspec.json.decode(path.read_bytes(), type=Answer[kind])
        except (OSError, msgspec.DecodeError):
            old = None
        if old and not (used(path) and all(map(os.path.exists, old.files))):
            old = None
        if old and not self.refresh and (old.life is None or 0 <= time.time() - old.made < old.life):
            return old.value, ""
        try:
            answer = ask(old is not None)
        except OutOfReach:
            if old is None:
                raise
            when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(old.made))
            return old.value, f"An index is out of reach, so versions are those resolved at {when}."
        write_atomically(path, msgspec.json.encode(answer))
        return answer.value, ""

    def surroundings(self, default_index: str) -> str:
        """A hash of all on this host that a resolution depends on, the wheelhouses' listings included."""

        def survey() -> str:
            for folder in self.cache.host.wheelhouses:
                if not is_web(folder) and not local_path(folder).is_dir():
                    raise ConfigError(
                        f"the wheelhouse {folder} is not a folder: fix `wheelhouses` in nightrig.yaml"
                    )
            listings = [
                sorted(
                    (e.name, e.stat().st_size, e.stat().st_mtime_ns)
                    for e in os.scandir(folder)
                    if e.is_file()
                )
                for folder in self.cache.wheels.wheelhouses()
            ]
            return digest([listings, self.cache.solver.sources(default_index), self.cache.host.mirrors])

        return self.once(("surroundings", default_index), survey)


def attempt(action: Callable[[], T]) -> T | NightrigError:
    try:
        return action()
    except NightrigError as error:
        return error


def side_by_side(action: Callable[[K], T], items: Sequence[K]) -> list[T | NightrigError]:
    """The threads are daemons, so that Ctrl-C does not wait for a download."""
    outcomes: dict[int, T | NightrigError] = {}
    bugs: list[Exception] = []
    pending = iter(list(enumerate(items)))

    def work() -> None:
        try:
            for position, item in pending:
                outcomes[position] = attempt(lambda: action(item))  # noqa: B023
        except Exception as error:
            bugs.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in items[:THREADS]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if bugs:
        raise bugs[0]
    return [outcomes[position] for position in range(len(items))]
