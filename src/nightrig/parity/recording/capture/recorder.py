"""A dispatch mode that writes down each distinct operator call before it runs."""

from __future__ import annotations

import atexit
import json
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .describe import Describer

FLOAT_VARIANTS = 4
"""Calls kept among those that differ only in a float argument, as an optimiser's do at every step."""

MAX_CALLS = 100_000
LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep)


class Recorder:
    """Shared by all the threads of one process."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder
        self.describer = Describer(folder, budget)
        self.seen: set[Hashable] = set()
        self.variants: Counter[Hashable] = Counter()
        self.open_anew()
        os.register_at_fork(after_in_child=self.open_anew)

    def open_anew(self) -> None:
        self.lock = threading.Lock()
        self.path = self.folder / f"calls-{time.time_ns()}-{os.getpid()}.jsonl"

    def note(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        floats: list[str] = []
        kind = (op, signature(args, floats), signature(kwargs.items(), floats) if kwargs else None)
        key = (kind, *floats)
        if key in self.seen or self.variants[kind] >= FLOAT_VARIANTS or len(self.seen) > MAX_CALLS:
            return
        if op.namespace in ("profiler", "higher_order") or on_meta([*args, *kwargs.values()]):
            return
        with self.lock:
            self.seen.add(key)
            self.variants[kind] += 1
            if len(self.seen) > MAX_CALLS:
                self.write({"truncated": MAX_CALLS})
            else:
                self.write({"op": str(op), **origin(), **self.describer.arguments(args, kwargs)})

    def write(self, line: dict[str, Any]) -> None:
        # Opened for each line: it is on disk if the operator then kills the process, and the program
        # is free to close descriptors that it does not know.
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, separators=(",", ":")) + "\n")


def signature(values: Iterable[Any], floats: list[str]) -> Hashable:
    """What makes a call distinct. This runs on every call, so it reads no tensor's contents."""
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            parts.append(value)
        elif isinstance(value, torch.Tensor):
            dense = value.layout is torch.strided and not value.is_nested
            parts.append((value.dtype, value.device, value.shape, value.stride()) if dense else value.layout)
        elif isinstance(value, (list, tuple)):
            parts.append(signature(value, floats))
        else:
            parts.append(kind)
            if kind is float or kind is complex:
                floats.append(repr(value))
    return tuple(parts)


PLAIN = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


def on_meta(value: Any) -> bool:
    """Such a call computes nothing. Libraries make many while they build a model."""
    if isinstance(value, (list, tuple)):
        return any(map(on_meta, value))
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "meta"


def origin() -> dict[str, str]:
    """The autograd node that made the current call, or the innermost line outside torch."""
    node = torch._C._current_autograd_node()
    if node is not None:
        return {"phase": "backward", "where": node.name()}
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    where = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
    return {"phase": "forward", "where": where}


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Dynamo is off while recording, and guarding against it would import it and slow every call."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass such as DTensor goes first; its plain calls come back here.
        kwargs = kwargs or {}
        self.recorder.note(func, args, kwargs)
        return func(*args, **kwargs)


def start() -> None:
    """Modes belong to a thread. Autograd's threads inherit the caller's; Python's are given one here."""
    recorder = Recorder(Path(os.environ["NIGHTRIG_RECORDING"]), int(os.environ["NIGHTRIG_RECORDING_BUDGET"]))
    bootstrap: Callable[[threading.Thread], None] = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_recorded(thread: threading.Thread) -> None:
        with Mode(recorder):
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_recorded  # type: ignore[attr-defined]
    # Autograd's threads drop their copy of the mode just after `backward` returns. That takes the GIL, and
    # aborts the process if the interpreter has begun to exit.
    atexit.register(time.sleep, 0.1)
    Mode(recorder).__enter__()  # type: ignore[no-untyped-call]
