"""The one rule by which a device's tensor is right or wrong. docs/parity.md gives the reasons."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nightrig.parity.findings import Comparison

Array = np.ndarray[Any, Any]

CPU_ERRORS = 4.0
"""The device may be this many times as far from the reference as the CPU is..."""
ROUNDINGS = 2.0
"""...plus this many roundings of the largest value, plus what rounding each step does to the result."""
OWN_MOVEMENTS = 3.0
"""That is measured for each element, and allowed this many times, up to the tensor's largest."""
FULL_PRECISION_SLACK = 6.0
"""A factor on each rounding. Half precision has none: its kernels compute in float32 and round once."""
SMALL_SLACK = 256.0
"""The same sum, taken over a tensor's smaller elements alone, holds for them with this factor..."""
SMALL_HALF_SLACK = 4.0
"""...or this in half precision, where what cancels inside a kernel does so in float32."""
BLIND_SLACK = 4.0
"""A factor for when no higher precision shows the CPU's own error, as in float64."""


@dataclass(frozen=True)
class Tolerance:
    """Replaces the rule: each element within `atol + rtol * |expected|` of the CPU or the reference."""

    rtol: float = 0.0
    atol: float = 0.0

    @classmethod
    def given(cls, rtol: float | None, atol: float | None) -> "Tolerance | None":
        return None if rtol is None and atol is None else cls(rtol or 0.0, atol or 0.0)


def compare(
    name: str,
    actual: Tensor,
    cpu: Tensor,
    reference: Callable[[], Tensor | None],
    movements: Iterable[Tensor] = (),
    tolerance: Tolerance | None = None,
) -> Comparison:
    """Judge `actual`, the device's result copied to the CPU, beside the CPU's result at the same dtype.

    `reference` gives the result at higher precision. `movements` are trials of how far each element moves
    per unit of random relative error in the computation. Each is asked for only if the verdict needs it.
    """
    right = Comparison(name, dtype_name(actual.dtype), tuple(actual.shape))
    if problem := layout_problem(actual, cpu):
        return replace(right, problem=problem, ratio=np.inf, expected=cpu)
    if is_equal(actual, cpu):
        return right
    precise = reference()
    if precise is None or precise.shape != cpu.shape or precise.is_complex() != cpu.is_complex():
        precise = cpu
    if not is_inexact(cpu):
        return _compare_exactly(right, actual, cpu, precise)
    with np.errstate(all="ignore"):
        errors = _Errors(actual, cpu, precise)
        allowed = errors.allowed_by(tolerance) if tolerance else errors.allowed(movements)
        return errors.verdict(right, allowed)


def layout_problem(actual: Tensor, cpu: Tensor) -> str:
    if actual.shape != cpu.shape:
        return f"the shape is {list(actual.shape)}, and {list(cpu.shape)} on the CPU"
    if actual.dtype != cpu.dtype:
        return f"the dtype is {dtype_name(actual.dtype)}, and {dtype_name(cpu.dtype)} on the CPU"
    return ""


def is_equal(left: Tensor, right: Tensor) -> bool:
    if left.dtype == torch.complex32:  # which torch.equal does not take
        return torch.equal(left.to(torch.complex64), right.to(torch.complex64))
    return torch.equal(left, right)


def rounding_unit(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.eps * (FULL_PRECISION_SLACK if info.eps < 1e-6 else 1.0)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _compare_exactly(right: Comparison, actual: Tensor, cpu: Tensor, precise: Tensor) -> Comparison:
    # `half > 0.1` has two right answers: the scalar may be rounded to half first, or not.
    wrong = (actual != cpu) & (actual != precise)
    if not wrong.any():
        return right
    count, first = int(wrong.sum()), tuple(wrong.nonzero()[0].tolist())
    problem = (
        f"{count} of {cpu.numel()} elements differ; the first, at {list(first)}, "
        f"is {actual[first].item()}, and {cpu[first].item()} on the CPU"
    )
    error = float((actual.double() - cpu.double()).abs().max())
    return replace(right, problem=problem, error=error, ratio=np.inf, wrong_elements=count, expected=cpu)


def _flat(tensor: Tensor) -> Array:
    return tensor.to(widest(tensor.dtype)).numpy().ravel()


class _Errors:
    """Each element's distance from the reference. A misplaced NaN or infinity is infinitely far."""

    def __init__(self, actual: Tensor, cpu: Tensor, precise: Tensor) -> None:
        self.info = torch.finfo(cpu.dtype)
        self.unit = rounding_unit(cpu.dtype)
        self.small_slack = SMALL_SLACK if self.unit > self.info.eps else SMALL_HALF_SLACK
        if precise is cpu:  # with no reference, nothing tells which small elements come of cancellation
            self.small_slack = np.inf
        self.slack = BLIND_SLACK if precise.dtype == cpu.dtype else 1.0
        self.actual, self.cpu, self.precise = _flat(actual), _flat(cpu), _flat(precise)
        self.size = np.abs(self.precise)
        self.error = np.abs(self.actual - self.precise)
        self.cpu_error = np.abs(self.cpu - self.precise)
        if not np.isfinite(self.error + self.cpu_error).all():
            self._settle_non_finite(_flat(precise.to(cpu.dtype)))

    def _settle_non_finite(self, rounded: Array) -> None:
        agreed = ~np.isfinite(self.actual) & (_same(self.actual, self.cpu) | _same(self.actual, rounded))
        self.precise = np.where(np.isfinite(rounded), self.precise, self.cpu)
        # Overflow is one more rounding: next to the largest number, infinity is no further off than that.
        brink = np.abs(self.precise) > self.info.max * (1 - ROUNDINGS * self.unit)
        agreed |= brink & (self.actual == self.precise * np.inf)
        self.size = _finite(np.abs(self.precise), 0.0)
        self.cpu_error = _finite(np.abs(self.cpu - self.precise), 0.0)
        self.error = np.where(agreed, 0.0, _finite(np.abs(self.actual - self.precise), np.inf))

    def allowed_by(self, tolerance: Tolerance) -> Array:
        allowed: Array = tolerance.atol + tolerance.rtol * self.size
        return np.where(np.abs(self.actual - self.cpu) <= allowed, np.maximum(allowed, self.error), allowed)

    def allowed(self, movements: Iterable[Tensor]) -> Array:
        """Each further measure can only raise the allowance, so the first that suffices is returned."""
        # The last term lets a device flush subnormal numbers to zero.
        allowed: Array = CPU_ERRORS * self.cpu_error + ROUNDINGS * self.unit * self.size + self.info.tiny
        if (self.error <= allowed).all():
            return allowed
        order = np.argsort(self.size)

        def most_up_to_size(values: Array) -> Array:
            most = np.empty_like(values)
            most[order] = np.maximum.accumulate(values[order])
            return most

        base = CPU_ERRORS * most_up_to_size(self.cpu_error) + ROUNDINGS * self.unit * self.size
        # A fair formula such as `1 - sigmoid(x)` loses what lies below the last bit of that 1.
        lost = ROUNDINGS * min(self.info.eps, torch.finfo(torch.float32).eps) * min(1.0, self.size.max())
        moved = np.zeros_like(base)
        for each in itertools.chain([moved], map(_flat, movements)):
            moved = np.maximum(moved, self.unit * each)
            whole = self.slack * (base.max() + np.minimum(moved.max(), OWN_MOVEMENTS * moved))
            small = self.small_slack * (self.slack * (base + most_up_to_size(moved)) + self.info.tiny)
            # Other algorithms (FFT, Winograd, a pivoted solve) leave dust where the CPU has an exact zero.
            small = np.where(self.size == 0, np.inf, small + lost + self.info.eps * whole)
            allowed = np.minimum(small, whole + self.info.tiny)
            if (self.error <= allowed).all():
                break
        return allowed

    def verdict(self, right: Comparison, allowed: Array) -> Comparison:
        ratios = np.where(self.error == 0, 0.0, self.error / allowed)
        worst = int(ratios.argmax())
        figures = replace(
            right,
            error=float(self.error.max()),
            cpu_error=float(self.cpu_error.max()),
            ratio=float(ratios[worst]),
        )
        if figures.ratio <= 1:
            return figures
        count = int((ratios > 1).sum())
        position = [int(index) for index in np.unravel_index(worst, right.shape)]
        problem = (
            f"{count} of {ratios.size} elements are wrong; the worst, at {position}, is "
            f"{self.actual[worst]:.9g} (CPU {self.cpu[worst]:.9g}, reference {self.precise[worst]:.12g}): "
            f"off by {self.error[worst]:.3g} where {allowed[worst]:.3g} is allowed; "
            f"the CPU's largest error is {figures.cpu_error:.3g}"
        )
        expected = np.where(self.error == 0, self.actual, self.precise)
        return replace(
            figures,
            problem=problem,
            wrong_elements=count,
            expected=torch.from_numpy(expected).reshape(right.shape),
            allowed=torch.from_numpy(allowed).reshape(right.shape),
        )


def _finite(values: Array, otherwise: float) -> Array:
    return np.where(np.isfinite(values), values, otherwise)


def _same(left: Array, right: Array) -> Array:
    """Of non-finite values. Libraries differ on which parts of a complex infinity are NaN."""
    if np.iscomplexobj(left):
        return ~np.isfinite(right)
    return (left == right) | (np.isnan(left) & np.isnan(right))  # type: ignore[no-any-return]
