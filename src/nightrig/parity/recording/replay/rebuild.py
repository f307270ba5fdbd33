"""Turns a recorded call into one that can be checked."""

import math
import re
import zlib
from collections.abc import Callable
from typing import Any

import torch

from nightrig.parity import calls as checked
from nightrig.parity.recording.calls import MAX_ELEMENTS, Call, Named, Tensor, Unreplayable
from nightrig.parity.recording.replay import tensors
from nightrig.parity.recording.replay.operators import resolve
from nightrig.parity.recording.replay.portable import by_name, portable


def rebuild(recorded: Call, *, mixed: bool) -> checked.Call:
    """With `mixed`, what was on the CPU stays there. The same call always gets the same values."""
    resolve(recorded.op)
    for leaf in recorded.leaves():
        if isinstance(leaf, Named) and leaf.kind == "opaque":
            raise Unreplayable(f"an argument was not recorded: {leaf.name}")
    call = portable(recorded)
    if sum(max(tensor.span, math.prod(tensor.shape)) for tensor in call.tensors()) > MAX_ELEMENTS:
        raise Unreplayable(f"its tensors have more than {MAX_ELEMENTS:,} elements")
    if not all(name.isidentifier() for name in call.kwargs):
        raise Unreplayable("a keyword is not a name")
    generator = torch.Generator().manual_seed(zlib.crc32(ascii(call.name).encode()))

    def make(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [make(item) for item in value]
        if isinstance(value, Tensor):
            tensor = tensors.build(value, generator)
            return checked.OnCpu(tensor) if mixed and value.device == "cpu" else tensor
        return _constant(value, mixed) if isinstance(value, Named) else value

    args = make(call.args)
    if call.op in ("Tensor.__getitem__", "Tensor.__setitem__") and isinstance(args[1], list):
        args[1] = tuple(args[1])  # A dump writes `x[a, b]` and `x[[a, b]]` alike, and the first is usual.
    _separate_writes(call, args, generator)
    return checked.Call(
        name=call.op,
        function=_function(call),
        args=args,
        kwargs={name: make(value) for name, value in call.kwargs.items()},
        upstream=[tensors.build(each, generator) for each in call.upstream] or None,
    )


def _constant(value: Named, mixed: bool) -> Any:
    if value.kind != "device":
        return tensors.named(value.kind, value.name)
    return checked.OnCpu(torch.device("cpu")) if mixed and value.name == "cpu" else torch.device("cpu")


def _function(call: Call) -> Callable[..., Any]:
    function = resolve(call.op)
    is_aten = call.op.startswith("aten.")
    if call.upstream and not is_aten:
        # The call may work in place, which autograd forbids on a leaf.
        return lambda *args, **kwargs: function(*map(_not_leaf, args[:1]), *args[1:], **kwargs)
    if is_aten and (defined := _defined_outputs(call)):
        return lambda *args, **kwargs: [
            output if wanted else None
            for output, wanted in zip(function(*args, **kwargs), defined, strict=False)
        ]
    return function


def _not_leaf(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) and value.requires_grad else value


def _defined_outputs(call: Call) -> Any:
    """A device may return anything for a gradient that was not asked for, and for its own saved state."""
    if re.fullmatch(r"aten\.(_embedding_bag(_forward_only)?|_ctc_loss|nll_loss(2d)?_forward)\.\w+", call.op):
        return [True]
    return by_name(call).get("output_mask")


def _separate_writes(call: Call, args: list[Any], generator: torch.Generator) -> None:
    """Which of two writes to one place wins is undefined, so drawn indices must not repeat."""

    def drawn(position: int) -> list[torch.Tensor]:
        specs, made = call.args[position], args[position]
        pairs = zip(specs, made, strict=True) if isinstance(specs, list) else [(specs, made)]
        indices = [(spec, getattr(each, "value", each)) for spec, each in pairs if spec is not None]
        usable = all(
            spec.quantiles and "int" in spec.dtype and 0 not in (spec.strides or ()) for spec, _ in indices
        )
        return [each for _, each in indices] if usable else []

    def distinct(rows: tuple[int, ...], among: int, count: int) -> torch.Tensor:
        return torch.rand(*rows, among, generator=generator).argsort()[..., :count]

    packet = call.op.split(".")[1].strip("_")
    if packet in ("scatter", "index_copy") and len(args) > 2 and "reduce" not in call.kwargs:
        for index in drawn(2):
            along = index.movedim(args[1], -1) if packet == "scatter" and index.dim() else index.view(-1)
            size = call.args[0].shape[args[1]]
            if along.shape[-1] <= size:
                along.copy_(distinct(along.shape[:-1], size, along.shape[-1]))
    elif packet in ("index_put", "index_put_impl") and not any(args[3:4]) and (indices := drawn(1)):
        sizes = [
            size for size, spec in zip(call.args[0].shape, call.args[1], strict=False) if spec is not None
        ]
        if all(index.shape == indices[0].shape for index in indices) and indices[0].numel() <= math.prod(
            sizes
        ):
            places = distinct((), math.prod(sizes), indices[0].numel())
            for index, coordinate in zip(indices, torch.unravel_index(places, sizes), strict=True):
                index.copy_(coordinate.view(index.shape))
