"""Describes a call, copies its arguments to a device, runs it there and brings the results to the CPU."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nightrig.parity import backend
from nightrig.parity.rule import Tolerance, is_equal, is_inexact, widest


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
    """The operator, such as `linalg.svd` or `aten.sort.default`. `invariants` looks operators up by it."""
    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    reference: Callable[..., Any] | None = None
    """The function to run on the CPU in place of `function`."""
    tolerance: Tolerance | None = None
    select: Callable[[Any], Any] | None = None
    """Picks the part of the result that is differentiated."""
    upstream: Sequence[Tensor] | None = None
    """One gradient for each output that requires one. By default they are random."""

    def tensors(self) -> dict[str, Tensor]:
        return dict(named_tensors(self.args, self.kwargs))


def named_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yields every tensor among the arguments, with a name such as `args[0]` or `conv.weight`."""
    positional = [(f"args[{index}]", arg) for index, arg in enumerate(args)]
    for name, value in [*positional, *kwargs.items()]:
        for path, leaf in leaves(name, value):
            if isinstance(leaf, Tensor):
                yield path, leaf


def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the values inside nested lists, tuples, dicts and modules, each with its path."""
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
class Placement:
    """The device and precision at which a call runs."""

    device: str = "cpu"
    float64: bool = False
    """Whether floating-point tensors and dtypes are widened to 64 bits."""
    perturb: Callable[[Tensor], Tensor] | None = None
    """Adds small errors to each floating-point input."""

    def arguments(self, call: Call, gradients: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns copies of the call's args and kwargs. They require gradients only if `gradients` is set."""
        copier = _Copier(self, gradients)
        kwargs = copier.copy(dict(call.kwargs), self.device)
        if isinstance(kwargs.get("device"), str) and not isinstance(call.kwargs["device"], OnCpu):
            kwargs["device"] = self.device
        return copier.copy(tuple(call.args), self.device), kwargs

    def tensor(self, tensor: Tensor, device: str | None = None) -> Tensor:
        """Copies a tensor, keeping its strides and storage offset, which `Tensor.to` alone would lose."""
        source = tensor.detach()
        dtype = widest(source.dtype) if self.float64 else source.dtype
        if source.layout != torch.strided:
            return source.to(device or self.device, dtype, copy=True)
        stored = source.untyped_storage().nbytes() // source.element_size()
        plain = stored == source.numel() and source.is_contiguous()
        memory = source if plain else source.as_strided((stored,), (1,), 0)
        memory = memory.to(device or self.device, dtype, copy=True)
        if self.perturb and is_inexact(memory):
            memory = self.perturb(memory)
        if plain:
            return memory
        return memory.as_strided(source.shape, source.stride(), source.storage_offset()).detach()


class _Copier:
    """Copies one call's arguments. A tensor that is passed twice is copied once."""

    def __init__(self, placement: Placement, gradients: bool) -> None:
        self.placement, self.gradients = placement, gradients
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
        if isinstance(value, torch.dtype) and self.placement.float64:
            return widest(value)
        if isinstance(value, torch.nn.Module):
            state = {id(tensor): self._tensor(tensor, device) for _, tensor in leaves("", value)}
            return copy.deepcopy(value, state)
        return value

    def _tensor(self, tensor: Tensor, device: str) -> Any:
        if id(tensor) not in self.copies:
            placed = self.placement.tensor(tensor, device)
            wanted = self.gradients and tensor.requires_grad
            if isinstance(tensor, torch.nn.Parameter):
                placed = torch.nn.Parameter(placed, wanted)
            self.copies[id(tensor)] = placed.requires_grad_() if wanted else placed
        return self.copies[id(tensor)]


Tensors = dict[str, Tensor]


@dataclass
class CallRun:
    """The results of running a call once, copied to the CPU."""

    outputs: Tensors = field(default_factory=dict)
    """What the call returned, and the inputs that it changed."""
    gradients: Tensors = field(default_factory=dict)
    upstream: Sequence[Tensor] = ()
    changed: Collection[str] = ()


def run(
    call: Call,
    function: Callable[..., Any],
    placement: Placement,
    *,
    backward: bool,
    like: CallRun | None = None,
    outputs: bool = True,
) -> CallRun:
    """Runs `function` on the call's arguments and returns its outputs or, with `backward`, its gradients.

    `like` is the call's first run on the CPU. A later run uses the same upstream gradients, and reads back
    the inputs that the first run changed.
    """
    done = CallRun()
    default_dtype = _default_dtype(torch.float64) if placement.float64 else contextlib.nullcontext()
    with backend.device_side(placement.device), default_dtype:
        args, kwargs = placement.arguments(call, gradients=backward)
        inputs = dict(named_tensors(args, kwargs))
        result = function(*args, **kwargs)
        if outputs:
            done.outputs = {name: fetch(tensor) for name, tensor in returned(result)}
        if not backward:
            done.changed = like.changed if like else _changed(call.tensors(), inputs)
            done.outputs |= {f"{name} after the call": fetch(inputs[name]) for name in done.changed}
            return done
        differentiated = differentiable(call, result)
        if like:
            done.upstream = like.upstream
        else:
            done.upstream = call.upstream or random_like(differentiated)
        done.gradients = _gradients(
            differentiated, inputs, [placement.tensor(each) for each in done.upstream]
        )
    return done


def returned(result: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors in a function's result by name. Python numbers become 0-d tensors."""
    for name, value in leaves("output", result):
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, (bool, int)):
            yield name, torch.tensor(value)
        elif isinstance(value, (float, complex)):
            dtype = torch.float64 if isinstance(value, float) else torch.complex128
            yield name, torch.tensor(value, dtype=dtype)


def differentiable(call: Call, result: Any) -> list[Tensor]:
    """Returns the outputs that the backward pass starts from, as dense tensors."""
    chosen = call.select(result) if call.select else result
    differentiated = [tensor for _, tensor in returned(chosen) if tensor.requires_grad]
    return [tensor if tensor.layout == torch.strided else tensor.to_dense() for tensor in differentiated]


def fetch(tensor: Tensor) -> Tensor:
    """Returns the tensor as a plain, dense tensor on the CPU."""
    copied = tensor.detach().cpu()
    return (copied if copied.layout == torch.strided else copied.to_dense()).resolve_conj().resolve_neg()


def random_like(tensors: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
    """Returns seeded random CPU tensors with the shapes and dtypes of `tensors`.

    They serve as upstream gradients. Ones would not do: they give a zero gradient through softmax and the
    normalisations.
    """
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(each.shape, dtype=widest(each.dtype), generator=generator).to(each.dtype)
        for each in tensors
    ]


def _gradients(differentiated: list[Tensor], inputs: Tensors, upstream: list[Tensor]) -> Tensors:
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    if not (differentiated and wanted):
        return {}
    upstream = [given.to(end.device, end.dtype) for given, end in zip(upstream, differentiated, strict=True)]
    found = torch.autograd.grad(differentiated, list(wanted.values()), upstream, allow_unused=True)
    return {
        f"gradient of {name}": torch.zeros(tensor.shape, dtype=tensor.dtype) if each is None else fetch(each)
        for (name, tensor), each in zip(wanted.items(), found, strict=True)
    }


def _changed(before: Tensors, after: Tensors) -> list[str]:
    """Returns the names of the inputs that a call changed.

    It compares values, because batch norm updates its running statistics without marking them as written.
    """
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
