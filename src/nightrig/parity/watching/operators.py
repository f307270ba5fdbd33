"""Describes one call of an operator on the device, and runs the same call on the CPU."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nightrig.agent import contract

_C: Any = torch._C

_COMPUTES_NOTHING = re.compile(
    r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?_?|set_|_local_scalar_dense|_unsafe_view|lift.*"
    r"|unsafe_split.*|sym_.*|is_(same_size|set_to|pinned|contiguous)|_has_.*|record_stream|_pin_memory"
    r"|_copy_from.*|_to_cpu|_propagate_xla_data|_efficientzerotensor"
)
_NOT_KERNELS = ("profiler", "prim", "c10d", "_c10d_functional")
_MAY_BE_ON_CPU = ("indices", "input_lengths", "target_lengths", "batch_sizes", "scalars")
_COPIES = ("_to_copy", "copy_", "copy", "clone")
_COMPOSITE_KEYS = (
    "CompositeExplicitAutogradNonFunctional",
    "CompositeExplicitAutograd",
    "CompositeImplicitAutograd",
)
_MAX_LISTED = 8


class Operator:
    """Holds what the schema and the dispatcher say about one overload, such as `aten.add_.Tensor`."""

    def __init__(self, function: Any, device_type: str) -> None:
        schema = function._schema
        self.function = function
        self.name: str = schema.name.removeprefix("aten::")
        """The name in explanations: `add_`, or `torchvision::nms` outside aten."""
        self.computes = not (
            function.is_view
            or torch.Tag.inplace_view in function.tags
            or function.namespace in _NOT_KERNELS
            or _COMPUTES_NOTHING.fullmatch(self.name)
        )
        self.argument_names: list[str] = [argument.name for argument in schema.arguments]
        # Batch norm updates its running statistics, although its schema does not say so.
        self.written = [
            argument.name
            for argument in schema.arguments
            if (argument.alias_info and argument.alias_info.is_write)
            or (argument.name.startswith("running_") and "backward" not in self.name)
        ]
        self.composite_key = self._composite_key(device_type)
        """Set if the device has no kernel for this operator, and torch builds it from other operators."""

    def _composite_key(self, device_type: str) -> Any:
        if contract.current().has_dispatch_mode:
            return None  # The dispatcher's tables do not show what the mode computes.
        if not self.computes or self.name in _COPIES or not _C._dispatch_has_kernel(self.function.name()):
            return None
        has_kernel = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, self.function.name())
        if has_kernel(_C._dispatch_key_for_device(device_type)):
            return None
        return next((getattr(_C.DispatchKey, key) for key in _COMPOSITE_KEYS if has_kernel(key)), None)

    def is_among(self, names: Sequence[str]) -> bool:
        """Returns whether the list names this operator. `add` also stands for `add_`."""
        return self.name in names or self.name.removesuffix("_") in names


class DeviceCall:
    """One call, with the arguments that the program gave."""

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.named: dict[str, Any] = dict(zip(operator.argument_names, args, strict=False), **kwargs)

    def device(self) -> torch.device | None:
        """Returns the one device that the call works on, or None for a transfer or a mix of devices.

        Such a call must stay as it is. On the CPU, a test that forgot to move a tensor would pass.
        """
        devices = {self.kwargs["device"]} if self.kwargs.get("device") else set()
        for name, value in self.named.items():
            for tensor in tensors_in(value):
                if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
                    return None
                is_scalar = not (
                    tensor.dim() or name in self.operator.written or self.operator.name in _COPIES
                )
                if not (tensor.is_cpu and (is_scalar or name in _MAY_BE_ON_CPU)):
                    devices.add(tensor.device)
        if len(devices) > 1:  # `device=` may leave out the index that tensors have.
            types = {device.type for device in devices}
            devices = {device for device in devices if device.index is not None or len(types) > 1}
        return devices.pop() if len(devices) == 1 else None

    @property
    def is_random(self) -> bool:
        is_seeded = torch.Tag.nondeterministic_seeded in self.operator.function.tags
        if "dropout_p" in self.operator.argument_names:  # Attention is random only with dropout.
            return is_seeded and bool(self.named.get("dropout_p"))
        return is_seeded and self.named.get("train", self.named.get("training")) is not False

    def written_tensors(self) -> list[Tensor]:
        return [tensor for name in self.operator.written for tensor in tensors_in(self.named.get(name))]

    def run(self) -> Any:
        return self.operator.function(*self.args, **self.kwargs)

    def run_on_cpu(self) -> Any:
        """Runs a call whose tensors are on the CPU, outside the backend's own modes."""
        with contract.current().backend_modes(False):
            return self.run()

    def copied_to_cpu(self) -> "DeviceCall":
        """Returns the same call on copies of its tensors. A tensor that is passed twice is copied once."""
        copies: dict[int, Tensor] = {}

        def copy(value: Any) -> Any:
            if isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = to_cpu(value)
                return copies[id(value)]
            if isinstance(value, (list, tuple)):
                return [copy(item) for item in value]
            if isinstance(value, torch.Generator):
                return None
            return torch.device("cpu") if isinstance(value, torch.device) else value

        return DeviceCall(self.operator, copy(self.args), {key: copy(v) for key, v in self.kwargs.items()})

    def take_results(self, on_cpu: "DeviceCall", result: Any, device: torch.device) -> Any:
        """Applies what the CPU's call wrote to this call's tensors, and returns its result on the device."""
        originals: dict[int, Tensor] = {}
        for tensor, copy in zip(self.written_tensors(), on_cpu.written_tensors(), strict=True):
            if tensor.shape != copy.shape:
                tensor.resize_(copy.shape)
            tensor.copy_(copy)
            originals[id(copy)] = tensor

        def move(value: Any) -> Any:
            if isinstance(value, Tensor):
                return originals[id(value)] if id(value) in originals else _copy_to(value, device)
            return type(value)(map(move, value)) if type(value) in (list, tuple) else value

        return move(result)

    def describe(self) -> str:
        """Returns the call with each tensor's dtype, shape and strides. It reads no tensor's values."""
        keywords = (f"{name}={_brief(value)}" for name, value in self.kwargs.items())
        return f"{self.operator.function}({', '.join([*map(_brief, self.args), *keywords])})"


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):
        place = " on the CPU" if value.is_cpu else ""
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)} strides {value.stride()}{place}"
    if isinstance(value, (list, tuple)):
        more = [f"... {len(value)} in all"] if len(value) > _MAX_LISTED else []
        return f"[{', '.join([*map(_brief, value[:_MAX_LISTED]), *more])}]"
    return "generator" if isinstance(value, torch.Generator) else repr(value)


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)


def to_cpu(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_cpu else _copy_to(tensor, torch.device("cpu"))


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    if not contract.current().has_dispatch_mode:
        return tensor.to(device)
    # Inside our mode, `to` is not split into the copy that the backend's mode expects. And that copy may
    # share its memory with the original, as torchax's does on a CPU.
    copy: Tensor = torch.ops.aten._to_copy.default(tensor, device=device)
    return copy.clone()


def with_strides(values: Tensor, strides: Sequence[int]) -> Tensor:
    """Returns the values in these strides. A copy to the CPU closes the gaps of a slice or an expansion."""
    if values.stride() == tuple(strides) or not values.numel():
        return values
    sizes = [size if stride else 1 for size, stride in zip(values.shape, strides, strict=True)]
    memory = values.new_zeros(1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True)))
    memory.as_strided(sizes, strides).copy_(values[tuple(slice(size) for size in sizes)])
    return memory.as_strided(values.shape, strides)
