"""Makes a failing call smaller and simpler, for as long as it still fails."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nightrig.parity.calls import Call, OnCpu, leaves
from nightrig.parity.watching.operators import with_strides

SMALLEST = 2
"""No dimension gets smaller than this. A size of 1 often takes another path, which may have other bugs."""
FEW_ELEMENTS = 32


def shrink(call: Call, still_fails: Callable[[Call], bool], seconds: float) -> Call:
    """Returns the simplest call found in this time. `still_fails` must refuse an invalid call."""
    deadline = time.monotonic() + seconds

    def first_failing(candidates: Iterator[Call]) -> Call | None:
        return next((each for each in candidates if time.monotonic() < deadline and still_fails(each)), None)

    while smaller := first_failing(_smaller(call)):
        call = smaller
    for change in (_contiguous, _evenly_spaced, _rounded):
        simpler = _mapped(call, change)
        pairs = zip(call.tensors().values(), simpler.tensors().values(), strict=True)
        if any(before is not after for before, after in pairs):
            call = first_failing(iter([simpler])) or call
    return call


def _smaller(call: Call) -> Iterator[Call]:
    """Yields calls with smaller tensors. Dimensions of equal size shrink alike, as they often must."""
    sizes = {size for tensor in call.tensors().values() for size in tensor.shape if size > SMALLEST}
    halved = {size: max(SMALLEST, size // 2) for size in sizes}
    changes = [dict.fromkeys(sizes, SMALLEST), halved] if len(sizes) > 1 else []
    for size in sorted(sizes, reverse=True):
        changes += [{size: new} for new in dict.fromkeys([SMALLEST, halved[size]])]
    has_integers = any(type(value) is int for _, value in leaves("", [call.args, dict(call.kwargs)]))
    for change in changes:
        for from_end in (False, True):
            cut = partial(_cut, change, from_end)
            yield _mapped(call, cut)
            if has_integers:  # They may repeat a size, as `normalized_shape` does.
                yield _mapped(call, cut, change)


def _mapped(call: Call, change: Callable[[Tensor], Tensor], integers: dict[int, int] | None = None) -> Call:
    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return change(value)
        if isinstance(value, OnCpu):
            return OnCpu(visit(value.value))
        if isinstance(value, (list, tuple)):
            return list(map(visit, value))
        return integers.get(value, value) if integers and type(value) is int else value

    return replace(call, args=visit(call.args), kwargs={key: visit(v) for key, v in call.kwargs.items()})


def _cut(sizes: dict[int, int], from_end: bool, tensor: Tensor) -> Tensor:
    """Returns a corner of the tensor, in memory of its own with the same order of dimensions."""
    corner = tensor
    for dim, size in enumerate(tensor.shape):
        if size in sizes:
            corner = corner.narrow(dim, size - sizes[size] if from_end else 0, sizes[size])
    if corner is tensor:
        return tensor
    corner = corner.clone(
        memory_format=torch.contiguous_format if tensor.is_contiguous() else torch.preserve_format
    )
    if corner.dtype == torch.int64 and corner.numel() and int(corner.max()) >= min(sizes.values()):
        corner = corner % min(sizes.values())  # Indices must stay within the smaller tensors.
    if corner.is_contiguous() and not tensor.is_contiguous():
        return with_strides(corner, [2 * stride for stride in corner.stride()])
    return corner


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def _evenly_spaced(tensor: Tensor) -> Tensor:
    """Replaces the values of a large tensor with ones that a script can compute."""
    if tensor.numel() <= FEW_ELEMENTS or not tensor.is_floating_point():
        return tensor
    finite = tensor.double().nan_to_num(0, 0, 0)
    values = evenly_spaced(float(f"{finite.min():.2g}"), float(f"{finite.max():.2g}"), tensor)
    return with_strides(values, tensor.stride())


def evenly_spaced(first: float, last: float, like: Tensor) -> Tensor:
    return torch.linspace(first, last, like.numel()).reshape(like.shape).to(like.dtype)


def _rounded(tensor: Tensor) -> Tensor:
    if not 0 < tensor.numel() <= FEW_ELEMENTS or not tensor.is_floating_point():
        return tensor
    values = torch.tensor([float(f"{value:.2g}") for value in tensor.flatten().tolist()], dtype=tensor.dtype)
    return with_strides(values.reshape(tensor.shape), tensor.stride())
