"""Checks one call on a device against the CPU. Random results are compared by their distributions."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nightrig.agent import contract
from nightrig.parity import backend, modes
from nightrig.parity.calls import Call, CallRun, Placement, Tensors
from nightrig.parity.findings import ParityResult, ParityStatus, Reason, TensorComparison
from nightrig.parity.invariants import Invariants, in_cpu_form, invariants_of, why_undefined
from nightrig.parity.reference import CpuReference, at_precision, layout_problems
from nightrig.parity.rule import ROUNDINGS, dtype_name, is_inexact, rounding_unit, widest

NO_GRADIENT = ParityResult.incomparable("the call has no gradient", Reason.NO_GRADIENT)
_DATA_DEPENDENT = re.compile(r"unbacked sym|data.dependent|cannot access data pointer", re.IGNORECASE)


def check_call(call: Call, device: str, *, backward: bool = False, mode: str = modes.EAGER) -> ParityResult:
    """Checks the call's outputs and the inputs that it changes or, with `backward`, its gradients."""
    return run_observed(lambda: _check(call, device, backward, mode), device, gradients=backward)


@backend.cpu_side()
def run_observed(check: Callable[[], ParityResult], device: str, *, gradients: bool) -> ParityResult:
    """Runs `check` at the device's full precision, and adds the CPU fallbacks that the backend reports."""
    backend.open_device(device)
    counts = contract.current().fallback_counts()
    with warnings.catch_warnings(record=True) as messages, torch.set_grad_enabled(gradients):
        warnings.simplefilter("always")
        with backend.full_precision(device):
            finding = check()
    warned = contract.current().fallbacks_in("\n".join(str(each.message) for each in messages))
    return replace(finding, fallbacks=warned + contract.current().fallbacks_since(counts))


def result_of_error(error: Exception) -> ParityResult:
    """Returns the result for a call that raised `error` on the device: unsupported, or an error."""
    status = ParityStatus.UNSUPPORTED if contract.current().is_unsupported(error) else ParityStatus.ERROR
    return ParityResult(status, describe_error(error))


def rejected_by_cpu(error: Exception) -> ParityResult:
    """Returns the result for a call that raised `error` on the CPU."""
    return ParityResult.incomparable(f"the CPU rejects the call: {describe_error(error)}", Reason.CPU_REJECTS)


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:600]}"


def _check(call: Call, device: str, backward: bool, mode: str) -> ParityResult:
    try:
        cpu = CpuReference(call, backward)
    except Exception as error:
        return rejected_by_cpu(error)
    if backward and not cpu.first.gradients:
        return NO_GRADIENT
    on_device = partial(cpu.run, modes.prepare(call.function, mode), Placement(device))
    try:
        actual = on_device()
    except Exception as error:
        return result_of_error(error) if mode == modes.EAGER else _compile_failure(cpu, error)
    actual.outputs = in_cpu_form(call, actual.outputs, cpu.first.outputs)
    undefined = why_undefined(call, cpu.first.outputs.get("output"))
    if cpu.is_random or undefined:
        return _check_without_values(cpu, actual, on_device, undefined)
    finding = ParityResult.of(cpu.compare(actual, cpu.results))
    if finding.failed and (invariants := invariants_of(call)):
        return _check_invariants(cpu, actual, invariants, finding)
    return finding


def _compile_failure(cpu: CpuReference, error: Exception) -> ParityResult:
    """Returns the result for a compiled call that raised `error`.

    If torch cannot capture the function on the CPU either, the device is not at fault.
    """
    # While it captures a graph, torch can read a scalar from the CPU but not from a device.
    if _DATA_DEPENDENT.search(str(error)):
        return ParityResult.incomparable(f"the graph depends on a value: {describe_error(error)}")
    try:
        cpu.run(modes.prepare(cpu.function, modes.TRACED), Placement())
    except Exception as cpu_error:
        return ParityResult.incomparable(f"torch.compile fails on the CPU too: {describe_error(cpu_error)}")
    return result_of_error(error)


def _check_without_values(
    cpu: CpuReference, actual: CallRun, on_device: Callable[[], CallRun], undefined: str
) -> ParityResult:
    """Checks a random or undefined result: its shape and dtype and, if random, its distribution."""
    if problems := layout_problems(cpu.results(actual), cpu.results(cpu.first)):
        return ParityResult(ParityStatus.WRONG, problems)
    if undefined:
        return ParityResult.incomparable(f"{undefined}, but the shape and dtype are right")
    try:
        return ParityResult.of(
            compare_draws(lambda: cpu.results(on_device()), lambda: cpu.results(cpu.run_on_cpu()))
        )
    except Exception as error:
        return result_of_error(error)


def _check_invariants(
    cpu: CpuReference, actual: CallRun, invariants: Invariants, direct: ParityResult
) -> ParityResult:
    """Checks whether a result that differs from the CPU's is another valid one, such as another sign.

    `direct` is the failed element-by-element comparison.
    """
    if cpu.backward:
        same_outputs = not ParityResult.of(cpu.compare(actual, lambda done: done.outputs)).failed
        if same_outputs or cpu.call.select:
            return direct
        return ParityResult.incomparable("the gradient differs because of another valid sign, pivot or tie")

    def view(done: CallRun) -> Tensors:
        outputs = list(done.outputs.values())
        found = invariants(cpu.call, *(each.to(widest(each.dtype)) for each in outputs))
        inexact = filter(is_inexact, [*outputs, *cpu.call.tensors().values()])
        real = next((each.dtype.to_real() for each in inexact), None)
        return {
            f"invariant {index}": each.to(at_precision(each.dtype, real)) for index, each in enumerate(found)
        }

    first = [{"output": next(iter(done.outputs.values()))} for done in (actual, cpu.first)]
    try:
        if layout_problems(*first):
            return direct
        finding = ParityResult.of(cpu.compare(actual, view))
    except (RuntimeError, IndexError, TypeError, ValueError):  # For example, an index is out of range.
        return direct
    return replace(direct, message=f"{direct.message}\n{finding.message}") if finding.failed else finding


_ROUNDS = ((8, 3.0), (64, 6.0))
"""For each round, the runs per device and the standard errors allowed. The second confirms a failure."""
_QUANTILES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
_MAX_ELEMENTS = 1 << 17


def compare_draws(on_device: Callable[[], Tensors], on_cpu: Callable[[], Tensors]) -> list[TensorComparison]:
    """Compares the distributions of two functions' random results.

    Each run counts as one observation, because its elements may depend on each other, as in channel dropout.
    """
    for runs, limit in _ROUNDS:
        actual = [_subsample(on_device()) for _ in range(runs)]
        cpu = [_subsample(on_cpu()) for _ in range(runs)]
        comparisons = [
            _compare_distribution(
                TensorComparison(name, dtype_name(first.dtype), tuple(first.shape)),
                torch.stack([each[name] for each in actual]),
                torch.stack([each[name] for each in cpu]),
                limit,
            )
            for name, first in on_cpu().items()
        ]
        if not any(each.problem for each in comparisons):
            break
    return comparisons


def _subsample(tensors: Tensors) -> Tensors:
    """Returns a flat, real sample of each tensor. The step is odd, so that it does not align with tiles."""
    sampled = {}
    for name, tensor in tensors.items():
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        step = (real.numel() // _MAX_ELEMENTS) | 1
        sampled[name] = real.flatten()[::step].clone()
    return sampled


def _compare_distribution(
    passed: TensorComparison, actual: Tensor, cpu: Tensor, limit: float
) -> TensorComparison:
    """Compares the share of values below several quantiles. Each row of the tensors is one run."""
    if not cpu.numel():
        return passed
    rounding = ROUNDINGS * rounding_unit(cpu.dtype) if is_inexact(cpu) else 0.0
    actual, cpu = actual.double(), cpu.double()
    if cpu.isfinite().all() and (broken := int(actual.isnan().any(1).sum())):
        problem = f"NaN in {broken} of {len(actual)} random draws, and in none on the CPU"
        return replace(passed, problem=problem, ratio=torch.inf)
    ordered = cpu[:8].flatten().nan_to_num().sort().values
    thresholds = [float(ordered[int(share * len(ordered))]) for share in _QUANTILES]
    noise_floor = rounding * max(abs(thresholds[0]), abs(thresholds[-1])) / ROUNDINGS
    worst, problem = 0.0, ""
    for threshold in dict.fromkeys(thresholds):
        # A frequent value may be rounded differently on the device, so allow a margin.
        margin = rounding * abs(threshold) + noise_floor
        for word, device_hits, cpu_hits in (
            ("below", actual < threshold - margin, cpu < threshold),
            ("up to", actual <= threshold + margin, cpu <= threshold),
        ):
            shares, cpu_shares = device_hits.double().mean(1), cpu_hits.double().mean(1)
            excess = float(shares.mean() - cpu_shares.mean()) * (1 if word == "below" else -1)
            variance = max(float(shares.var() + cpu_shares.var()), 0.1 / cpu.shape[1])
            ratio = excess / (limit * (variance / len(cpu)) ** 0.5)
            if ratio > worst:
                worst = ratio
                problem = (
                    f"over {len(cpu)} random draws, {shares.mean():.2%} of the values are {word} "
                    f"{threshold:.6g}, and {cpu_shares.mean():.2%} on the CPU"
                )
    return replace(passed, problem=problem if worst > 1 else "", ratio=worst)
