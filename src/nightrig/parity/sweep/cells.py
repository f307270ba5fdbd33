"""Runs one check over an operator's samples."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nightrig.parity import modes, settings
from nightrig.parity.calls import Call
from nightrig.parity.check import check_call
from nightrig.parity.differences import check_gradients
from nightrig.parity.failures import Checked
from nightrig.parity.rule import is_inexact
from nightrig.parity.sweep.operators import samples
from nightrig.parity.sweep.selection import Cell

_SAMPLES = 20
_ELEMENTS_A_SAMPLE = 10_000
"""An operator whose samples average more gets fewer of them, or grid_sampler_3d would take minutes."""
_COMPILED_SHARE = 10
"""A compiled check takes one sample for this many eager ones: each is compiled anew."""


def calls_of(cell: Cell) -> list[Call]:
    count = settings.number("NIGHTRIG_PARITY_SAMPLES", _SAMPLES)
    if cell.mode != modes.EAGER:
        count = max(1, count // _COMPILED_SHARE)
    calls = samples(cell.operator, cell.dtype, settings.seed(f"{cell.operator.name} {cell.dtype}"))[:count]
    totals = accumulate(sum(tensor.numel() for tensor in call.tensors().values()) for call in calls)
    return calls[: max(1, sum(total <= count * _ELEMENTS_A_SAMPLE for total in totals))]


def run_cell(cell: Cell, device: str) -> Iterator[Checked]:
    calls = calls_of(cell)
    torch.manual_seed(settings.seed(str(cell)))
    for index, call in enumerate(calls):
        if cell.check == "differences":
            yield Checked(
                call, check_gradients(call, device, mode=cell.mode, formula=False), device, True, cell.mode
            )
            continue
        directions = [cell.check == "backward"]
        if cell.check == "noncontiguous":
            call = _scattered(call, reverse=index % 2 == 1)
            directions += [True] * (cell.dtype in cell.operator.gradient_dtypes)
        for backward in directions:
            finding = check_call(call, device, backward=backward, mode=cell.mode)
            yield Checked(call, finding, device, backward, cell.mode)


def _scattered(call: Call, reverse: bool) -> Call:
    """The same values, either with their dimensions stored in reverse, or after an offset and with gaps."""

    def scatter(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor
        if reverse and sum(size > 1 for size in tensor.shape) > 1:
            order = list(reversed(range(tensor.ndim)))
            spread = tensor.detach().permute(order).contiguous().permute(order)
        else:
            # A kernel that reads a gap should get a wrong result, but not an index out of range.
            gap = torch.nan if is_inexact(tensor) else 0
            spread = torch.full((*tensor.shape, 2), gap, dtype=tensor.dtype)[..., 1].copy_(tensor.detach())
        return spread.detach().requires_grad_(tensor.requires_grad)

    def inside(value: Any) -> Any:
        return value if isinstance(value, torch.Size) else tree_map_only(Tensor, scatter, value)

    return replace(
        call, args=[*map(inside, call.args)], kwargs={key: inside(each) for key, each in call.kwargs.items()}
    )
