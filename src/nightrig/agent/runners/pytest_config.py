"""Keeps pytest to the suite's own configuration, less the few settings that supervision rules out."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

_CONFIG_FILES = {
    "pytest.toml": "",
    ".pytest.toml": "",
    "pytest.ini": "",
    ".pytest.ini": "",
    "pyproject.toml": r"^\s*\[\s*tool\.pytest\b",
    "tox.ini": r"^\[pytest\]",
    "setup.cfg": r"^\[tool:pytest\]",
}
_OVERRIDES: dict[str, object] = {
    # One process at a time has the chip, and its death must be one test's. Shards run in parallel instead.
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
    # Every selected test gets a result, and a restart must select what the first process did.
    "maxfail": 0,
    "continue_on_collection_errors": True,
    "lf": False,
    "stepwise": False,
}


def confined(arguments: Sequence[str], source: Path) -> list[str]:
    """Left alone, pytest looks for a configuration file and conftest.py in every folder above the source."""
    given = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *arguments]
    options = {argument.partition("=")[0] for argument in given}
    if "--config-file" in options or any(option.startswith("-c") for option in options):
        return list(arguments)
    config = next(_config_files(arguments, source), None)
    root = config.parent if config else source
    ours = {"--rootdir": root, "--confcutdir": root}
    extra = [f"{option}={value}" for option, value in ours.items() if option not in options]
    return ["-c", str(config or os.devnull), *extra, *arguments]


def _config_files(arguments: Sequence[str], source: Path) -> Iterator[Path]:
    """In pytest's order: above the arguments' common folder, then above each of them."""
    paths = [Path(os.path.abspath(text.partition("::")[0])) for text in arguments if not text.startswith("-")]
    paths = [path for path in paths if os.path.exists(path) and path.is_relative_to(source)] or [Path.cwd()]
    for start in (Path(os.path.commonpath(paths)), *paths):
        for folder in (start, *start.parents):
            for name, section in _CONFIG_FILES.items() if folder.is_relative_to(source) else ():
                file = folder / name
                known = not name.endswith("pytest.toml") or pytest.version_tuple >= (9,)
                if known and file.is_file() and re.search(section.encode(), file.read_bytes(), re.MULTILINE):
                    yield file


def override(config: pytest.Config, *, supervised: bool) -> None:
    option = config.option
    if getattr(option, "numprocesses", None):
        print("nightrig: xdist's workers are off; the suite's `shards` runs tests in parallel")
    for name, value in _OVERRIDES.items():
        if hasattr(option, name):
            setattr(option, name, value)
    # The long style prints each test's arguments, and the repr of a tensor on a broken device can crash.
    if getattr(option, "tbstyle", None) == "auto":
        option.tbstyle = "short"
    if supervised:
        option.capture = "no"
        option.usepdb = option.trace = False
    seed = int(os.environ["NIGHTRIG_SEED"])
    if getattr(option, "randomly_seed", None) == "default":
        option.randomly_seed = seed
    if str(getattr(option, "random_order_seed", "")).startswith("default:"):
        option.random_order_seed = f"default:{seed}"
