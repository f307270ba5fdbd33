"""Manages the cache's folder. An entry appears whole or not at all, and its mtime is its last use."""

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from nightrig.concurrency import file_lock
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.base import digest, write_atomically

# Only older releases write to "trees" and "built".
SECTIONS = (
    *("blobs", "wheels", "sources", "trees", "git", "metadata", "memos", "hashes", "scratch"),
    *("builds", "built", "build-caches"),
)


def checked_hash(sha256: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", sha256):
        raise ConfigError(f"the lock is damaged: {sha256[:80]!r} is not a SHA-256 hash")
    return sha256


def checked_filename(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+!-]{0,254}", name, re.ASCII):
        raise ConfigError(f"{name[:80]!r} is not the file name of a wheel or a source archive")
    return name


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def mark_used(path: Path) -> bool:
    """Marks the entry as recently used, so that pruning keeps it. Returns whether it exists."""
    with contextlib.suppress(OSError):
        os.utime(path)
    return path.exists()


class CacheFolder:
    """The cache's folder, with one section for each kind of entry."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def section(self, name: str) -> Path:
        path = self.folder / name
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InfrastructureError(
                f"the cache in {self.folder} cannot be written ({error.strerror}): set NIGHTRIG_CACHE"
            ) from None
        return path

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a temporary folder, from which entries can be renamed into place."""
        with tempfile.TemporaryDirectory(dir=self.section("scratch")) as folder:
            yield Path(folder)

    def locked(self, key: str) -> contextlib.AbstractContextManager[object]:
        """Keeps other threads and processes from doing the same work at the same time."""
        return file_lock(self.section("locks") / digest(key))

    def once(self, section: str, key: str, make: Callable[[Path], object]) -> Path:
        """Returns the entry `key`. If it is missing, `make` creates it at the path that it is given."""
        entry = self.section(section) / key
        if not mark_used(entry):
            with self.locked(f"{section}/{key}"), self.scratch() as scratch:
                if not entry.exists():
                    make(scratch / "entry")
                    os.replace(scratch / "entry", entry)
        return entry

    def sha256(self, path: Path) -> str:
        """Returns a file's hash. The file is read again only when it has changed."""
        status = path.stat()
        key = digest([status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, path.name])
        memo = self.section("hashes") / key
        if not mark_used(memo):
            write_atomically(memo, hash_file(path).encode())
        return memo.read_text()

    def prune(self, older_than_seconds: float) -> int:
        """Removes the entries that were not used for that long, and returns the bytes freed."""
        limit = time.time() - older_than_seconds
        entries = [entry for name in SECTIONS for entry in self.section(name).iterdir()]
        freed = 0
        for entry in (*entries, self.folder / "uv"):
            with contextlib.suppress(FileNotFoundError), self.scratch() as trash:
                if entry.stat().st_mtime < limit:
                    os.replace(entry, trash / "entry")
                    freed += _unshared_bytes(trash)
        return freed


def _unshared_bytes(folder: Path) -> int:
    found = (os.lstat(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names)
    return sum(status.st_size for status in found if status.st_nlink == 1)
