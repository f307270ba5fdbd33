"""What every kind of store can do. Keys are relative paths with forward slashes."""

import abc
import io
import shutil
from pathlib import Path
from typing import IO

from nightrig.errors import ConfigError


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
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                found = self.read_into(key, file)
            if found:
                shutil.move(partial, path)
            return found
        finally:
            partial.unlink(missing_ok=True)


def checked(key: str) -> str:
    """Keys can come from a downloaded run, and must not lead out of it."""
    if key.startswith("/") or "\0" in key or ".." in key.split("/"):
        raise ConfigError(f"{key!r} leads outside its run: the run is damaged")
    return key.strip("/")
