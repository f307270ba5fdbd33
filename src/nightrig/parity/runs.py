"""Runs a call on one side, and brings its results to the CPU."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nightrig.parity.calls import Call, Side, leaves, named_tensors
from nightrig.parity.rule import is_equal, widest

Tensors = dict[str, Tensor]


@dataclass
class Run:
    outputs: Tensors = field(default_factory=dict)
    """What the call returned, and the inputs that it changed."""
    gradients: Tensors = field(default_factory=dict)
    upstream: Sequence[Tensor] = ()
    changed: Collection[str] = ()


def run(
    call: Call,
    function: Callable[..., Any],
    side: Side,
    *,
    backward: bool,
    like: Run | None = None,
    outputs: bool = True,
) -> Run:
    """`like` is the call's first run: the others use its upstream gradients and read the same inputs."""
    args, kwargs = side.arguments(call, gradients=backward)
    inputs = dict(named_tensors(args, kwargs))
    done = Run()
    with _default_dtype(torch.float64) if side.wide else contextlib.nullcontext():
        result = function(*args, **kwargs)
        if outputs:
            done.outputs = {name: fetch(tensor) for name, tensor in returned(result)}
        if not backward:
            done.changed = like.changed if like else _changed(call.tensors(), inputs)
            done.outputs |= {f"{name} after the call": fetch(inputs[name]) for name in done.changed}
            return done
        ends = differentiable(call, result)
        done.upstream = like.upstream if like else call.upstream or random_like(ends)
        done.gradients = _gradients(ends, inputs, [side.tensor(each) for each in done.upstream])
    return done


def returned(result: Any) -> Iterator[tuple[str, Tensor]]:
    for name, value in leaves("output", result):
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, (bool, int)):
            yield name, torch.tensor(value)
        elif isinstance(value, (float, complex)):
            yield (
                name,
                torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.cdouble),
            )


def differentiable(call: Call, result: Any) -> list[Tensor]:
    chosen = call.select(result) if call.select else result
    ends = [tensor for _, tensor in returned(chosen) if tensor.requires_grad]
    return [tensor if tensor.layout == torch.strided else tensor.to_dense() for tensor in ends]


def fetch(tensor: Tensor) -> Tensor:
    copied = tensor.detach().cpu()
    return (copied if copied.layout == torch.strided else copied.to_dense()).resolve_conj().resolve_neg()


def random_like(tensors: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
    """Never ones: the gradient of a plain sum is zero through softmax and the normalisations."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(each.shape, dtype=widest(each.dtype), generator=generator).to(each.dtype)
        for each in tensors
    ]


def _gradients(ends: list[Tensor], inputs: Tensors, upstream: list[Tensor]) -> Tensors:
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not (ends and wanted):
        return {}
    upstream = [given.to(end.device, end.dtype) for given, end in zip(upstream, ends, strict=True)]
    found = torch.autograd.grad(ends, list(wanted.values()), upstream, allow_unused=True)
    return {
        f"gradient of {name}": torch.zeros(tensor.shape, dtype=tensor.dtype) if each is None else fetch(each)
        for (name, tensor), each in zip(wanted.items(), found, strict=True)
    }


def _changed(before: Tensors, after: Tensors) -> list[str]:
    """By value, since batch norm updates its running statistics without marking them as written."""
    return [
        name
        for name, tensor in after.items()
        if tensor.layout == torch.strided and not is_equal(tensor, before[name].to(tensor.dtype))
    ]


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)
