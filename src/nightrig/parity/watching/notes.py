"""Writes what the watcher sees to files, at once, so that a crash loses nothing.

`explain/trials.py` reads them. Each line of a `.notes` or `.running` file is a `CallNote` as JSON.
"""

import contextlib
import io
import json
import mmap
import os
import re
import time
from collections.abc import Iterator
from typing import Any

import torch
from nightrig_startup import Unpatched  # type: ignore[import-not-found]
from torch.utils._pytree import tree_map

from nightrig.parity.calls import Call, OnCpu

MAX_SAVED_BYTES = 256 << 20
_SLOTS = 64
_SLOT_BYTES = 4096
_EMPTY_SLOT = b" " * (_SLOT_BYTES - 1) + b"\n"
_encode = json.JSONEncoder().encode  # Tests may patch the functions of `json`.


def note_line(**fields: object) -> bytes:
    """Returns a note as JSON. Texts are cut so that it fits in a slot of `RunningCalls`."""
    for limit in (1000, 50):
        cut = {name: value[:limit] if isinstance(value, str) else value for name, value in fields.items()}
        line = _encode(cut).encode()
        if len(line) < _SLOT_BYTES:
            break
    return line


class NoteWriter:
    """Writes the notes of one process."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._stem = os.path.join(folder, f"{time.time_ns()}-{Unpatched.getpid()}")
        self.running = RunningCalls(f"{self._stem}.running")

    def write(self, line: bytes) -> None:
        _append(f"{self._stem}.notes", line + b"\n")

    def save_call(self, operator: str, call: Call) -> None:
        """Saves a call's arguments for its reproducer. The first call of each operator is kept."""
        path = os.path.join(self._folder, re.sub(r"\W", ".", operator) + ".call")
        size = sum(tensor.untyped_storage().nbytes() for tensor in call.tensors().values())
        if size > MAX_SAVED_BYTES or os.path.exists(path):
            return
        data = io.BytesIO()
        torch.save([call.name, *tree_map(_storable, [list(call.args), dict(call.kwargs)])], data)
        with contextlib.suppress(FileExistsError):
            _append(path, data.getvalue(), os.O_EXCL)


def _storable(value: Any) -> Any:
    if isinstance(value, OnCpu):
        return {"on_cpu": value.value}
    return {"constant": str(value)} if isinstance(value, (torch.memory_format, torch.layout)) else value


def load_call(path: str) -> Call:
    """Returns the call that `save_call` saved."""

    def restore(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(restore, value))
        if isinstance(value, dict):
            is_constant = "constant" in value
            return getattr(torch, value["constant"].split(".")[1]) if is_constant else OnCpu(value["on_cpu"])
        return value

    name, args, kwargs = torch.load(path, weights_only=True)
    namespace, packet, overload = name.split(".")
    function = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    return Call(name, function, restore(args), {key: restore(value) for key, value in kwargs.items()})


def _append(path: str, data: bytes, flags: int = 0) -> None:
    file = Unpatched.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | flags, 0o644)
    try:
        while data:
            data = data[Unpatched.write(file, data) :]
    finally:
        Unpatched.close(file)


class RunningCalls:
    """A small file with the calls that have begun and not ended. It is mapped, so a write is cheap."""

    def __init__(self, path: str) -> None:
        _append(path, _EMPTY_SLOT * _SLOTS)
        file = Unpatched.open(path, os.O_RDWR)
        self._memory = mmap.mmap(file, 0)
        Unpatched.close(file)
        self._free = list(reversed(range(0, _SLOTS * _SLOT_BYTES, _SLOT_BYTES)))
        self._started: dict[int, float] = {}

    @contextlib.contextmanager
    def during(self, line: bytes) -> Iterator[None]:
        try:
            start = self._free.pop()
        except IndexError:
            start = None
        if start is None:
            yield
            return
        self._memory[start : start + len(line)] = line
        self._started[start] = Unpatched.monotonic()
        try:
            yield
        finally:
            del self._started[start]
            self._memory[start : start + len(line)] = _EMPTY_SLOT[: len(line)]
            self._free.append(start)

    def longest_seconds(self) -> float:
        now = Unpatched.monotonic()
        return float(now - min(self._started.copy().values(), default=now))
