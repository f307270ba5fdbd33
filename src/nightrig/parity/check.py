"""Checks one call on a device against the CPU."""

import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from nightrig.parity import backend, chance, forms, modes
from nightrig.parity.calls import Call, Side
from nightrig.parity.findings import Finding, Status
from nightrig.parity.reference import Reference, at_precision, layout_problems
from nightrig.parity.rule import is_inexact, widest
from nightrig.parity.runs import Run, Tensors
from nightrig.parity.undefined import why_undefined

REJECTED = "the CPU rejects the call"
NO_GRADIENT = "the call has no gradient"
_DATA_DEPENDENT = re.compile(r"unbacked sym|data.dependent|cannot access data pointer", re.IGNORECASE)


def check_call(call: Call, device: str, *, backward: bool = False, mode: str = modes.EAGER) -> Finding:
    """Check the call's outputs and the inputs that it changes or, with `backward`, its gradients."""
    return observed(lambda: _check(call, device, backward, mode), device, gradients=backward)


def observed(check: Callable[[], Finding], device: str, *, gradients: bool) -> Finding:
    """Run a check at the device's full precision, and note the fallbacks that the backend warns of."""
    with warnings.catch_warnings(record=True) as said, torch.set_grad_enabled(gradients):
        warnings.simplefilter("always")
        with backend.full_precision(device):
            finding = check()
    if fallbacks := said and backend.fallbacks_in("\n".join(str(each.message) for each in said)):
        return replace(finding, fallbacks=fallbacks)
    return finding


def failure(error: Exception) -> Finding:
    """What an exception on the device means."""
    status = Status.UNSUPPORTED if backend.is_unsupported(error) else Status.ERROR
    return Finding(status, describe_error(error))


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:600]}"


def _check(call: Call, device: str, backward: bool, mode: str) -> Finding:
    try:
        cpu = Reference(call, backward)
    except Exception as error:
        return Finding(Status.INCOMPARABLE, f"{REJECTED}: {describe_error(error)}")
    if backward and not cpu.first.gradients:
        return Finding(Status.INCOMPARABLE, NO_GRADIENT)
    on_device = partial(cpu.run, modes.prepare(call.function, mode), Side(device))
    try:
        actual = on_device()
    except Exception as error:
        return failure(error) if mode == modes.EAGER else _compile_failure(cpu, error)
    undefined = why_undefined(call, cpu.first.outputs.get("output"))
    if cpu.is_random or undefined:
        return _check_loosely(cpu, actual, on_device, undefined)
    finding = Finding.of(cpu.compare(actual, cpu.results))
    form = forms.form_of(call)
    return _check_by_form(cpu, actual, form, finding) if finding.failed and form else finding


def _compile_failure(cpu: Reference, error: Exception) -> Finding:
    """What torch cannot capture even on the CPU says nothing about the device."""
    if _DATA_DEPENDENT.search(str(error)):  # torch reads a CPU scalar while it captures, but no device's
        return Finding(Status.INCOMPARABLE, f"the graph depends on a value: {describe_error(error)}")
    try:
        cpu.run(modes.prepare(cpu.function, modes.TRACED), Side())
    except Exception as own:
        return Finding(Status.INCOMPARABLE, f"torch.compile fails on the CPU too: {describe_error(own)}")
    return failure(error)


def _check_loosely(cpu: Reference, actual: Run, on_device: Callable[[], Run], undefined: str) -> Finding:
    if problems := layout_problems(cpu.results(actual), cpu.results(cpu.first)):
        return Finding(Status.WRONG, problems)
    if undefined:
        return Finding(Status.INCOMPARABLE, f"{undefined}; shape and dtype are right")
    try:
        return Finding.of(
            chance.compare_draws(lambda: cpu.results(on_device()), lambda: cpu.results(cpu.again()))
        )
    except Exception as error:
        return failure(error)


def _check_by_form(cpu: Reference, actual: Run, form: forms.Form, plain: Finding) -> Finding:
    """The device differs from the CPU, and may only have made another of the allowed choices."""
    if cpu.backward:
        chose_alike = not Finding.of(cpu.compare(actual, lambda done: done.outputs)).failed
        if chose_alike or cpu.call.select:
            return plain
        return Finding(Status.INCOMPARABLE, "the gradient depends on a free choice of sign, pivot or tie")

    def invariants(done: Run) -> Tensors:
        outputs = list(done.outputs.values())
        found = form(cpu.call, *(each.to(widest(each.dtype)) for each in outputs))
        real = next(
            (each.dtype.to_real() for each in (*outputs, *cpu.call.tensors().values()) if is_inexact(each)),
            None,
        )
        return {
            f"invariant {index}": each.to(at_precision(each.dtype, real)) for index, each in enumerate(found)
        }

    first = [{"output": next(iter(done.outputs.values()))} for done in (actual, cpu.first)]
    try:
        if layout_problems(*first):
            return plain
        finding = Finding.of(cpu.compare(actual, invariants))
    except (RuntimeError, IndexError, TypeError, ValueError):  # such as an index out of range
        return plain
    return replace(plain, message=f"{plain.message}\n{finding.message}") if finding.failed else finding
