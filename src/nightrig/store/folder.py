"""Stores on this host's disk: a folder, and a zip of one. A link inside either is never followed."""

import bisect
import contextlib
import lzma
import os
import re
import secrets
import shutil
import stat
import time
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NoReturn

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.store.base import (
    CHUNK_BYTES,
    ObjectStream,
    Store,
    StoredObject,
    checked,
    file_mode,
    folder_prefix,
)
from nightrig.values.base import replacing, write_atomically

MAX_ZIP_ENTRIES = 200_000
MAX_ZIP_BYTES = 1 << 30
"""A zip may unpack to this size, or to MAX_ZIP_RATIO times its own size if that is more."""
MAX_ZIP_RATIO = 20

_UNFINISHED = re.compile(r"\.[0-9a-f]{12}\.partial")
"""The name of a file while `replacing` writes it."""


class FolderStore(Store):
    """A folder. The path that the user gave may pass through links; no path below it may."""

    def __init__(self, root: Path, prefix: str = "") -> None:
        self._root = root
        self._prefix = prefix
        self.folder = root / prefix
        self.url = str(self.folder)

    def at(self, prefix: str) -> Store:
        return FolderStore(self._root, self._prefix + folder_prefix(prefix))

    def objects(self, prefix: str = "") -> dict[str, StoredObject]:
        if self._link_in(prefix):
            return {}
        found = {}
        with self._reporting_errors():
            for top, _, names in os.walk(self.folder / prefix, onerror=_raise_unless_missing):
                for file in (Path(top, name) for name in names if not _UNFINISHED.fullmatch(name)):
                    if described := _plain_file(file):
                        found[file.relative_to(self.folder).as_posix()] = described
        return dict(sorted(found.items()))

    def folders(self) -> list[str]:
        with self._reporting_errors():
            entries = self.folder.iterdir() if self.folder.is_dir() else ()
            return sorted(entry.name for entry in entries if entry.is_dir() and not entry.is_symlink())

    def exists(self, key: str) -> bool:
        with self._reporting_errors():
            return not self._link_in(key) and (self.folder / key).is_file()

    def check(self) -> None:
        key = f".check-{secrets.token_hex(6)}"
        self.put(key, b"")
        (self.folder / key).unlink()

    def read_into(self, key: str, file: IO[bytes]) -> bool:
        if not self.exists(key):
            return False
        with self._reporting_errors(), (self.folder / key).open("rb") as source:
            shutil.copyfileobj(source, file)
        return True

    def stream(self, key: str) -> ObjectStream | None:
        if not self.exists(key):
            return None
        with self._reporting_errors():
            source = (self.folder / key).open("rb")
            return ObjectStream(os.fstat(source.fileno()).st_size, _chunks(source, self._reporting_errors()))

    def delete(self, key: str) -> None:
        """Also removes the folders that become empty."""
        path = self._path_to_write(key)
        with self._reporting_errors():
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            for parent in path.relative_to(self._root).parents[:-1]:
                (self._root / parent).rmdir()

    def write_from(self, key: str, file: IO[bytes]) -> None:
        with self._reporting_errors(), replacing(self._path_to_write(key), file_mode(key)) as target:
            shutil.copyfileobj(file, target)

    def create(self, key: str, data: bytes) -> bool:
        """Makes a hard link to a finished file, because that fails if the name is taken, also on NFS."""
        path = self._path_to_write(key)
        finished = path.with_name(f".{secrets.token_hex(6)}.partial")
        with self._reporting_errors():
            write_atomically(finished, data)
            try:
                os.link(finished, path)
            except OSError:  # The name is taken, or the file system has no hard links.
                if not os.path.lexists(path):
                    finished.rename(path)
            finished.unlink(missing_ok=True)
        return self.get(key) == data

    def _link_in(self, key: str) -> Path | None:
        """Returns the first link on the way from the root to the key, if there is one."""
        path = self._root
        for name in (self._prefix + checked(key)).split("/"):
            path /= name
            if name and os.path.islink(path):
                return path
        return None

    def _path_to_write(self, key: str) -> Path:
        if link := self._link_in(checked(key).rpartition("/")[0]):
            raise InfrastructureError(f"{link} is a link, and nightrig does not write through one: remove it")
        return self.folder / key

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InfrastructureError(f"the store {self.url} failed: {error}") from None


def _plain_file(path: Path) -> StoredObject | None:
    """Describes a file. Returns None for a link, a special file, or one that was removed meanwhile."""
    with contextlib.suppress(FileNotFoundError):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode):
            version = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"
            return StoredObject(status.st_size, status.st_mtime, version)
    return None


def _chunks(source: IO[bytes], reporting: contextlib.AbstractContextManager[None]) -> Iterator[bytes]:
    with reporting, source:
        while chunk := source.read(CHUNK_BYTES):
            yield chunk


def _raise_unless_missing(error: OSError) -> None:
    """Makes an unreadable folder an error. `os.walk` would leave its files out without a word."""
    if not isinstance(error, FileNotFoundError):
        raise error


class ZipStore(Store):
    """A zip file, such as a CI artifact. It is opened once and read in place."""

    def __init__(self, archive: zipfile.ZipFile, names: list[str], prefix: str = "") -> None:
        self._archive = archive
        self._names = names
        """The names of all plain files in the zip, sorted."""
        self._prefix = prefix
        self.url = str(Path(archive.filename or "", prefix))

    @classmethod
    def open(cls, path: Path) -> Store:
        """Opens the zip. Refuses one that is beyond the limits, before anything is unpacked."""
        with _reporting_damage(path):
            _check_entry_count(path)
            archive = zipfile.ZipFile(path)
        # zipfile never returns more of an entry than the size that is declared here.
        size = sum(entry.file_size for entry in archive.infolist())
        if size > max(MAX_ZIP_BYTES, MAX_ZIP_RATIO * path.stat().st_size):
            _refuse(
                path,
                f"unpacks to {size / (1 << 30):.1f} GiB. The limit is {MAX_ZIP_BYTES >> 30} GiB, "
                f"or {MAX_ZIP_RATIO} times the size of the zip if that is more",
            )
        entries = {entry.filename: entry for entry in archive.infolist()}
        names = [name for name, entry in entries.items() if _is_plain_file(entry)]
        return cls(archive, sorted(names))

    def at(self, prefix: str) -> Store:
        return ZipStore(self._archive, self._names, self._prefix + folder_prefix(prefix))

    def objects(self, prefix: str = "") -> dict[str, StoredObject]:
        start = self._prefix + folder_prefix(prefix)
        entries = (self._archive.getinfo(name) for name in self._names if name.startswith(start))
        return {
            entry.filename.removeprefix(self._prefix): StoredObject(
                entry.file_size, time.mktime((*entry.date_time, 0, 0, -1)), str(entry.CRC)
            )
            for entry in entries
        }

    def exists(self, key: str) -> bool:
        name = self._prefix + checked(key)
        position = bisect.bisect_left(self._names, name)
        return name in self._names[position : position + 1]

    def read_into(self, key: str, file: IO[bytes]) -> bool:
        if not self.exists(key):
            return False
        with _reporting_damage(self.url), self._archive.open(self._prefix + key) as source:
            shutil.copyfileobj(source, file)
        return True

    def stream(self, key: str) -> ObjectStream | None:
        if not self.exists(key):
            return None
        entry = self._archive.getinfo(self._prefix + checked(key))
        with _reporting_damage(self.url):
            return ObjectStream(
                entry.file_size, _chunks(self._archive.open(entry), _reporting_damage(self.url))
            )

    def delete(self, key: str) -> None:
        self.check()

    def check(self) -> NoReturn:
        raise ConfigError(f"{self.url} is a zip, which is read-only: store results in a folder or in S3")

    def write_from(self, key: str, file: IO[bytes]) -> None:
        self.check()

    def create(self, key: str, data: bytes) -> bool:
        self.check()


def _is_plain_file(entry: zipfile.ZipInfo) -> bool:
    return not entry.filename.endswith("/") and not stat.S_ISLNK(entry.external_attr >> 16)


def _check_entry_count(path: Path) -> None:
    """Refuses too many entries from the zip's last record, since reading their list would take long."""
    with path.open("rb") as file:
        # zipfile has no public way to read only this record.
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
    if end:
        count, list_bytes = end[4:6]
        if count > MAX_ZIP_ENTRIES or list_bytes > MAX_ZIP_ENTRIES * 300:
            _refuse(path, f"has too many entries. The limit is {MAX_ZIP_ENTRIES:,}")


def _refuse(path: Path, problem: str) -> NoReturn:
    raise ConfigError(f"{path} {problem}. If you trust this zip, unpack it and give the folder")


@contextlib.contextmanager
def _reporting_damage(name: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError) as error:
        raise ConfigError(f"{name} is damaged ({error}): download it again") from None
    except (RuntimeError, PermissionError) as error:  # Also a password, or an unknown compression method.
        raise ConfigError(f"{name} cannot be read ({error}): unpack it and give the folder") from None
