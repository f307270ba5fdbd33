"""Finds the entry of a baseline, or of a list of disabled tests, that covers a test."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_PIECE = 6
"""A glob is indexed by a piece of its literal text. This is the length of such a piece."""
_FEW = 32
"""With this many globs or fewer, it is quicker to try each one than to use an index."""


def owners(test_id: str) -> Iterator[str]:
    """Yields the id, and then the ids of its function, classes, file and folders."""
    yield test_id
    if test_id.endswith("][corner]"):
        # A parity test of corner samples is part of the operator's test, which older baselines list.
        yield test_id.removesuffix("[corner]")
    path, separator, names = test_id.partition("::")
    if separator:
        plain, bracket, _ = names.partition("[")
        parts = [path, *plain.split("::")]
        if not bracket:
            parts.pop()  # Without parameters, the function is the id itself.
        for count in range(len(parts), 0, -1):
            yield "::".join(parts[:count])
    while "/" in path:
        path = path.rpartition("/")[0]
        yield path


class _Glob:
    def __init__(self, key: str) -> None:
        self.key = key
        self.literals = re.split(r"[*?]", key)
        self.longest = max(self.literals, key=len)
        self._pattern: re.Pattern[str] | None = None

    def covers(self, test_id: str) -> bool:
        if self.longest not in test_id:
            return False
        if self._pattern is None:
            self._pattern = re.compile(fnmatch.translate(self.key.replace("[", "[[]")))
        return any(map(self._pattern.match, owners(test_id)))


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE] for start in range(len(text) - _PIECE + 1)]


class Patterns:
    """Matches tests against ids and globs. Only `*` and `?` are special, because ids contain brackets.

    A key that names a folder, file, class or function covers the tests in it.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self._exact = dict.fromkeys(keys)
        globs = [_Glob(key) for key in self._exact if "*" in key or "?" in key]
        self._unindexed: list[_Glob] = []
        self._by_piece: dict[str, list[_Glob]] = {}
        for glob in globs:
            pieces = [piece for literal in glob.literals for piece in _pieces(literal)]
            if pieces and len(globs) > _FEW:
                rarest = min(reversed(pieces), key=lambda piece: len(self._by_piece.get(piece, ())))
                self._by_piece.setdefault(rarest, []).append(glob)
            else:
                self._unindexed.append(glob)

    def match(self, test_id: str) -> str | None:
        """Returns the id if it is a key. Otherwise returns the longest key that covers it, or None."""
        if test_id in self._exact:
            return test_id
        if not self._exact:
            return None
        found = [owner for owner in owners(test_id) if owner in self._exact]
        found += [glob.key for glob in self._candidates(test_id) if glob.covers(test_id)]
        return max(found, key=lambda key: (len(key), key)) if found else None

    def _candidates(self, test_id: str) -> Iterator[_Glob]:
        yield from self._unindexed
        if self._by_piece:
            for piece in self._by_piece.keys() & _pieces(test_id):
                yield from self._by_piece[piece]


_DTYPES = "bool|uint8|int(?:8|16|32|64)|bfloat16|float(?:16|32|64)|complex(?:64|128)"
_DTYPE_SUFFIX = re.compile(rf"_(?:{_DTYPES})$")
_COMMON_DEVICES = {"cpu", "cuda", "xpu", "mps", "hpu", "npu", "sim", "privateuse1"}
_KEY = re.compile(r"\s*(\S+)\s+\((?:\S*\.)([^\s.]+)\)(?:\s.*)?")
_KEY_WITHOUT_MODULE = re.compile(r"\s*(\S+)\s+\((?!__main__)([^\s.]+)\)(?:\s.*)?")


def _class_name(name: str) -> str:
    return name.rpartition(".")[2].replace("PRIVATEUSE1", "NPU")


def _generic_name(name: str, class_name: str) -> str:
    """Returns a test's name without the dtype, or the device and dtype, that PyTorch appended to it.

    PyTorch also appends the device to the class, as in `TestOpsMLU.test_add_mlu_float32`, so any
    backend's name is recognized. A class that ends in PRIVATEUSE1 belongs to a backend of any name.
    """
    without_dtype = _DTYPE_SUFFIX.sub("", name)
    if without_dtype == name:
        return name
    generic, _, device = without_dtype.rpartition("_")
    if device in _COMMON_DEVICES or class_name.endswith((device.upper(), "PRIVATEUSE1")):
        return generic
    return without_dtype


class Disabled:
    """Matches tests against the keys of a .pytorch-disabled-tests.json: `test_name (module.Class)`.

    As in PyTorch, the class matches as a prefix, and the name matches with or without its device and dtype.
    As in torch_npu, PRIVATEUSE1 and NPU mean the same in a class name.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.malformed: list[str] = []
        self._by_name: dict[str, dict[str, str]] = defaultdict(dict)
        for key in keys:
            parts = _KEY.fullmatch(key) or _KEY_WITHOUT_MODULE.fullmatch(key)
            if parts:
                self._by_name[parts[1]].setdefault(_class_name(parts[2]), key)
            else:
                self.malformed.append(key)

    def match(self, test_id: str) -> str | None:
        """Returns the key that covers the test, or None."""
        if not self._by_name:
            return None
        names = test_id.partition("::")[2].partition("[")[0].split("::")
        if len(names) < 2:
            return None
        owner = _class_name(names[-2])
        for name in (names[-1], _generic_name(names[-1], names[-2])):
            classes = self._by_name.get(name)
            if classes:
                for length in range(len(owner), 0, -1):
                    if owner[:length] in classes:
                        return classes[owner[:length]]
        return None
