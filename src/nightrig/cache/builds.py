"""Remembers which wheel each build made, on this host and in the store that hosts share.

A build is named by its key, a hash of all its inputs. The store holds `builds/<key>.json`, which names
the wheel by its hash, and the wheel itself as `blobs/<hash>`.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from nightrig.cache.downloads import WheelFinder
from nightrig.cache.storage import CacheFolder, hash_file, mark_used
from nightrig.concurrency import try_lock
from nightrig.errors import ConfigError, InfrastructureError, NightrigError
from nightrig.paths import remove_tree
from nightrig.values.base import FORMAT, Value, decode, digest, encode, write_atomically
from nightrig.values.lock import Wheel


class BuildRecord(Value, frozen=True, kw_only=True):
    """Says that the build with this key made this wheel."""

    format: int = FORMAT
    key: str
    wheel: Wheel


class BuildStore(Protocol):
    """The part of `nightrig.store.Store` that sharing builds needs."""

    url: str

    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, data: bytes) -> None: ...
    def upload(self, key: str, path: Path) -> None: ...
    def download(self, key: str, path: Path) -> bool: ...


class BuildFolders(NamedTuple):
    """The folders of one build. Their paths are the same for the next build of that project."""

    work: Path
    """Holds the copy of the source. It starts empty, and is removed afterwards."""
    root: Path
    """Is free for a temporary environment, and is removed afterwards."""
    cache: Path
    """Keeps its files from one build to the next."""


class Builds:
    """The wheels that were built, by key. `store` is where other hosts share theirs, if there is one."""

    def __init__(self, files: CacheFolder, wheels: WheelFinder, store: BuildStore | None) -> None:
        self._files = files
        self._wheels = wheels
        self._store = store

    def on_this_host(self, key: str) -> BuildRecord | None:
        """Returns the record of an earlier build, if its wheel still exists."""
        path = self._files.section("builds") / key
        if mark_used(path):
            with contextlib.suppress(NightrigError):
                record = _checked_record(path.read_bytes(), key, path)
                self._wheels.get(record.wheel)
                return record
        return None

    def from_store(self, key: str) -> BuildRecord | None:
        """Copies a build from the store to this host. Returns None if the store has none with this key.

        Raises a NightrigError if the store fails, or if its record or its wheel is damaged.
        """
        data = self._store.get(_record_name(key)) if self._store else None
        if data is None or not self._store:
            return None
        record = _checked_record(data, key, f"{self._store.url}/{_record_name(key)}")
        with self._files.scratch() as scratch:
            blob, file = f"blobs/{record.wheel.sha256}", scratch / "wheel"
            if not self._store.download(blob, file):
                raise InfrastructureError(f"{self._store.url}/{blob} is missing")
            if hash_file(file) != record.wheel.sha256:
                raise InfrastructureError(f"{self._store.url}/{blob} is damaged: its hash differs")
            file.replace(self._files.section("blobs") / record.wheel.sha256)
        self._wheels.get(record.wheel)
        return self.remember(key, record.wheel)

    def remember(self, key: str, wheel: Wheel) -> BuildRecord:
        record = BuildRecord(key=key, wheel=wheel)
        write_atomically(self._files.section("builds") / key, encode(record))
        return record

    def share(self, record: BuildRecord) -> BuildRecord:
        """Puts a build in the store, and returns the one that the store then has.

        If another host has stored a sound build with the same key, that one stays, and this host takes it.
        """
        assert self._store
        with contextlib.suppress(NightrigError):
            if stored := self.from_store(record.key):
                return stored
        # The record is written last, so that it never names a wheel that is not there.
        self._store.upload(f"blobs/{record.wheel.sha256}", self._wheels.get(record.wheel))
        self._store.put(_record_name(record.key), encode(record))
        return record

    @contextlib.contextmanager
    def folders(self, project: str) -> Iterator[BuildFolders]:
        """Yields the folders for one build. Builds of one project at the same time share only `cache`."""
        name = re.sub(r"[^\w.-]", "_", project, flags=re.ASCII)[:80]
        cache = self._files.section("build-caches") / name
        cache.mkdir(exist_ok=True)
        mark_used(cache)
        for number in itertools.count():
            parent = self._files.section("scratch") / f"build-{name}-{number}"
            with try_lock(self._files.section("locks") / digest(parent.name)) as descriptor:
                if descriptor is None:
                    continue
                remove_tree(parent)  # A build that was killed may have left it.
                (parent / "work").mkdir(parents=True)
                try:
                    yield BuildFolders(parent / "work", parent / "root", cache)
                finally:
                    remove_tree(parent)
                return


def _record_name(key: str) -> str:
    return f"builds/{key}.json"


def _checked_record(data: bytes, key: str, origin: object) -> BuildRecord:
    """Reads a record, and refuses one that belongs to another key. Its wheel can come only from a blob."""
    record = decode(data, BuildRecord, origin)
    if record.key != key or not re.fullmatch(r"[0-9a-f]{64}", record.wheel.sha256):
        raise ConfigError(f"{origin} is damaged, or is the record of another build")
    return replace(record, wheel=replace(record.wheel, url="", index="", commit="", built=True))
