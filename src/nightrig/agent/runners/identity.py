"""Gives each test an id that means the same test in every process, on every machine and on every night.

Two things get in the way. An id may hold the address of an object, which is removed here. Or an id may only
count its parameters, as `test_add[dtype0]` does, while their order comes from a set and changes with each
process. Such a test also gets a hash of its parameters, by which a later process finds it again.
"""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from nightrig.agent.text import valid

_Test = TypeVar("_Test")

PRINTED_ADDRESS = re.compile(r" at 0x[0-9a-f]{6,}\b| id='\d{7,}'")
"""An address as the `repr` of a Python object or a mock shows it."""
_ADDRESS = re.compile(rf"{PRINTED_ADDRESS.pattern}|\b0x[0-9a-f]{{12}}\b")
_VARIES = re.compile(r"""[0-9a-f]{8}|\d{6}|['"]/|[{\n]|tensor\(|array\(|datetime|device\(""")
"""Text that may differ between processes for the same test, such as random numbers and temporary paths."""
_NUMBERED = re.compile(r"_\d+(?:_|$)")
_PLAIN = (str, bytes, int, float, complex, type(None))
_MOST_LEVELS, _MOST_MEMBERS, _LONGEST_TEXT = 6, 32, 200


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
    """Names a file of the source from the working directory, and an installed file as it is imported."""

    def __init__(self, source: str) -> None:
        self._source, self._cwd = Path(source), Path.cwd()
        roots = (Path(entry).absolute() for entry in sys.path)
        self._roots = sorted(roots, key=lambda root: len(root.parts), reverse=True)
        self._names: dict[Path, str] = {}

    def __call__(self, path: Path) -> str:
        if path not in self._names:
            root: Path | None = self._cwd
            if not path.is_relative_to(self._source):
                root = next(filter(path.is_relative_to, self._roots), None)
            self._names[path] = valid(os.path.relpath(path, root) if root else str(path))
        return self._names[path]


def without_addresses(test: str, file: Path) -> str:
    """Removes the addresses of objects from an id. An address that is written in the test's file stays."""
    if not _ADDRESS.search(test):
        return test
    written = file.read_text(errors="replace") if file.is_file() else ""
    return _ADDRESS.sub(lambda address: address[0] if address[0] in written else "", test)


def without_number(name: str) -> str:
    """Returns the part of a test's name before its first number: `test_add` for `test_add_0_small`."""
    return _NUMBERED.split(name, maxsplit=1)[0]


def generated_from(name: str, owner: object) -> tuple[str, list[object]]:
    """Returns the name without its number, and the parameters, of a generated test such as `test_add_0`.

    Libraries such as parameterized and ddt keep the parameters in the function that they add to `owner`.
    """
    base, *rest = _NUMBERED.split(name, maxsplit=1)
    function = getattr(owner, name, None) if rest else None
    values = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # The cell is empty.
            values.append(cell.cell_contents)
    return base, [value for value in values if not inspect.isfunction(value)]


def generated_class(parent: str, kind: type | None) -> tuple[str, dict[str, object]]:
    """Returns a class's id without its number, and the parameters, if it is generated, as `TestAdd_0` is."""
    outer, separator, name = parent.rpartition("::")
    base, *rest = _NUMBERED.split(name, maxsplit=1)
    return (outer + separator + base, public_values(kind)) if kind and rest else (parent, {})


def public_values(owner: object) -> dict[str, object]:
    """Returns the data that a class or an object holds under public names."""
    return {
        name: value
        for name, value in vars(owner).items()
        if not (name.startswith("_") or name == "pytestmark" or inspect.isroutine(value))
    }


class Descriptions:
    """Describes parameters with text that is the same in every process."""

    def __init__(self) -> None:
        self._objects: dict[tuple[int, int], tuple[object, str]] = {}
        """Each object is kept beside its text, so that no other object gets its `id`."""
        self._met_object = False

    def __call__(self, value: object) -> str:
        """Returns nothing for plain data: with a fixed hash seed, a set of that always has the same order."""
        self._met_object = False
        text = self._describe(value, _MOST_LEVELS)
        return text if self._met_object else ""

    def _describe(self, value: Any, levels: int) -> str:
        kind: Any = type(value)
        if issubclass(kind, (tuple, list, set, frozenset, dict)):
            if not levels or len(value) > _MOST_MEMBERS:
                return str(kind.__name__)
            members = value.items() if isinstance(value, dict) else value
            texts = [self._describe(member, levels - 1) for member in members]
            return f"({', '.join(texts if isinstance(value, tuple) else sorted(texts))})"
        if kind in _PLAIN:
            # Before Python 3.12, the hash of None is its address, so it also changes the order of a set.
            self._met_object |= value is None and sys.version_info < (3, 12)
            return _stable_repr(value)
        self._met_object = True
        key = (id(value), levels)
        if key not in self._objects:
            text = _stable_repr(value)
            if kind.__repr__ is object.__repr__ and levels:
                text += self._describe(getattr(value, "__dict__", None), min(levels - 1, 2))
            if inspect.isfunction(value) and value.__name__ == "<lambda>":  # These all print alike.
                text += repr(
                    (value.__code__.co_names, [x for x in value.__code__.co_consts if type(x) in _PLAIN])
                )
            self._objects[key] = (value, text)
        return self._objects[key][1]


def _stable_repr(value: object) -> str:
    """Returns the value's `repr` without addresses, or its type's name if the rest may vary as well."""
    kind = type(value)
    if hasattr(kind, "shape"):  # Printing a tensor is work on the device, and can crash.
        return kind.__name__
    try:
        text = _ADDRESS.sub("", repr(value))
    except Exception:
        return kind.__name__
    return kind.__name__ if len(text) > _LONGEST_TEXT or _VARIES.search(text) else text


class CollectedTests(Generic[_Test]):
    """The tests of one process by their ids. `earlier` is the `parameters` of an earlier process."""

    def __init__(self, earlier: Mapping[str, str]) -> None:
        self.tests: dict[str, _Test] = {}
        self.parameters: dict[str, str] = {}
        """A hash of the parameters of each test that has objects among them."""
        self.marks: dict[str, str] = {}
        """The names of each test's pytest marks, in which `-k` searches too."""
        self._earlier = earlier
        self._earlier_ids = {digest: test for test, digest in earlier.items()}
        self._distinct_id, self._distinct_parameters = Distinct(), Distinct()
        self._describe = Descriptions()

    def add(self, name: str, test: _Test, function: str = "", parameters: object = ()) -> None:
        """Adds a test under the id that the same parameters had earlier, or else under `name`.

        If that name belonged to other parameters, the test is left out, so that it cannot answer for them.
        """
        name, digest = self._distinct_id(name), ""
        if description := self._describe(parameters):
            key = self._distinct_parameters(function + description)
            digest = hashlib.sha256(key.encode()).hexdigest()[:16]
        if digest in self._earlier_ids:
            name = self._earlier_ids[digest]
        elif name in self._earlier:
            return
        self.tests[name] = test
        if digest:
            self.parameters[name] = digest
