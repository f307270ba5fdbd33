"""Writes each distinct operator call to the recording before it runs, with its tensors or their statistics.

This runs inside the recorded program, which may have only torch installed, so it must not import nightrig.
"""

from __future__ import annotations

import atexit
import ctypes
import fcntl
import hashlib
import json
import math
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

FLOAT_VARIANTS = 4
"""How many calls are kept among those that differ only in a float, as an optimiser's do at every step."""

MAX_CALLS = 100_000
SKIPPED_FRAMES = (os.path.dirname(torch.__file__) + os.sep, __file__)


class Recorder:
    """Writes one process's distinct calls to its own file. All the threads of the process share it."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder
        self.describer = ArgumentWriter(folder, budget)
        self.seen: set[Hashable] = set()
        self.variants: Counter[Hashable] = Counter()
        self.start_file()
        os.register_at_fork(after_in_child=self.start_file)

    def start_file(self) -> None:
        self.lock = threading.Lock()
        self.path = self.folder / f"calls-{time.time_ns()}-{os.getpid()}.jsonl"

    def record_call(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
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
        # The file is opened for each line. The line is then saved even if the operator kills the process, or
        # if the program closes descriptors that it does not know.
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line, separators=(",", ":")) + "\n")


def signature(values: Iterable[Any], floats: list[str]) -> Hashable:
    """Returns a key that tells distinct calls apart, and appends float arguments to `floats`.

    It runs on every call, so it never reads a tensor's contents.
    """
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind in PLAIN_TYPES:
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


PLAIN_TYPES = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


def on_meta(value: Any) -> bool:
    """Returns True if a value is on the meta device, where libraries build models and nothing is computed."""
    if isinstance(value, (list, tuple)):
        return any(map(on_meta, value))
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type == "meta"


def origin() -> dict[str, str]:
    """Returns the autograd node that made the current call, or the innermost source line outside torch."""
    node = torch._C._current_autograd_node()
    if node is not None:
        return {"phase": "backward", "where": node.name()}
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename.startswith(SKIPPED_FRAMES):
        frame = frame.f_back
    where = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
    return {"phase": "forward", "where": where}


class RecordingMode(TorchDispatchMode):
    """The dispatch mode that passes each operator call to a `Recorder`."""

    supports_higher_order_operators = True

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Turns off torch's guard against Dynamo, which would import it and slow down every call."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A subclass such as DTensor goes first; its plain calls come back here.
        kwargs = kwargs or {}
        self.recorder.record_call(func, args, kwargs)
        return func(*args, **kwargs)


def start() -> None:
    recorder = Recorder(Path(os.environ["NIGHTRIG_RECORDING"]), int(os.environ["NIGHTRIG_RECORDING_BUDGET"]))
    enter_in_all_threads(lambda: RecordingMode(recorder))


def enter_in_all_threads(make_mode: Callable[[], TorchDispatchMode]) -> None:
    """Enters a dispatch mode in this thread and in every thread that Python starts later.

    A dispatch mode belongs to one thread, and only autograd's threads inherit it.
    """
    bootstrap: Callable[[threading.Thread], None] = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap_in_mode(thread: threading.Thread) -> None:
        with make_mode():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = bootstrap_in_mode  # type: ignore[attr-defined]
    # Autograd's threads drop their copy of the mode just after `backward` returns. That takes the GIL, and
    # aborts the process if the interpreter has begun to exit.
    atexit.register(time.sleep, 0.1)
    make_mode().__enter__()  # type: ignore[no-untyped-call]


MAX_KEPT_WHOLE = 64
"""A tensor of up to this many elements keeps its values, since lengths, offsets and scalars must be exact."""

SAMPLE = 32768
SORTED_SAMPLE = 1024
QUANTILES = 33

Described = list[tuple[torch.Tensor, dict[str, Any]]]


class ArgumentWriter:
    """Turns a call's arguments into JSON values, and saves its tensors while the budget lasts."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.folder = folder
        self.budget = budget

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        tensors: Described = []
        line = {
            "args": describe(args, tensors),
            "kwargs": {name: describe(value, tensors) for name, value in kwargs.items()},
        }
        try:
            self.add_contents(tensors)
        # Do not raise here. The program will meet the device's fault in its own code.
        except RuntimeError as error:
            return {
                "args": [{"opaque": f"a tensor that could not be read: {str(error)[:200]}"}],
                "kwargs": {},
            }
        return line

    def add_contents(self, tensors: Described) -> None:
        large = []
        for tensor, entry in tensors:
            if tensor.numel() <= MAX_KEPT_WHOLE:
                entry["values"] = real(on_cpu(tensor)).flatten().tolist()
            else:
                large.append((tensor, entry))
        if not self.save(large):
            for tensor, entry in large:
                entry.update(statistics(tensor))

    def save(self, tensors: Described) -> bool:
        """Saves all of a call's tensors or none, because real and drawn values may not fit together."""
        if not 0 < sum(tensor.numel() * tensor.element_size() for tensor, _ in tensors) <= self.budget:
            return False
        copies = [on_cpu(tensor) for tensor, _ in tensors]
        contents = [(ctypes.c_char * copy.nbytes).from_address(copy.data_ptr()) for copy in copies]
        names = [hashlib.sha256(content).hexdigest()[:32] for content in contents]
        folder = self.folder / "tensors"
        with (folder / "used").open("r+", encoding="ascii") as counter:
            fcntl.lockf(counter, fcntl.LOCK_EX)  # All the program's processes share one budget.
            new = {name: contents[at] for at, name in enumerate(names) if not (folder / name).exists()}
            used = int(counter.read()) + sum(map(len, new.values()))
            if used > self.budget:
                return False
            counter.seek(0)
            counter.write(str(used))
            counter.flush()
            for name, content in new.items():
                (folder / "partial").write_bytes(content)
                (folder / "partial").replace(folder / name)
        for at, (_, entry) in enumerate(tensors):
            entry["file"] = names[at]
        return True


def describe(value: Any, tensors: Described) -> Any:
    """Returns an argument as a JSON value.

    Each tensor's entry has no contents yet, and is added to `tensors`.
    """
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [describe(item, tensors) for item in value]
    if isinstance(value, torch.Tensor):
        return describe_tensor(value, tensors)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return None if isinstance(value, torch.Generator) else {"opaque": type(value).__name__}


def describe_tensor(tensor: torch.Tensor, tensors: Described) -> dict[str, Any]:
    plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    dtype = str(tensor.dtype).removeprefix("torch.")
    if not plain or dtype.startswith(("bits", "float4")) or tensor._is_zerotensor():
        return {"opaque": "a sparse, nested or quantized tensor"}
    entry = {
        "dtype": dtype,
        "device": tensor.device.type,
        "shape": list(tensor.shape),
        "strides": list(tensor.stride()),
        "offset": tensor.storage_offset(),
    }
    sizes = [min(size, 1) if tensor.stride(dim) == 0 else size for dim, size in enumerate(tensor.shape)]
    tensors.append((tensor if sizes == entry["shape"] else tensor.as_strided(sizes, tensor.stride()), entry))
    return {"tensor": entry}


def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def statistics(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns quantiles and extremes.

    They come from a sample on the CPU, so no device kernel computes them.
    """
    floating = tensor.is_floating_point() or tensor.is_complex()
    sample = real(on_cpu(subsample(tensor, SAMPLE))).flatten().to(torch.float64 if floating else torch.int64)
    ordered = subsample(sample, SORTED_SAMPLE).sort().values
    quantiles = ordered[torch.linspace(0, len(ordered) - 1, QUANTILES, device="cpu").round().long()].tolist()
    low, high = sample.aminmax()
    found: dict[str, Any] = {"quantiles": quantiles, "extremes": [low.item(), high.item()]}
    if tensor.dim() == 1 and bool((sample[1:] >= sample[:-1]).all()):
        found["ascending"] = True
    return found


def subsample(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Returns at most `count` elements. The step is coprime with the size, so it reaches every column."""
    if tensor.numel() <= count:
        return tensor
    step = math.ceil(tensor.numel() / count)
    while math.gcd(step, tensor.numel()) != 1:
        step += 1
    in_memory_order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(in_memory_order).reshape(-1)[::step]
