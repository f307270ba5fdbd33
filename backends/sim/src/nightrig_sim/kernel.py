"""The kernel of every operator that computes. It runs the CPU's kernel on the same memory."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from nightrig_sim import device, faults, operators, rounding
from nightrig_sim.memory import CPU, DEVICE, on_device, on_host, update_from_host

_C: Any = torch._C
_CPU_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
_NUMBERS = (bool, int, float, complex)

_COPIES = {"copy_", "copy", "_foreach_copy_", "_foreach_copy"}


class Kernel:
    """Runs one operator. A "slot" is an argument's position, or its name if it is keyword-only."""

    def __init__(self, name: str) -> None:
        packet, operator = name.partition(".")[0], operators.overload(name)
        arguments = operator._schema.arguments
        self.name = name
        self.compute = operator._op
        self.random = torch.Tag.nondeterministic_seeded in operator.tags
        self.takes_device = any(argument.name == "device" for argument in arguments)
        self.inexact = not self.random and not self.takes_device and rounding.is_inexact(packet)
        self.takes_numbers = _C._should_allow_numbers_as_tensors(packet)

        slots = [(a.name if a.kwarg_only else position, a) for position, a in enumerate(arguments)]
        self.may_mix_devices = self.takes_device or packet in _COPIES
        self.tensors = [
            (slot, self.may_mix_devices or _may_be_on_cpu(a)) for slot, a in slots if "Tensor" in str(a.type)
        ]
        self.written = [slot for slot, a in slots if a.alias_info and a.alias_info.is_write]
        owners = {min(a.alias_info.before_set): slot for slot, a in slots if _aliases(a)}
        self.returns = [
            owners[min(r.alias_info.before_set)] if _aliases(r) else None for r in operator._schema.returns
        ]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given: dict[Any, Any] = dict(enumerate(args), **kwargs)
        on_cpu = given.copy()
        for slot, may_be_on_cpu in self.tensors:
            value = given.get(slot)
            if value is not None:
                on_cpu[slot] = self._to_host(value, may_be_on_cpu, given)
        if (
            self.written
            and not self.may_mix_devices
            and any(_is_on_cpu(given.get(slot)) for slot in self.written)
        ):
            raise faults.mixed_devices(self.name)
        result_is_on_sim = not self.takes_device or _redirect_to_cpu(on_cpu)

        active = faults.active(self.name, given) if faults.state.by_operator else ()
        for fault in active:
            fault.before(self.name, given)
        result = self._run(on_cpu, len(args))
        results = result if len(self.returns) > 1 else (result,)[: len(self.returns)]
        if active or faults.state.poisoned or (self.inexact and rounding.ULPS):
            self._alter_outputs(active, on_cpu, results)

        for slot in self.written:
            _update_written(given.get(slot), on_cpu.get(slot))
        if not result_is_on_sim:
            return result
        outputs = [
            _to_device(value) if slot is None else given[slot]
            for slot, value in zip(self.returns, results, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _to_host(self, value: Any, may_be_on_cpu: bool, given: dict[Any, Any]) -> Any:
        if isinstance(value, Tensor):
            if not (value.is_cpu or value.is_meta):
                return on_host(value)
            if may_be_on_cpu or value.dim() == 0:
                return value
            raise faults.mixed_devices(self.name)
        if isinstance(value, list):
            return [self._to_host(item, may_be_on_cpu, given) for item in value]
        if isinstance(value, _NUMBERS) and not self.takes_numbers:
            # C++ wrapped this number in a tensor, and the call into Python unwrapped it again.
            tensor = next(other for other in given.values() if isinstance(other, Tensor))
            return torch.scalar_tensor(value, dtype=torch.result_type(tensor, value), device=CPU)
        return value

    def _run(self, on_cpu: dict[Any, Any], positional: int) -> Any:
        kwargs = on_cpu.copy()
        args = [kwargs.pop(position) for position in range(positional)]
        if not self.random and not _C._is_any_autocast_enabled():
            return self.compute(*args, **kwargs)
        numbers = device._own_random_numbers() if self.random else contextlib.nullcontext()
        with numbers, _C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
            return self.compute(*args, **kwargs)

    def _alter_outputs(self, active: tuple[faults.Fault, ...], on_cpu: dict[Any, Any], results: Any) -> None:
        new_outputs = [value for slot, value in zip(self.returns, results, strict=True) if slot is None]
        values = [*new_outputs, *(on_cpu.get(slot) for slot in self.written)]
        outputs = [tensor for tensor in faults.tensors_in(values) if tensor.numel()]
        if self.inexact and rounding.ULPS and not rounding.is_infinity_norm(on_cpu.values()):
            for output in outputs:
                rounding.perturb(output)
        for fault in active:
            fault.after(outputs)
        if faults.state.poisoned:
            for output in outputs:
                output.fill_(faults.GARBAGE)


def _may_be_on_cpu(argument: Any) -> bool:
    """Returns whether real backends accept a CPU tensor for this argument."""
    if argument.name == "indices":
        return "List" in str(argument.type)
    return argument.name in ("input_lengths", "target_lengths", "scalars")


def _aliases(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.before_set)


def _is_on_cpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


def _redirect_to_cpu(on_cpu: dict[Any, Any]) -> bool:
    """Redirects a factory or a copy to the CPU. Returns False if the result is not meant for `sim`."""
    on_cpu.pop("pin_memory", None)
    target = on_cpu.get("device")
    if target is not None and target.type != DEVICE.type:
        return False
    device._index(target)
    on_cpu["device"] = CPU
    return True


def _to_device(value: Any) -> Any:
    if isinstance(value, Tensor):
        return on_device(value)
    return [_to_device(item) for item in value] if isinstance(value, list) else value


def _update_written(value: Any, host: Any) -> None:
    if isinstance(value, list):
        for pair in zip(value, host, strict=True):
            _update_written(*pair)
    elif value is not host:
        update_from_host(value, host)
