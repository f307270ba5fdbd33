"""Makes a recorded tensor again on the CPU, from its values, its file or its statistics."""

import math
import warnings
from pathlib import Path
from typing import Any

import torch

from nightrig.parity.recording.calls import Tensor, Unreplayable

ALIGNMENT = 256
"""A storage offset is kept modulo this: kernels care how a tensor is aligned, and not how far in it lies."""

PERIOD = 1_048_573
"""Drawn values repeat after this many, which saves time. It is prime, so no two rows or tiles are alike."""


def named(kind: str, name: str) -> Any:
    """A dtype, layout or memory format."""
    found = vars(torch).get(name)
    if type(found) is not getattr(torch, kind):
        raise Unreplayable(f"this torch has no {kind} {name!r}")
    return found


def build(spec: Tensor, generator: torch.Generator) -> torch.Tensor:
    dtype = named("dtype", spec.dtype)
    if spec.strides is None:
        return contents(spec, list(spec.shape), dtype, generator).requires_grad_(spec.requires_grad)
    sizes = [size if stride else min(size, 1) for size, stride in zip(spec.shape, spec.strides, strict=True)]
    offset = spec.offset % ALIGNMENT
    storage = torch.zeros(offset + spec.span, dtype=dtype)
    storage.as_strided(sizes, spec.strides, offset).copy_(contents(spec, sizes, dtype, generator))
    return storage.as_strided(spec.shape, spec.strides, offset).detach().requires_grad_(spec.requires_grad)


def contents(spec: Tensor, sizes: list[int], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    if spec.file is not None:
        return (load_saved if spec.file.suffix == ".pt" else load_raw)(spec.file, sizes, dtype)
    count = math.prod(sizes) * (2 if dtype.is_complex else 1)
    if spec.values is not None:
        flat = torch.tensor(spec.values, dtype=dtype.to_real())
    else:
        flat = draw(spec, count, dtype.to_real(), generator)
    return (flat.view(dtype) if count else flat.to(dtype)).reshape(sizes)


def load_raw(path: Path, sizes: list[int], dtype: torch.dtype) -> torch.Tensor:
    if path.stat().st_size != math.prod(sizes) * dtype.itemsize:
        raise Unreplayable(f"the file {path.name} does not have the size of its tensor")
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=dtype).reshape(sizes)


def load_saved(path: Path, sizes: list[int], dtype: torch.dtype) -> torch.Tensor:
    if torch.__version__ < "2.6":  # It compares as a version.
        raise Unreplayable("before torch 2.6, loading a .pt file can run code from it")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensor = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch's message advises loading it unsafely.
        raise Unreplayable(f"the file {path.name} holds something other than a plain tensor") from None
    if not isinstance(tensor, torch.Tensor) or (list(tensor.shape), tensor.dtype) != (sizes, dtype):
        raise Unreplayable(f"the file {path.name} does not hold the tensor that the dump describes")
    return tensor.detach()


def draw(spec: Tensor, count: int, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Values between the recorded quantiles, so indices, probabilities and variances stay in range."""
    floating = dtype.is_floating_point
    quantiles = torch.tensor(spec.quantiles, dtype=torch.float64 if floating else torch.int64)
    between = _floats_between if floating else _integers_between
    places = torch.rand(min(count, PERIOD), dtype=torch.float64, generator=generator) * (len(quantiles) - 1)
    bins = places.long()
    values = between(quantiles[:-1][bins], quantiles[1:][bins], places - bins).to(dtype)
    values = values.repeat(-(-count // PERIOD))[:count].clone() if count > PERIOD else values
    if count:
        values[0], values[-1] = torch.tensor(spec.extremes, dtype=quantiles.dtype)
    return values.to(quantiles.dtype).sort().values.to(dtype) if spec.ascending else values


def _floats_between(low: torch.Tensor, high: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """Nothing lies between an infinity or NaN and a number, so there the number is taken."""
    values = torch.lerp(low, high, share)
    return values.where(values.isfinite(), low.where(low.isfinite(), high))


def _integers_between(low: torch.Tensor, high: torch.Tensor, share: torch.Tensor) -> torch.Tensor:
    """A negative number may be a marker, such as `ignore_index`, so only those that were seen are drawn."""
    width = high - low.clamp(min=0)
    inside = low + (share * (width.double() + 1)).long().clamp(min=0).minimum(width)
    return inside.where(low >= 0, low.where(share < 0.5, high))
