"""What every kind of store can do. Keys are relative paths with forward slashes."""

import abc
import io
from pathlib import Path
from typing import IO

from nightrig.errors import ConfigError
from nightrig.values.base import replacing


class Store(abc.ABC):
    """Failures are InfrastructureError. A reader sees an object whole or not at all."""

    url: str

    @abc.abstractmethod
    def at(self, prefix: str) -> "Store":
        """The part of this store under `prefix`."""

    @abc.abstractmethod
    def keys(self, prefix: str = "") -> list[str]:
        """Every key under the folder `prefix`, sorted."""

    @abc.abstractmethod
    def exists(self, key: str) -> bool: ...

    @abc.abstractmethod
    def check(self) -> None:
        """Prove by writing that results can be stored."""

    @abc.abstractmethod
    def read_into(self, key: str, file: IO[bytes]) -> bool:
        """False if there is no such object."""

    @abc.abstractmethod
    def write_from(self, key: str, file: IO[bytes]) -> None: ...

    def get(self, key: str) -> bytes | None:
        buffer = io.BytesIO()
        return buffer.getvalue() if self.read_into(key, buffer) else None

    def put(self, key: str, data: bytes) -> None:
        self.write_from(key, io.BytesIO(data))

    def upload(self, key: str, path: Path) -> None:
        with path.open("rb") as file:
            self.write_from(key, file)

    def download(self, key: str, path: Path) -> bool:
        if not self.exists(key):
            return False
        with replacing(path, file_mode(key)) as file:
            return self.read_into(key, file)


def file_mode(name: str) -> int:
    """A core is a copy of memory, so only its owner reads it."""
    return 0o600 if name.endswith(".zst") else 0o666


def checked(key: str) -> str:
    """Keys can come from a downloaded run, and must not lead out of it."""
    if key.startswith("/") or "\0" in key or ".." in key.split("/"):
        raise ConfigError(f"{key!r} leads outside its run: the run is damaged")
    return key.strip("/")
