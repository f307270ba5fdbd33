"""The rule that decides whether a device's tensor is right. docs/parity.md has its calibration.

Each output is compared with a reference: the same call on the CPU in float64. Shape and dtype must be the
CPU's, and integers must be equal. NaN and infinity must be where the CPU or the reference has them. A
floating-point element may be off by

    4 * (the CPU's largest error at this dtype) + u * (2 * the largest value + the element's movement)

- `u` is the dtype's epsilon in half precision, and 6 epsilons otherwise.
- The movement is how far the element moves, for each unit of error, when the reference's inputs and
  intermediate results get tiny random errors. It allows for cancellation, where the CPU may be right by luck.
  A jump, as in `round` at 2.5, does not count.
- Small values must not hide behind large ones. So each element is also held to a multiple of the same sum,
  taken over only the elements that are no larger than itself. This spares exact zeros, errors under two
  float32 roundings, and digits that the CPU itself loses, as in `gelu` below -4.
- Subnormal numbers may be flushed to zero.

`reference.py` adds allowances for kinks and for the erf inside `gelu`.

This module uses only torch, because `explain` applies it in jobs that may not have numpy.
"""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nightrig.parity.findings import TensorComparison

CPU_ERRORS = 4.0
"""The allowed error includes this many times the CPU's own distance from the reference."""
ROUNDINGS = 2.0
"""It also includes this many roundings of the largest value."""
SENSITIVITY_FACTOR = 3.0
"""It also includes this many times the element's sensitivity to rounding, up to the tensor's largest."""
FULL_PRECISION_SLACK = 6.0
"""Multiplies each rounding, except in half precision, whose kernels compute in float32 and round once."""
SMALL_SLACK = 256.0
"""An element must also be within this many times the allowed error of the elements no larger than it."""
SMALL_HALF_SLACK = 4.0
"""Replaces SMALL_SLACK in half precision, where cancellation inside a kernel happens in float32."""
MAX_CANCELLATION = 16 * torch.finfo(torch.float32).eps
"""The most extra error that small elements are allowed because the CPU's own formula cancels."""
NO_REFERENCE_SLACK = 4.0
"""Multiplies the allowed error when no higher precision can show the CPU's error, as in float64."""


@dataclass(frozen=True)
class Tolerance:
    """A fixed tolerance that replaces the rule: `atol + rtol * |expected|` from the CPU or the reference."""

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
    sensitivities: Iterable[Tensor] = (),
    tolerance: Tolerance | None = None,
) -> TensorComparison:
    """Compares `actual`, the device's result copied to the CPU, with the CPU's result at the same dtype.

    `reference` returns the result at higher precision. Each of `sensitivities` is one trial of how far the
    elements move per unit of random relative error. Both are evaluated only if the verdict needs them.
    """
    passed = TensorComparison(name, dtype_name(actual.dtype), tuple(actual.shape))
    if problem := layout_problem(actual, cpu):
        return replace(passed, problem=problem, ratio=math.inf, expected=cpu)
    if is_equal(actual, cpu):
        return passed
    precise = reference()
    if precise is None or precise.shape != cpu.shape or precise.is_complex() != cpu.is_complex():
        precise = cpu
    if not is_inexact(cpu):
        return _compare_exactly(passed, actual, cpu, precise)
    errors = _Errors(actual, cpu, precise)
    allowed = errors.allowed_by(tolerance) if tolerance else errors.allowed(sensitivities)
    return errors.verdict(passed, allowed)


def layout_problem(actual: Tensor, cpu: Tensor) -> str:
    """Describes how two tensors differ in shape or dtype, or returns ""."""
    if actual.shape != cpu.shape:
        return f"the shape is {list(actual.shape)}, but {list(cpu.shape)} on the CPU"
    if actual.dtype != cpu.dtype:
        return f"the dtype is {dtype_name(actual.dtype)}, but {dtype_name(cpu.dtype)} on the CPU"
    return ""


def is_equal(left: Tensor, right: Tensor) -> bool:
    if left.dtype == torch.complex32:  # torch.equal does not accept this dtype.
        return torch.equal(left.to(torch.complex64), right.to(torch.complex64))
    return torch.equal(left, right)


def rounding_unit(dtype: torch.dtype) -> float:
    """Returns the relative error that the rule allows for one rounding in `dtype`."""
    info = torch.finfo(dtype)
    return info.eps * (FULL_PRECISION_SLACK if info.eps < 1e-6 else 1.0)


def is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widest(dtype: torch.dtype) -> torch.dtype:
    """Returns the 64-bit form of a floating-point or complex dtype. Other dtypes do not change."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def _compare_exactly(
    passed: TensorComparison, actual: Tensor, cpu: Tensor, precise: Tensor
) -> TensorComparison:
    # `half > 0.1` has two right answers: the scalar may be rounded to half first, or not.
    wrong = (actual != cpu) & (actual != precise)
    if not wrong.any():
        return passed
    count, first = int(wrong.sum()), tuple(wrong.nonzero()[0].tolist())
    problem = (
        f"{count} of {cpu.numel()} elements differ; the first, at {list(first)}, "
        f"is {actual[first].item()}, but {cpu[first].item()} on the CPU"
    )
    error = float((actual.double() - cpu.double()).abs().max())
    return replace(passed, problem=problem, error=error, ratio=math.inf, wrong_elements=count, expected=cpu)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.to(widest(tensor.dtype)).flatten()


class _Errors:
    """Holds each element's distance from the reference. For a misplaced NaN or infinity it is infinite."""

    def __init__(self, actual: Tensor, cpu: Tensor, precise: Tensor) -> None:
        self.info = torch.finfo(cpu.dtype)
        self.unit = rounding_unit(cpu.dtype)
        self.small_slack = SMALL_SLACK if self.unit > self.info.eps else SMALL_HALF_SLACK
        if precise is cpu:  # Without a reference, we cannot tell which small elements come from cancellation.
            self.small_slack = math.inf
        self.slack = NO_REFERENCE_SLACK if precise.dtype == cpu.dtype else 1.0
        self.actual, self.cpu, self.precise = _flat(actual), _flat(cpu), _flat(precise)
        self.size = torch.abs(self.precise)
        self.error = torch.abs(self.actual - self.precise)
        self.cpu_error = torch.abs(self.cpu - self.precise)
        if not torch.isfinite(self.error + self.cpu_error).all():
            self._handle_non_finite(_flat(precise.to(cpu.dtype)))

    def _handle_non_finite(self, rounded: Tensor) -> None:
        agreed = ~torch.isfinite(self.actual) & (_same(self.actual, self.cpu) | _same(self.actual, rounded))
        self.precise = torch.where(torch.isfinite(rounded), self.precise, self.cpu)
        # A value within rounding of the largest finite number may overflow to infinity.
        near_overflow = torch.abs(self.precise) > self.info.max * (1 - ROUNDINGS * self.unit)
        agreed |= near_overflow & (self.actual == self.precise * math.inf)
        self.size = _finite(torch.abs(self.precise), 0.0)
        self.cpu_error = _finite(torch.abs(self.cpu - self.precise), 0.0)
        self.error = torch.where(agreed, 0.0, _finite(torch.abs(self.actual - self.precise), math.inf))

    def allowed_by(self, tolerance: Tolerance) -> Tensor:
        allowed = tolerance.atol + tolerance.rtol * self.size
        return torch.where(
            torch.abs(self.actual - self.cpu) <= allowed, torch.maximum(allowed, self.error), allowed
        )

    def allowed(self, sensitivities: Iterable[Tensor]) -> Tensor:
        """Returns each element's allowed error.

        Each further measurement can only raise it, so this stops as soon as all the elements pass.
        """
        # The last term lets a device flush subnormal numbers to zero.
        allowed = CPU_ERRORS * self.cpu_error + ROUNDINGS * self.unit * self.size + self.info.tiny
        if (self.error <= allowed).all():
            return allowed
        order = torch.argsort(self.size)

        def max_among_smaller(values: Tensor) -> Tensor:
            most = torch.empty_like(values)
            most[order] = values[order].cummax(0).values
            return most

        base = CPU_ERRORS * max_among_smaller(self.cpu_error) + ROUNDINGS * self.unit * self.size
        # A valid formula such as `1 - sigmoid(x)` loses everything below the last bit of the 1.
        last_bit = min(self.info.eps, torch.finfo(torch.float32).eps)
        lost = ROUNDINGS * last_bit * min(1.0, float(self.size.max()))
        # Where the CPU loses most digits of a small element, the formula itself cancels, as in gelu's
        # `x * (1 + erf(...))`. A device may then lose as much on an element where the CPU was lucky.
        cancels = self.cpu_error > self.small_slack * ROUNDINGS * self.unit * self.size
        lost += min(CPU_ERRORS * float(self.cpu_error.where(cancels, 0).max()), MAX_CANCELLATION)
        moved = torch.zeros_like(base)
        for each in itertools.chain([moved], map(_flat, sensitivities)):
            moved = torch.maximum(moved, self.unit * each)
            whole = self.slack * (base.max() + torch.minimum(moved.max(), SENSITIVITY_FACTOR * moved))
            small = self.small_slack * (self.slack * (base + max_among_smaller(moved)) + self.info.tiny)
            # Other algorithms (FFT, Winograd, a pivoted solve) give tiny values where the CPU gives 0.
            small = torch.where(self.size == 0, math.inf, small + lost + self.info.eps * whole)
            allowed = torch.minimum(small, whole + self.info.tiny)
            if (self.error <= allowed).all():
                break
        return allowed

    def verdict(self, passed: TensorComparison, allowed: Tensor) -> TensorComparison:
        ratios = torch.where(self.error == 0, 0.0, self.error / allowed)
        worst = int(ratios.argmax())
        figures = replace(
            passed,
            error=float(self.error.max()),
            cpu_error=float(self.cpu_error.max()),
            ratio=float(ratios[worst]),
        )
        if figures.ratio <= 1:
            return figures
        count = int((ratios > 1).sum())
        position = [
            worst // math.prod(passed.shape[dim + 1 :]) % size for dim, size in enumerate(passed.shape)
        ]
        actual, cpu, precise = (each[worst].item() for each in (self.actual, self.cpu, self.precise))
        problem = (
            f"{count} of {ratios.numel()} elements are wrong; the worst, at {position}, is "
            f"{actual:.9g} (CPU {cpu:.9g}, reference {precise:.12g}): "
            f"off by {self.error[worst].item():.3g} where {allowed[worst].item():.3g} is allowed; "
            f"the CPU's largest error is {figures.cpu_error:.3g}"
        )
        expected = torch.where(self.error == 0, self.actual, self.precise)
        return replace(
            figures,
            problem=problem,
            wrong_elements=count,
            expected=expected.reshape(passed.shape),
            allowed=allowed.reshape(passed.shape),
        )


def _finite(values: Tensor, otherwise: float) -> Tensor:
    return torch.where(torch.isfinite(values), values, otherwise)


def _same(left: Tensor, right: Tensor) -> Tensor:
    """Returns where non-finite values agree. Libraries differ on which part of a complex infinity is NaN."""
    if left.is_complex():
        return ~torch.isfinite(right)
    return (left == right) | (torch.isnan(left) & torch.isnan(right))
