"""A call, and how its arguments are copied to the side that runs it."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nightrig.parity.rule import Tolerance, is_inexact, widest


@dataclass(frozen=True)
class OnCpu:
    """An argument that stays on the CPU when the others go to the device."""

    value: Any


@dataclass(frozen=True)
class Call:
    """A function and its arguments, which are on the CPU and are never changed.

    Tensors and modules may be nested in lists, tuples and dicts. A `torch.device`, and a `device=` keyword,
    stand for the device under test. Gradients are checked for the tensors that require them.
    """

    name: str
    """Such as `linalg.svd` or `aten.sort.default`. It tells which results are not unique or not defined."""
    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    reference: Callable[..., Any] | None = None
    """What runs on the CPU in place of `function`."""
    tolerance: Tolerance | None = None
    select: Callable[[Any], Any] | None = None
    """From the result to the part of it that is differentiated."""
    upstream: Sequence[Tensor] | None = None
    """A gradient for each output that requires one. Random by default."""

    def tensors(self) -> dict[str, Tensor]:
        return dict(named_tensors(self.args, self.kwargs))


def named_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in (*((f"args[{index}]", arg) for index, arg in enumerate(args)), *kwargs.items()):
        for path, leaf in leaves(name, value):
            if isinstance(leaf, Tensor):
                yield path, leaf


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, (list, tuple)):
        for index, item in enumerate(value):
            yield from leaves(f"{path}[{index}]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from leaves(f"{path}[{key!r}]", item)
    elif isinstance(value, OnCpu):
        yield from leaves(path, value.value)
    elif isinstance(value, torch.nn.Module):
        for name, tensor in (*value.named_parameters(), *value.named_buffers()):
            yield f"{path}.{name}", tensor
    else:
        yield path, value


@dataclass(frozen=True)
class Side:
    """Where, and at what precision, a call runs."""

    device: str = "cpu"
    wide: bool = False
    """In float64."""
    nudge: Callable[[Tensor], Tensor] | None = None
    """Changes the values of each floating-point input."""

    def arguments(self, call: Call, gradients: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        copier = _Copier(self, gradients)
        kwargs = copier.copy(dict(call.kwargs), self.device)
        if isinstance(kwargs.get("device"), str) and not isinstance(call.kwargs["device"], OnCpu):
            kwargs["device"] = self.device
        return copier.copy(tuple(call.args), self.device), kwargs

    def tensor(self, tensor: Tensor, device: str | None = None) -> Tensor:
        """A copy with the same strides and storage offset, which `Tensor.to` alone would not keep."""
        source = tensor.detach()
        dtype = widest(source.dtype) if self.wide else source.dtype
        if source.layout != torch.strided:
            return source.to(device or self.device, dtype, copy=True)
        stored = source.untyped_storage().nbytes() // source.element_size()
        plain = stored == source.numel() and source.is_contiguous()
        memory = source if plain else source.as_strided((stored,), (1,), 0)
        memory = memory.to(device or self.device, dtype, copy=True)
        if self.nudge and is_inexact(memory):
            memory = self.nudge(memory)
        if plain:
            return memory
        return memory.as_strided(source.shape, source.stride(), source.storage_offset()).detach()


class _Copier:
    """Copies one call's arguments. A tensor that is passed twice is copied once."""

    def __init__(self, side: Side, gradients: bool) -> None:
        self.side, self.gradients = side, gradients
        self.copies: dict[int, Any] = {}

    def copy(self, value: Any, device: str) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, device)
        if type(value) in (list, tuple):
            return type(value)(self.copy(item, device) for item in value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self.copy(item, device) for item in value)
        if isinstance(value, dict):
            return {key: self.copy(item, device) for key, item in value.items()}
        if isinstance(value, OnCpu):
            return self.copy(value.value, "cpu")
        if isinstance(value, torch.device):
            return torch.device(device)
        if isinstance(value, torch.dtype) and self.side.wide:
            return widest(value)
        if isinstance(value, torch.nn.Module):
            state = {id(tensor): self._tensor(tensor, device) for _, tensor in leaves("", value)}
            return copy.deepcopy(value, state)
        return value

    def _tensor(self, tensor: Tensor, device: str) -> Any:
        if id(tensor) not in self.copies:
            placed = self.side.tensor(tensor, device)
            wanted = self.gradients and tensor.requires_grad
            if isinstance(tensor, torch.nn.Parameter):
                placed = torch.nn.Parameter(placed, wanted)
            self.copies[id(tensor)] = placed.requires_grad_() if wanted else placed
        return self.copies[id(tensor)]
