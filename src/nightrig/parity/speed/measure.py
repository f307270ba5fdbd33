"""Measures one workload in one direction, and adds it to the table."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nightrig.parity import modes, tables
from nightrig.parity.calls import Call, Side, named_tensors
from nightrig.parity.rule import dtype_name
from nightrig.parity.runs import random_like, returned
from nightrig.parity.speed import table
from nightrig.parity.speed.estimates import Estimate
from nightrig.parity.speed.options import Options
from nightrig.parity.speed.table import Row
from nightrig.parity.speed.timing import Work, take_samples

DIRECTIONS = ("forward", "backward")


def measure(name: str, direction: str, options: Options) -> Row:
    """A slowdown past the limit is measured a second time, and the second result stands."""
    row = _measure(name, direction, options)
    if row.exceeds(options.max_slowdown):
        row = _measure(name, direction, options)
    if folder := os.environ.get("NIGHTRIG_ARTIFACTS"):
        # After a crash, another process wrote the rows so far.
        rows = table.rows_in(Path(folder), options.device) | {row.name: row.cells()}
        tables.write_table("speed", table.title(options.device), table.COLUMNS, list(rows.values()))
    return row


def complaint(row: Row, options: Options) -> str:
    if not row.exceeds(options.max_slowdown):
        return ""
    name, own, _, against, reference, speed, span, _ = row.cells()
    return (
        f"{name} takes {own} ms, against {reference} ms ({against}): {speed} the speed ({span} with noise), "
        f"past the allowed slowdown of {options.max_slowdown:.0%}"
    )


def _measure(name: str, direction: str, options: Options) -> Row:
    label = f"{name} {direction} {dtype_name(options.dtype)} {options.mode}"
    call = _call(name, options)
    sides = [(options.device, options.mode)]
    if options.against != "last":
        sides.append(("cpu", modes.EAGER) if options.against == "cpu" else (options.device, options.against))
    backward = direction == "backward"
    with torch.set_grad_enabled(backward):
        own, *others = map(Estimate.of, take_samples([_work(call, *side, backward) for side in sides]))
    if others:
        return Row(label, own, options.against, others[0])
    previous = os.environ.get("NIGHTRIG_PREVIOUS")
    return Row(
        label, own, "last run", table.earlier(Path(previous), options.device, label) if previous else None
    )


def _call(name: str, options: Options) -> Call:
    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().to(options.dtype).requires_grad_()
        return value.to(options.dtype) if isinstance(value, torch.nn.Module) else value

    torch.manual_seed(0)
    return Call(name, lambda function, *inputs: function(*inputs), list(map(cast, options.workloads[name]())))


def _work(call: Call, device: str, mode: str, backward: bool) -> Work:
    args, _ = Side(device).arguments(call, gradients=backward)
    function = modes.prepare(call.function, mode)
    synchronize = partial(torch.get_device_module(torch.device(device).type).synchronize, device)

    def forward_batch(count: int) -> Callable[[], None]:
        def run() -> None:
            for _ in range(count):
                function(*args)

        return run

    if not backward:
        return Work(forward_batch, synchronize)

    def outputs() -> list[torch.Tensor]:
        return [tensor for _, tensor in returned(function(*args)) if tensor.requires_grad]

    inputs = [tensor for _, tensor in named_tensors(args, {}) if tensor.requires_grad]
    upstream = [gradient.to(device) for gradient in random_like(outputs())]
    if not upstream:
        raise NoGradient(f"{call.name} has no gradient")

    def backward_batch(count: int) -> Callable[[], None]:
        graphs = [outputs() for _ in range(count)]

        def run() -> None:
            for ends in graphs:
                torch.autograd.grad(ends, inputs, upstream, allow_unused=True)

        return run

    return Work(backward_batch, synchronize)


class NoGradient(Exception):
    """A workload has no backward pass to time."""
