"""What a source tree's pyproject.toml asks for."""

import tomllib
from pathlib import Path
from typing import Any

from nightrig.cache import archives
from nightrig.errors import ConfigError
from nightrig.resolve.lookups import Answer, Lookups
from nightrig.resolve.requirements import parse
from nightrig.values.lock import Wheel

_WITHOUT_PYPROJECT = ("setuptools", "wheel")


def build_requires(folder: Path, owner: str) -> tuple[str, ...]:
    return _listed(folder, owner, "build-system", "requires", _WITHOUT_PYPROJECT)


def dependencies(folder: Path, owner: str) -> tuple[str, ...]:
    return _listed(folder, owner, "project", "dependencies", ())


def sdist_build_requires(lookups: Lookups, sdist: Wheel) -> tuple[str, ...]:
    def ask(_: bool) -> Answer[tuple[str, ...]]:
        with lookups.cache.files.scratch() as scratch:
            archives.unpack(lookups.cache.wheel(sdist), scratch)
            return Answer(build_requires(scratch, sdist.filename))

    return lookups.remembered(["build_requires", sdist.sha256], tuple[str, ...], ask)


def _listed(folder: Path, owner: str, table: str, key: str, default: tuple[str, ...]) -> tuple[str, ...]:
    path, origin = folder / "pyproject.toml", f"pyproject.toml of {owner}"
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        return default
    try:
        section: Any = tomllib.loads(path.read_text("utf-8-sig")).get(table, {})
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConfigError(f"{origin} cannot be read: {error}") from None
    lines = section.get(key, default) if isinstance(section, dict) else None
    if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
        raise ConfigError(f"{origin}: {table}.{key} must be a list of requirements")
    return tuple(str(parse(line, origin)) for line in lines)
