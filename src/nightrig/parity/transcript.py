"""Writes down the torch calls that a function makes, as Python source."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from nightrig.parity.runs import fetch


class Transcript(TorchFunctionMode):
    """Its lines use `device`, and `constants`: the tensors that came from neither an input nor a call."""

    def __init__(self, inputs: Sequence[Tensor], device: str) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.constants: list[tuple[Tensor, bool]] = []
        """Each with whether it was on the device."""
        self._device_type = torch.device(device).type
        self._names: dict[int, str] = {}
        self._alive: list[Tensor] = []  # an id is only unique among living objects
        self.parameters = [self._name(tensor) for tensor in inputs]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        arguments = [*map(self.source, args), *(f"{key}={self.source(each)}" for key, each in kwargs.items())]
        self.lines.append(f"{_path(func)}({', '.join(arguments)})")
        result = func(*args, **kwargs)
        several = isinstance(result, (list, tuple)) and any(isinstance(each, Tensor) for each in result)
        if isinstance(result, Tensor):
            self.lines[-1] = f"{self._name(result)} = {self.lines[-1]}"
        elif several:
            names = (self._name(each) if isinstance(each, Tensor) else "_" for each in result)
            self.lines[-1] = f"[{', '.join(names)}] = {self.lines[-1]}"
        elif result is not None:  # a question, such as the shape, whose answer is now in the source
            self.lines.pop()
        return result

    def source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                self._names[id(value)] = f"constants[{len(self.constants)}]"
                self._alive.append(value)
                self.constants.append((fetch(value), value.device.type != "cpu"))
            return self._names[id(value)]
        if isinstance(value, list):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, tuple):
            return f"({', '.join(map(self.source, value))}{',' * (len(value) == 1)})"
        if isinstance(value, slice):
            return f"slice{self.source((value.start, value.stop, value.step))}"
        if isinstance(value, torch.device):
            return "device" if value.type == self._device_type else repr(str(value))
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        return repr(value)

    def _name(self, tensor: Tensor) -> str:
        self._alive.append(tensor)
        return self._names.setdefault(id(tensor), f"t{len(self._names)}")


def _path(function: Callable[..., Any]) -> str:
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{function}"
    if public := resolve_name(function):
        return str(public)
    owner = function.__qualname__.partition(".")[0]
    if owner in ("Tensor", "TensorBase"):
        return f"torch.Tensor.{function.__name__}"
    return f"{'torch._VF' if owner == '_VariableFunctionsClass' else function.__module__}.{function.__name__}"
