"""Judges the results that a call really gave on the device, by the parity rule."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nightrig.parity.calls import Call, OnCpu, leaves
from nightrig.parity.checking import check_call
from nightrig.parity.findings import ParityResult, ParityStatus
from nightrig.parity.rule import ROUNDINGS, is_equal, is_inexact, rounding_unit
from nightrig.parity.watching.operators import DeviceCall, to_cpu, with_strides

_SAVED_FOR_BACKWARD = re.compile(
    r"_?(native|cudnn|miopen)?_?batch_norm(?!.*backward).*|nll_loss(2d)?_forward"
)
"""Of these operators only the first result is defined. Each device saves other values for its backward."""
_MAY_USE_TF32 = re.compile(r".*conv.*|.*mm")
_TF32_ERROR = 2.0**-8


class CallVerdict(NamedTuple):
    kind: Literal["equal", "close", "wrong", "incomparable"]
    message: str = ""
    value: str = ""
    """The name of the first wrong value."""
    allowed: float = 0
    """The largest distance from the CPU's result that the rule allows in that value."""


def parity_call(call: DeviceCall, inputs: DeviceCall) -> Call:
    """Returns the call as the parity checks take it. `inputs` has its copies from before it ran."""

    def convert(original: Any, copy: Any) -> Any:
        if isinstance(original, Tensor):
            return OnCpu(copy) if original.is_cpu else with_strides(copy, original.stride())
        return list(map(convert, original, copy)) if isinstance(original, (list, tuple)) else copy

    kwargs = {name: convert(value, inputs.kwargs[name]) for name, value in call.kwargs.items()}
    function = call.operator.function
    return Call(str(function), function, convert(call.args, inputs.args), kwargs)


def judge_results(call: DeviceCall, inputs: DeviceCall, result: Any, device: str) -> CallVerdict:
    """Compares `result`, and the tensors that the call wrote, with the CPU's from the same `inputs`.

    It raises only if the device cannot deliver the results, which is where a lazy device reports an error.
    """
    values = {
        name: to_cpu(value) if isinstance(value, Tensor) else value
        for name, value in _values(call, result).items()
    }
    try:
        return _judge_values(call, inputs, values, device)
    except Exception:  # The CPU refuses the call, or the rule cannot handle its dtype.
        return CallVerdict("incomparable")


def _judge_values(call: DeviceCall, inputs: DeviceCall, values: dict[str, Any], device: str) -> CallVerdict:
    if call.is_random:
        return _verdict(check_call(parity_call(call, inputs), device))
    on_cpu = inputs.copied_to_cpu() if call.operator.written else inputs
    expected = _values(on_cpu, on_cpu.run_on_cpu())
    if values.keys() != expected.keys():
        return CallVerdict("wrong", f"it gives {len(values)} results, and {len(expected)} on the CPU")
    # A device may return a gradient that was not asked for, or leave it out.
    actual = {
        name: value for name, value in values.items() if value is not None and expected[name] is not None
    }
    pairs = [(value, expected[name]) for name, value in actual.items()]
    if all(_is_same(*pair) for pair in pairs):
        return CallVerdict("equal")
    if all(_is_same(*pair) or _is_rounding(*pair) for pair in pairs):
        return CallVerdict("close")
    checked = parity_call(call, inputs)
    verdict = _verdict(_apply_rule(checked, call, actual), list(actual))
    # The parity checks turn TF32 off, and a test does not.
    if verdict.kind == "wrong" and _MAY_USE_TF32.fullmatch(call.operator.name) and _is_like_tf32(*pairs[0]):
        return verdict if check_call(checked, device).failed else CallVerdict("close")
    return verdict


def _values(call: DeviceCall, result: Any) -> dict[str, Any]:
    """Returns the call's defined results, and the tensors that it wrote and did not return.

    Each name is a Python expression, such as `result[0]` or `running_var`.
    """
    values = dict(leaves("result", result))
    if _SAVED_FOR_BACKWARD.fullmatch(call.operator.name):
        values = {name: value for name, value in values.items() if name not in ("result[1]", "result[2]")}
    returned = set(map(id, values.values()))
    for argument in call.operator.written:
        written = leaves(argument, call.named.get(argument))
        values |= {name: value for name, value in written if id(value) not in returned}
    return values


def _apply_rule(checked: Call, call: DeviceCall, actual: dict[str, Any]) -> ParityResult:
    """Runs the parity check with a function that hands over the device's results, and does not compute."""

    def pick(values: dict[str, Any]) -> Any:
        picked = [values[name] for name in actual]
        return picked[0] if len(picked) == 1 else picked

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        own = DeviceCall(call.operator, args, kwargs)
        own = own.copied_to_cpu() if call.operator.written else own
        return pick(_values(own, own.run()))

    replayed = Call(checked.name, lambda *_, **__: pick(actual), checked.args, checked.kwargs, on_cpu)
    return check_call(replayed, "cpu")


def _verdict(finding: ParityResult, names: Sequence[str] = ()) -> CallVerdict:
    """`names` are those of the compared values, in order."""
    if finding.status is not ParityStatus.WRONG:
        return CallVerdict("close" if finding.status is ParityStatus.PASSED else "incomparable")
    for name, each in zip(names, finding.comparisons, strict=False):
        if each.problem:
            allowed = 0.0 if each.allowed is None else float(each.allowed.max()) + each.cpu_error
            return CallVerdict("wrong", f"{name}: {each.problem}", name, allowed)
    return CallVerdict("wrong", finding.message)


def _are_alike(actual: Any, cpu: Any) -> bool:
    both = isinstance(actual, Tensor) and isinstance(cpu, Tensor)
    return both and (actual.shape, actual.dtype) == (cpu.shape, cpu.dtype)


def _is_same(actual: Any, cpu: Any) -> bool:
    if isinstance(actual, Tensor) or isinstance(cpu, Tensor):
        return _are_alike(actual, cpu) and is_equal(actual, cpu)
    return bool(actual == cpu)


def _is_rounding(actual: Any, cpu: Any) -> bool:
    """Returns True for a difference that the rule always allows. This saves the run in float64."""
    if not (_are_alike(actual, cpu) and is_inexact(cpu)):
        return False
    return torch.allclose(actual, cpu, rtol=ROUNDINGS * rounding_unit(cpu.dtype), atol=0, equal_nan=True)


def _is_like_tf32(actual: Any, cpu: Any) -> bool:
    if not (_are_alike(actual, cpu) and cpu.dtype == torch.float32 and cpu.numel()):
        return False
    return bool((actual - cpu).abs().max() <= _TF32_ERROR * cpu.abs().max())
