"""Turns a call's arguments into the recording's JSON, and its tensors into statistics or files."""

from __future__ import annotations

import ctypes
import fcntl
import hashlib
import math
from pathlib import Path
from typing import Any

import torch

WHOLE = 64
"""A tensor of up to this many elements is kept as it is: lengths, offsets and scalars must stay exact."""

SAMPLE = 32768
SORTED_SAMPLE = 1024
QUANTILES = 33

Described = list[tuple[torch.Tensor, dict[str, Any]]]


class Describer:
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
        except RuntimeError as error:  # Whatever is wrong with the device, the program meets it by itself.
            return {
                "args": [{"opaque": f"a tensor that could not be read: {str(error)[:200]}"}],
                "kwargs": {},
            }
        return line

    def add_contents(self, tensors: Described) -> None:
        large = []
        for tensor, entry in tensors:
            if tensor.numel() <= WHOLE:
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
        with (folder / "used").open("r+", encoding="ascii") as ledger:
            fcntl.lockf(ledger, fcntl.LOCK_EX)  # The budget is one for all the program's processes.
            new = {name: contents[at] for at, name in enumerate(names) if not (folder / name).exists()}
            used = int(ledger.read()) + sum(map(len, new.values()))
            if used > self.budget:
                return False
            ledger.seek(0)
            ledger.write(str(used))
            ledger.flush()
            for name, content in new.items():
                (folder / "partial").write_bytes(content)
                (folder / "partial").replace(folder / name)
        for at, (_, entry) in enumerate(tensors):
            entry["file"] = names[at]
        return True


def describe(value: Any, tensors: Described) -> Any:
    """Leaves each tensor's entry without contents, and adds it to `tensors`."""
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
    """Computed on the CPU from a sample, so that they neither trust the device's kernels nor cost much."""
    floating = tensor.is_floating_point() or tensor.is_complex()
    sample = real(on_cpu(thin(tensor, SAMPLE))).flatten().to(torch.float64 if floating else torch.int64)
    ordered = thin(sample, SORTED_SAMPLE).sort().values
    quantiles = ordered[torch.linspace(0, len(ordered) - 1, QUANTILES, device="cpu").round().long()].tolist()
    low, high = sample.aminmax()
    found: dict[str, Any] = {"quantiles": quantiles, "extremes": [low.item(), high.item()]}
    if tensor.dim() == 1 and bool((sample[1:] >= sample[:-1]).all()):
        found["ascending"] = True
    return found


def thin(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """At most `count` elements, at a step that is coprime with the size and so reaches every column."""
    if tensor.numel() <= count:
        return tensor
    step = -(-tensor.numel() // count)
    while math.gcd(step, tensor.numel()) != 1:
        step += 1
    in_memory_order = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return tensor.permute(in_memory_order).reshape(-1)[::step]
