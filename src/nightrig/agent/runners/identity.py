"""Test ids that are the same on every machine and every night."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from nightrig.agent.text import valid


class Distinct:
    """Makes ids valid and unique: the second `x` becomes `x#2`."""

    def __init__(self) -> None:
        self._repeats: dict[str, int] = {}

    def __call__(self, test: str) -> str:
        test = unique = valid(test)
        while unique in self._repeats:
            self._repeats[test] += 1
            unique = f"{test}#{self._repeats[test]}"
        self._repeats[unique] = 1
        return unique


class FileNames:
    """A file of the source is named from the working directory; an installed one, as it is imported."""

    def __init__(self, source: str) -> None:
        self._source, self._cwd = Path(source), Path.cwd()
        self._roots = sorted(
            (Path(entry).absolute() for entry in sys.path), key=lambda root: -len(root.parts)
        )
        self._names: dict[Path, str] = {}

    def __call__(self, path: Path) -> str:
        if path not in self._names:
            roots = (
                [self._cwd] if path.is_relative_to(self._source) else filter(path.is_relative_to, self._roots)
            )
            root = next(iter(roots), None)
            self._names[path] = valid(os.path.relpath(path, root) if root else str(path))
        return self._names[path]
