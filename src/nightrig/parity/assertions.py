"""Assertions that check one call on the device, for use in a user's own tests."""

import copy
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from nightrig.parity import backend, modes, settings
from nightrig.parity.calls import Call
from nightrig.parity.checking import check_call
from nightrig.parity.fallbacks import note_fallbacks
from nightrig.parity.findings import ParityStatus, Reason
from nightrig.parity.finite_differences import check_gradients
from nightrig.parity.reproducer import CheckedCall, describe_call
from nightrig.parity.rule import Tolerance, is_inexact


@backend.cpu_side()
def assert_matches(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    mode: str = modes.EAGER,
) -> None:
    """Asserts that the device gives the CPU's results, and its gradients for tensors that require them.

    The arguments are on the CPU. `reference` runs there in place of a function with no CPU kernel.
    """
    __tracebackhide__ = True
    call = _call(function, args, kwargs or {}, reference=reference, tolerance=Tolerance.given(rtol, atol))
    device = settings.device()
    _require_passed(CheckedCall(call, check_call(call, device, mode=mode), device, False, mode))
    if any(tensor.requires_grad for tensor in call.tensors().values()):
        finding = check_call(call, device, backward=True, mode=mode)
        if finding.reason is not Reason.NO_GRADIENT:
            _require_passed(CheckedCall(call, finding, device, True, mode))


@backend.cpu_side()
def assert_gradients(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    inputs: Collection[int | str] | None = None,
    outputs: Collection[int | str] | None = None,
    reference: Callable[..., Any] | None = None,
    mode: str = modes.EAGER,
) -> None:
    """Asserts that the device's gradients agree with finite differences.

    `inputs` holds positions in `args` and names in `kwargs`; `outputs` holds indices or keys of the result.
    By default all floating-point tensors take part.
    """
    __tracebackhide__ = True
    given: dict[int | str, Any] = dict([*enumerate(_listed(args)), *(kwargs or {}).items()])
    if unknown := set(inputs or ()) - given.keys():
        raise ValueError(f"`inputs` lists {sorted(unknown, key=str)}, but the arguments are {list(given)}")
    for key, value in given.items():
        given[key] = _requiring_gradients(value, inputs is None or key in inputs)
    call = _call(
        function,
        [value for key, value in given.items() if isinstance(key, int)],
        {key: value for key, value in given.items() if isinstance(key, str)},
        reference=reference,
        select=None if outputs is None else lambda result: _chosen(result, outputs),
    )
    device = settings.device()
    _require_passed(CheckedCall(call, check_gradients(call, device, mode=mode), device, True, mode))


def _requiring_gradients(value: Any, wanted: bool) -> Any:
    """Returns `value` with `requires_grad` set to `wanted` on its floating-point tensors."""
    if isinstance(value, torch.nn.Module):
        return value if wanted else copy.deepcopy(value).requires_grad_(False)
    return tree_map_only(
        torch.Tensor, lambda each: each.detach().requires_grad_(wanted and is_inexact(each)), value
    )


def _chosen(result: Any, outputs: Collection[int | str]) -> list[Any]:
    results: Any = [result] if isinstance(result, torch.Tensor) else result
    return [results[key] for key in outputs]


def _listed(args: Sequence[Any]) -> Sequence[Any]:
    if not isinstance(args, (list, tuple)):
        raise TypeError(f"args must be a list or tuple of arguments, not a {type(args).__name__}")
    return args


def _call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **options: Any) -> Call:
    """Builds the `Call` to check. Raises ValueError if an argument is not on the CPU."""
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, torch.nn.Module):  # As an argument, the module is copied to each device.
        if reference := options["reference"]:
            options["reference"] = lambda _, *args, **kwargs: reference(*args, **kwargs)
        function, args = _apply, (function, *_listed(args))
    call = Call(name, function, _listed(args), kwargs, **options)
    for label, tensor in call.tensors().items():
        if tensor.device.type != "cpu":
            raise ValueError(
                f"{label} is on {tensor.device}; pass a CPU tensor, which the check copies to the device"
            )
    return call


def _apply(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def _require_passed(checked: CheckedCall) -> None:
    __tracebackhide__ = True
    note_fallbacks(checked.call.name, checked.finding.fallbacks)
    if checked.finding.status is not ParityStatus.PASSED:
        identity = zlib.crc32(f"{describe_call(checked.call)} {checked.backward} {checked.mode}".encode())
        raise AssertionError(checked.explain(f"{checked.call.name}-{identity:08x}"))
