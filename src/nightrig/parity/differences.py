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
from nightrig.parity.calls import Call, Side, named_tensors
from nightrig.parity.check import NO_GRADIENT, REJECTED, check_call, describe_error, failure, observed
from nightrig.parity.findings import Comparison, Finding, Status
from nightrig.parity.rule import dtype_name
from nightrig.parity.runs import Run, differentiable, random_like, run

_STEP = 1e-6
_RELATIVE = 1e-3
_DIRECTIONS = 3


def check_gradients(call: Call, device: str, *, mode: str = modes.EAGER, formula: bool = True) -> Finding:
    """With `formula` off, a derivative that is as wrong on the CPU is not held against the device."""
    return observed(lambda: _check(call, device, mode, formula), device, gradients=True)


def _check(call: Call, device: str, mode: str, formula: bool) -> Finding:
    state = torch.get_rng_state()
    try:
        ends = _ends(call)
    except Exception as error:
        return Finding(Status.INCOMPARABLE, f"{REJECTED}: {describe_error(error)}")
    if not torch.equal(state, torch.get_rng_state()):
        return Finding(Status.INCOMPARABLE, "the call is random")
    if not ends:
        return Finding(Status.INCOMPARABLE, NO_GRADIENT)
    upstream = random_like(ends)
    like = Run(upstream=upstream)
    function = modes.prepare(call.function, mode)
    try:
        actual = run(call, function, Side(device), backward=True, like=like, outputs=False)
    except Exception as error:
        return failure(error) if mode == modes.EAGER else _as_the_rule_finds(call, device, mode, error)
    slopes = [
        slope
        for name, tensor in call.tensors().items()
        if tensor.requires_grad and tensor.numel() and tensor.layout == torch.strided
        for slope in _slopes(call, name, upstream, actual)
    ]
    if not slopes:
        return Finding(Status.INCOMPARABLE, "the function is not smooth at these inputs")
    finding = Finding.of([slope.compare(actual) for slope in slopes])
    if not finding.failed:
        return finding
    if _formula_holds(call, like, slopes):
        # Cancellation can cost a right kernel more than the fixed share; the rule knows how much.
        by_rule = check_call(call, device, backward=True, mode=mode)
        return (
            replace(by_rule, message=f"{finding.message}\n{by_rule.message}") if by_rule.failed else by_rule
        )
    if formula:
        return finding
    return Finding(Status.INCOMPARABLE, "the CPU's own gradient disagrees with finite differences")


def _as_the_rule_finds(call: Call, device: str, mode: str, error: Exception) -> Finding:
    """It tells a graph that torch cannot capture from one that the device cannot run."""
    finding = check_call(call, device, backward=True, mode=mode)
    return finding if finding.status is Status.INCOMPARABLE else failure(error)


def _formula_holds(call: Call, like: Run, slopes: Sequence["_Slope"]) -> bool:
    try:
        precise = run(call, call.reference or call.function, Side(wide=True), backward=True, like=like)
    except Exception:  # only the device has a backward
        return False
    return not any(slope.compare(precise).problem for slope in slopes)


@dataclass(frozen=True)
class _Slope:
    name: str
    direction: Tensor
    numeric: float
    noise: float

    def compare(self, done: Run) -> Comparison:
        gradient = done.gradients.get(self.name, torch.zeros(self.direction.shape))
        terms = (gradient.conj() * self.direction).real
        analytic, size = float(terms.sum()), float(terms.nan_to_num(0, 0, 0).norm())
        share = max(_RELATIVE, 4 * torch.finfo(gradient.dtype).eps)
        allowed = share * max(size, abs(self.numeric)) + self.noise
        error = abs(analytic - self.numeric)
        right = Comparison(
            self.name, dtype_name(gradient.dtype), tuple(gradient.shape), error=error, ratio=error / allowed
        )
        if error <= allowed:
            return right
        problem = (
            f"along a random direction it is {analytic:.6g}, and finite differences give {self.numeric:.6g}: "
            f"off by {error:.3g} where {allowed:.3g} is allowed"
        )
        return replace(right, problem=problem)


def _slopes(call: Call, name: str, upstream: Sequence[Tensor], actual: Run) -> Iterator[_Slope]:
    """Leaves out a direction that meets a kink, a step or the edge of the function's domain."""
    tensor = Side(wide=True).tensor(call.tensors()[name])
    scale = float(tensor.abs().nan_to_num(0, 0, 0).mean()) or 1.0
    for seed in range(1, _DIRECTIONS + 1):
        direction = scale * random_like([tensor], seed)[0]
        terms = partial(_terms, call, name, upstream, direction)
        with contextlib.suppress(RuntimeError, ValueError):  # the step left the domain, or changed a shape
            ahead, behind = terms(1), terms(-1)
            numeric = float((ahead - behind).sum()) / (2 * _STEP)
            noise = 1e-14 * float(ahead.norm()) / _STEP + 1e-300
            slope = _Slope(f"gradient of {name}", direction, numeric, noise)
            if math.isfinite(numeric) and (not slope.compare(actual).problem or _is_smooth(slope, terms)):
                yield slope


def _is_smooth(slope: _Slope, terms: Callable[[int], Tensor]) -> bool:
    """Whether the slope is the same over a longer step, and on both sides."""
    longer = float((terms(4) - terms(-4)).sum()) / (8 * _STEP)
    ahead, behind = (terms(1) - terms(0)) / _STEP, (terms(0) - terms(-1)) / _STEP
    bend, size = float((ahead - behind).abs().sum()), float((ahead + behind).abs().sum())
    steady = abs(longer - slope.numeric) <= _RELATIVE * abs(longer) + slope.noise
    return steady and bend <= _RELATIVE * size + slope.noise


def _terms(call: Call, name: str, upstream: Sequence[Tensor], direction: Tensor, steps: int) -> Tensor:
    """The terms of the sum whose slope is measured. They are subtracted before they are summed."""
    pairs = zip(upstream, _ends(call, name, steps * _STEP * direction), strict=True)
    return torch.cat([(weight.conj() * end.detach()).real.flatten() for weight, end in pairs])


def _ends(call: Call, name: str = "", shift: Tensor | None = None) -> list[Tensor]:
    args, kwargs = Side(wide=True).arguments(call, gradients=True)
    if shift is not None:
        moved = dict(named_tensors(args, kwargs))[name]
        moved.data = moved.data + shift
    return differentiable(call, (call.reference or call.function)(*args, **kwargs))
