"""What a source tree's pyproject.toml asks for."""

import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from packaging.utils import canonicalize_name

from nightrig.cache import archives
from nightrig.errors import ConfigError, suggest
from nightrig.resolve.memo import Answer, Memo
from nightrig.resolve.requirements import parse
from nightrig.values.lock import Wheel

T = TypeVar("T")

_WITHOUT_PYPROJECT = ("setuptools", "wheel")


class PyProject:
    def __init__(self, folder: Path, owner: str) -> None:
        self.origin = f"pyproject.toml of {owner}"
        self._data: dict[str, Any] = {}
        path = folder / "pyproject.toml"
        if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
            try:
                self._data = tomllib.loads(path.read_text("utf-8-sig"))
            except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ConfigError(f"{self.origin} cannot be read: {error}") from None

    @property
    def name(self) -> str:
        return canonicalize_name(self._get(str, "", "project", "name"))

    @property
    def is_static(self) -> bool:
        """Whether its requirements can be read without running its build backend."""
        dynamic = set(self._get(list[str], [], "project", "dynamic"))
        return bool(self.name) and not dynamic & {"dependencies", "optional-dependencies"}

    def build_requires(self) -> tuple[str, ...]:
        lines = self._get(tuple[str, ...], _WITHOUT_PYPROJECT, "build-system", "requires")
        return tuple(str(parse(line, self.origin)) for line in lines)

    def dependencies(self, extras: Iterable[str] = ()) -> list[str]:
        """An extra may ask for other extras of the project itself."""
        tables = self._get(dict[str, list[str]], {}, "project", "optional-dependencies")
        optional: dict[str, list[str]] = {canonicalize_name(name): lines for name, lines in tables.items()}
        lines = list(self._get(list[str], [], "project", "dependencies"))
        pending, seen = sorted(extras), set()
        while pending:
            extra = canonicalize_name(pending.pop())
            if extra not in optional:
                raise ConfigError(f"{self.origin} has no extra {extra!r}; {suggest(extra, optional)}")
            if extra not in seen:
                seen.add(extra)
                for line in optional[extra]:
                    own = re.match(r"\s*([\w.-]+)\s*\[([^\]]*)\]", line)
                    if own and canonicalize_name(own[1]) == self.name:
                        pending += re.findall(r"[\w.-]+", own[2])
                    else:
                        lines.append(line)
        return lines

    def _get(self, kind: type[T], default: T, table: str, key: str) -> T:
        try:
            return msgspec.convert(msgspec.convert(self._data.get(table, {}), dict).get(key, default), kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self.origin}: {table}.{key} is not valid: {error}") from None


def sdist_build_requires(lookups: Memo, sdist: Wheel) -> tuple[str, ...]:
    def ask(_: bool) -> Answer[tuple[str, ...]]:
        with lookups.cache.files.scratch() as scratch:
            archives.unpack(lookups.cache.wheel(sdist), scratch)
            return Answer(PyProject(scratch, sdist.filename).build_requires())

    return lookups.remembered(["build_requires", sdist.sha256], tuple[str, ...], ask)
