"""Stores on this host's disk. Links inside them are never followed."""

import contextlib
import os
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.store.base import Store, checked, file_mode
from nightrig.values.base import replacing


class FolderStore(Store):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.url = str(folder)

    def at(self, prefix: str) -> Store:
        return FolderStore(self.folder / checked(prefix))

    def keys(self, prefix: str = "") -> list[str]:
        files = (
            Path(top, name) for top, _, names in os.walk(self.folder / checked(prefix)) for name in names
        )
        keys = (file.relative_to(self.folder).as_posix() for file in files if file.suffix != ".partial")
        return sorted(filter(self.exists, keys))

    def exists(self, key: str) -> bool:
        path = self.folder.resolve() / checked(key)
        return path.is_file() and path.resolve() == path

    def check(self) -> None:
        key = f".check-{secrets.token_hex(6)}"
        self.put(key, b"")
        (self.folder / key).unlink()

    def read_into(self, key: str, file: IO[bytes]) -> bool:
        if not self.exists(key):
            return False
        with self._explained(), (self.folder / key).open("rb") as source:
            shutil.copyfileobj(source, file)
        return True

    def write_from(self, key: str, file: IO[bytes]) -> None:
        with self._explained(), replacing(self.folder / checked(key), file_mode(key)) as target:
            shutil.copyfileobj(file, target)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InfrastructureError(f"the store {self.url} failed: {error}") from None


class ArchiveStore(Store):
    """A zip file, as CI services hand out artifacts. It is read in place and never unpacked."""

    def __init__(self, path: Path, prefix: str = "") -> None:
        self.path = path
        self.prefix = prefix
        self.url = str(path / prefix)

    def at(self, prefix: str) -> Store:
        return ArchiveStore(self.path, self.prefix + f"{checked(prefix)}/".lstrip("/"))

    def keys(self, prefix: str = "") -> list[str]:
        start = self.prefix + f"{checked(prefix)}/".lstrip("/")
        with self._opened() as archive:
            names = [name for name in archive.namelist() if name.startswith(start) and not name.endswith("/")]
        return sorted(name.removeprefix(self.prefix) for name in names)

    def exists(self, key: str) -> bool:
        with self._opened() as archive:
            return self.prefix + checked(key) in archive.namelist()

    def check(self) -> None:
        raise ConfigError(f"{self.url} is an archive: store results in a folder or in S3")

    def read_into(self, key: str, file: IO[bytes]) -> bool:
        if not self.exists(key):
            return False
        with self._opened() as archive, archive.open(self.prefix + key) as source:
            shutil.copyfileobj(source, file)
        return True

    def write_from(self, key: str, file: IO[bytes]) -> None:
        self.check()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error) as error:
            raise ConfigError(f"{self.url} is damaged ({error}): download it again") from None
