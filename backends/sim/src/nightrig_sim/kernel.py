"""The one kernel behind every computing operator: run the CPU's on the same memory."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from nightrig_sim import device, faults, rounding
from nightrig_sim.memory import CPU, DEVICE, follow, on_device, on_host

_C: Any = torch._C
_CPU_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
_NUMBERS = (bool, int, float, complex)

# Arguments that real backends take from the CPU too.
_EITHER_SIDE = {"indices", "input_lengths", "target_lengths", "scalars"}
_COPIES = {"copy_", "copy", "_foreach_copy_", "_foreach_copy"}


class Kernel:
    def __init__(self, name: str) -> None:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        arguments = operator._schema.arguments
        self.name = name
        self.compute = operator._op
        self.random = torch.Tag.nondeterministic_seeded in operator.tags
        self.places = any(argument.name == "device" for argument in arguments)
        self.inexact = not self.random and not self.places and rounding.is_inexact(packet)
        self.takes_numbers = _C._should_allow_numbers_as_tensors(packet)

        # torch passes keyword-only arguments by name and all others by position.
        slots = [(a.name if a.kwarg_only else position, a) for position, a in enumerate(arguments)]
        self.crosses = self.places or packet in _COPIES
        self.tensors = [
            (
                slot,
                self.crosses or (a.name in _EITHER_SIDE and (a.name != "indices" or "List" in str(a.type))),
            )
            for slot, a in slots
            if "Tensor" in str(a.type)
        ]
        self.written = [slot for slot, a in slots if a.alias_info and a.alias_info.is_write]
        owners = {min(a.alias_info.before_set): slot for slot, a in slots if _aliases(a)}
        self.returns = [
            owners[min(r.alias_info.before_set)] if _aliases(r) else None for r in operator._schema.returns
        ]

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given: dict[Any, Any] = dict(enumerate(args), **kwargs)
        hosted = given.copy()
        for slot, either_side in self.tensors:
            value = given.get(slot)
            if value is not None:
                hosted[slot] = self._hosted(value, either_side, given)
        if self.written and not self.crosses and any(_is_on_cpu(given.get(slot)) for slot in self.written):
            raise faults.mixed_devices(self.name)
        stays = not self.places or _place(hosted)

        active = faults.active(self.name, given) if faults.state.by_operator else ()
        for fault in active:
            fault.before(self.name, given)
        result = self._run(hosted, len(args))
        results = result if len(self.returns) > 1 else (result,)[: len(self.returns)]
        if active or faults.state.poisoned or (self.inexact and rounding.ULPS):
            self._spoil(active, hosted, results)

        for slot in self.written:
            _follow(given.get(slot), hosted.get(slot))
        if not stays:
            return result
        outputs = [
            _placed(value) if slot is None else given[slot]
            for slot, value in zip(self.returns, results, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _hosted(self, value: Any, either_side: bool, given: dict[Any, Any]) -> Any:
        if isinstance(value, Tensor):
            if not (value.is_cpu or value.is_meta):
                return on_host(value)
            if either_side or value.dim() == 0:
                return value
            raise faults.mixed_devices(self.name)
        if isinstance(value, list):
            return [self._hosted(item, either_side, given) for item in value]
        if isinstance(value, _NUMBERS) and not self.takes_numbers:
            # C++ wrapped this number in a tensor, and the way to Python unwrapped it.
            beside = next(other for other in given.values() if isinstance(other, Tensor))
            return torch.scalar_tensor(value, dtype=torch.result_type(beside, value), device=CPU)
        return value

    def _run(self, hosted: dict[Any, Any], positional: int) -> Any:
        kwargs = hosted.copy()
        args = [kwargs.pop(position) for position in range(positional)]
        if not self.random and not _C._is_any_autocast_enabled():
            return self.compute(*args, **kwargs)
        numbers = device._own_random_numbers() if self.random else contextlib.nullcontext()
        with numbers, _C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST):
            return self.compute(*args, **kwargs)

    def _spoil(self, active: tuple[faults.Fault, ...], hosted: dict[Any, Any], results: Any) -> None:
        fresh = [value for slot, value in zip(self.returns, results, strict=True) if slot is None]
        values = [*fresh, *(hosted.get(slot) for slot in self.written)]
        outputs = [tensor for tensor in faults.tensors_in(values) if tensor.numel()]
        if self.inexact and rounding.ULPS and not rounding.takes_extreme(hosted.values()):
            for output in outputs:
                rounding.perturb(output)
        for fault in active:
            fault.after(outputs)
        if faults.state.poisoned:
            for output in outputs:
                output.fill_(faults.GARBAGE)


def _aliases(argument: Any) -> bool:
    return bool(argument.alias_info and argument.alias_info.before_set)


def _is_on_cpu(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu


def _place(hosted: dict[Any, Any]) -> bool:
    """Redirect a factory or a copy to the CPU. False if its result was asked for on another device."""
    hosted.pop("pin_memory", None)
    target = hosted.get("device")
    if target is not None and target.type != DEVICE.type:
        return False
    device._index(target)
    hosted["device"] = CPU
    return True


def _placed(value: Any) -> Any:
    if isinstance(value, Tensor):
        return on_device(value)
    return [_placed(item) for item in value] if isinstance(value, list) else value


def _follow(value: Any, host: Any) -> None:
    if isinstance(value, list):
        for pair in zip(value, host, strict=True):
            _follow(*pair)
    elif value is not host:
        follow(value, host)
