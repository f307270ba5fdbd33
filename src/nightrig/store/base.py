"""The interface of a store. Keys are relative paths with forward slashes."""

import abc
import io
import mimetypes
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from nightrig.errors import ConfigError
from nightrig.values.base import replacing

CHUNK_BYTES = 1 << 20

_TEXT = (".log", ".jsonl", ".txt", ".md")


class StoredObject(NamedTuple):
    """Describes one object of a listing."""

    size: int
    modified: float
    """When it was written, as a `time.time()`."""
    version: str
    """Changes whenever the content changes."""


class ObjectStream(NamedTuple):
    """Holds an object that is being read."""

    size: int
    chunks: Iterator[bytes]


class Store(abc.ABC):
    """Holds objects by key. A reader sees an object whole or not at all. A failure is InfrastructureError."""

    url: str

    @abc.abstractmethod
    def at(self, prefix: str) -> "Store":
        """Returns the part of this store under `prefix`."""

    @abc.abstractmethod
    def objects(self, prefix: str = "") -> dict[str, StoredObject]:
        """Returns every object under the folder `prefix`, sorted by key."""

    def keys(self, prefix: str = "") -> list[str]:
        """Returns every key under the folder `prefix`, sorted."""
        return list(self.objects(prefix))

    def folders(self) -> list[str]:
        """Returns the names of the folders at the top of the store, sorted."""
        return sorted({key.partition("/")[0] for key in self.keys() if "/" in key})

    @abc.abstractmethod
    def exists(self, key: str) -> bool: ...

    @abc.abstractmethod
    def check(self) -> None:
        """Writes a test object, and raises an error if results cannot be stored here."""

    @abc.abstractmethod
    def read_into(self, key: str, file: IO[bytes]) -> bool:
        """Copies the object into `file`. Returns False if there is no such object."""

    @abc.abstractmethod
    def stream(self, key: str) -> ObjectStream | None:
        """Starts to read the object, or returns None if there is none. A broken transfer is not repeated."""

    @abc.abstractmethod
    def delete(self, key: str) -> None:
        """Removes the object, if it exists."""

    @abc.abstractmethod
    def write_from(self, key: str, file: IO[bytes]) -> None:
        """Stores the content of `file`, in place of any object with this key."""

    @abc.abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Stores `data` unless the key is taken. Returns True if the object now holds exactly `data`.

        Of several writers with different data, only one gets True.
        """

    def get(self, key: str) -> bytes | None:
        buffer = io.BytesIO()
        return buffer.getvalue() if self.read_into(key, buffer) else None

    def put(self, key: str, data: bytes) -> None:
        self.write_from(key, io.BytesIO(data))

    def upload(self, key: str, path: Path) -> None:
        with path.open("rb") as file:
            self.write_from(key, file)

    def download(self, key: str, path: Path) -> bool:
        """Copies the object to `path`. Returns False, and writes nothing, if there is no such object."""
        if not self.exists(key):
            return False
        with replacing(path, file_mode(key)) as file:
            return self.read_into(key, file)


def file_mode(name: str) -> int:
    """Returns the permissions for a new file. Only its owner may read a core, which is a copy of memory."""
    return 0o600 if name.endswith(".zst") else 0o666


def content_type(key: str) -> str:
    """Returns the type that the object is served with. A browser must never run what a job wrote."""
    if key.endswith(_TEXT):
        return "text/plain; charset=utf-8"
    if "jobs" in key.split("/") and not key.endswith(".json"):
        return "application/octet-stream"
    return mimetypes.guess_type(key)[0] or "application/octet-stream"


def checked(key: str) -> str:
    """Returns the key without outer slashes. Refuses one that leads out of the store, as a download's may."""
    if key.startswith("/") or "\0" in key or ".." in key.split("/"):
        raise ConfigError(f"{key!r} leads outside its run: the run is damaged")
    return key.strip("/")


def folder_prefix(folder: str) -> str:
    """Returns the text with which every key in the folder starts: `a/b/`, or nothing for the top."""
    return "".join(f"{part}/" for part in checked(folder).split("/") if part not in ("", "."))
