"""Checks a device's gradients against finite differences of the function, taken in float64 on the CPU.

One random direction tests all of an input's elements at once, in two calls rather than two per element.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from nightrig.parity import modes
from nightrig.parity.calls import Call, CallRun, Placement, differentiable, named_tensors, random_like, run
from nightrig.parity.checking import (
    NO_GRADIENT,
    check_call,
    rejected_by_cpu,
    result_of_error,
    run_observed,
)
from nightrig.parity.findings import ParityResult, ParityStatus, TensorComparison
from nightrig.parity.rule import dtype_name

_STEP = 1e-6
_RELATIVE = 1e-3
_DIRECTIONS = 3


def check_gradients(
    call: Call, device: str, *, mode: str = modes.EAGER, formula: bool = True
) -> ParityResult:
    """Checks the device's gradients of a call against finite differences.

    With `formula` off, a derivative that is also wrong on the CPU is not comparable, and does not fail.
    """
    return run_observed(lambda: _check(call, device, mode, formula), device, gradients=True)


def _check(call: Call, device: str, mode: str, formula: bool) -> ParityResult:
    state = torch.get_rng_state()
    try:
        differentiated = _float64_outputs(call)
    except Exception as error:
        return rejected_by_cpu(error)
    if not torch.equal(state, torch.get_rng_state()):
        return ParityResult.incomparable("the call is random")
    if not differentiated:
        return NO_GRADIENT
    upstream = random_like(differentiated)
    like = CallRun(upstream=upstream)
    function = modes.prepare(call.function, mode)
    try:
        actual = run(call, function, Placement(device), backward=True, like=like, outputs=False)
    except Exception as error:
        if mode != modes.EAGER:  # The ordinary check tells whether torch can capture the function at all.
            ordinary = check_call(call, device, backward=True, mode=mode)
            if ordinary.status is ParityStatus.INCOMPARABLE:
                return ordinary
        return result_of_error(error)
    slopes = [
        slope
        for name, tensor in call.tensors().items()
        if tensor.requires_grad and tensor.numel() and tensor.layout == torch.strided
        for slope in _slopes(call, name, upstream, actual)
    ]
    if not slopes:
        return ParityResult.incomparable("the function is not smooth at these inputs")
    finding = ParityResult.of([slope.compare(actual) for slope in slopes])
    if not finding.failed:
        return finding
    if _formula_holds(call, like, slopes):
        # With cancellation, a correct kernel can exceed the fixed tolerance. The comparison rule measures
        # that effect, so it decides.
        by_rule = check_call(call, device, backward=True, mode=mode)
        if by_rule.failed:
            return replace(by_rule, message=f"{finding.message}\n{by_rule.message}")
        return by_rule
    if formula:
        return finding
    return ParityResult.incomparable("the CPU's own gradient disagrees with finite differences")


def _formula_holds(call: Call, like: CallRun, slopes: Sequence["_Slope"]) -> bool:
    """Returns True if the CPU's gradient in float64 agrees with the finite differences."""
    try:
        precise = run(
            call, call.reference or call.function, Placement(float64=True), backward=True, like=like
        )
    except Exception:  # Only the device has a backward pass.
        return False
    return not any(slope.compare(precise).problem for slope in slopes)


@dataclass(frozen=True)
class _Slope:
    """The derivative along one direction as finite differences give it, and its rounding noise."""

    name: str
    direction: Tensor
    numeric: float
    noise: float

    def compare(self, done: CallRun) -> TensorComparison:
        gradient = done.gradients.get(self.name, torch.zeros(self.direction.shape))
        terms = (gradient.conj() * self.direction).real
        analytic, size = float(terms.sum()), float(terms.nan_to_num(0, 0, 0).norm())
        share = max(_RELATIVE, 4 * torch.finfo(gradient.dtype).eps)
        allowed = share * max(size, abs(self.numeric)) + self.noise
        error = abs(analytic - self.numeric)
        passed = TensorComparison(
            self.name, dtype_name(gradient.dtype), tuple(gradient.shape), error=error, ratio=error / allowed
        )
        if error <= allowed:
            return passed
        problem = (
            f"along a random direction it is {analytic:.6g}, and finite differences give {self.numeric:.6g}: "
            f"off by {error:.3g} where {allowed:.3g} is allowed"
        )
        return replace(passed, problem=problem)


def _slopes(call: Call, name: str, upstream: Sequence[Tensor], actual: CallRun) -> Iterator[_Slope]:
    """Yields the slopes for the input `name`, except where a step meets a kink or leaves the domain."""
    tensor = Placement(float64=True).tensor(call.tensors()[name])
    scale = float(tensor.abs().nan_to_num(0, 0, 0).mean()) or 1.0
    for seed in range(1, _DIRECTIONS + 1):
        direction = scale * random_like([tensor], seed)[0]
        terms = partial(_terms, call, name, upstream, direction)
        # These errors mean that the step left the function's domain or changed a shape.
        with contextlib.suppress(RuntimeError, ValueError):
            ahead, behind = terms(1), terms(-1)
            numeric = float((ahead - behind).sum()) / (2 * _STEP)
            noise = 1e-14 * float(ahead.norm()) / _STEP + 1e-300
            slope = _Slope(f"gradient of {name}", direction, numeric, noise)
            if math.isfinite(numeric) and (not slope.compare(actual).problem or _is_smooth(slope, terms)):
                yield slope


def _is_smooth(slope: _Slope, terms: Callable[[int], Tensor]) -> bool:
    """Returns True if the slope is the same over a longer step, and on both sides of the point."""
    longer = float((terms(4) - terms(-4)).sum()) / (8 * _STEP)
    ahead, behind = (terms(1) - terms(0)) / _STEP, (terms(0) - terms(-1)) / _STEP
    bend, size = float((ahead - behind).abs().sum()), float((ahead + behind).abs().sum())
    steady = abs(longer - slope.numeric) <= _RELATIVE * abs(longer) + slope.noise
    return steady and bend <= _RELATIVE * size + slope.noise


def _terms(call: Call, name: str, upstream: Sequence[Tensor], direction: Tensor, steps: int) -> Tensor:
    """Returns each output element times its upstream gradient, after `steps` steps along `direction`.

    The caller subtracts the terms before it sums them, which loses less precision.
    """
    pairs = zip(upstream, _float64_outputs(call, name, steps * _STEP * direction), strict=True)
    return torch.cat([(weight.conj() * output.detach()).real.flatten() for weight, output in pairs])


def _float64_outputs(call: Call, name: str = "", shift: Tensor | None = None) -> list[Tensor]:
    """Runs the call in float64 on the CPU, with `shift` added to the input `name`."""
    args, kwargs = Placement(float64=True).arguments(call, gradients=True)
    if shift is not None:
        moved = dict(named_tensors(args, kwargs))[name]
        moved.data = moved.data + shift
    return differentiable(call, (call.reference or call.function)(*args, **kwargs))
