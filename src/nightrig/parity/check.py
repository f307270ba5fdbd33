"""Checks one call on a device against the CPU."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from nightrig.parity import backend, chance, forms, modes
from nightrig.parity.calls import Call, Side
from nightrig.parity.findings import Comparison, Finding, Status
from nightrig.parity.nudges import Nudges, movement
from nightrig.parity.rule import compare, is_inexact, layout_problem, rounding_unit, widest
from nightrig.parity.runs import Run, Tensors, run
from nightrig.parity.undefined import why_undefined

REJECTED = "the CPU rejects the call"
NO_GRADIENT = "the call has no gradient"
_NUDGED_RUNS = 9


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
        cpu = _Cpu(call, backward)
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


def _compile_failure(cpu: "_Cpu", error: Exception) -> Finding:
    """What torch cannot capture even on the CPU says nothing about the device."""
    try:
        cpu.run(modes.prepare(cpu.function, modes.TRACED), Side())
    except Exception as own:
        return Finding(Status.INCOMPARABLE, f"torch.compile fails on the CPU too: {describe_error(own)}")
    return failure(error)


def _check_loosely(cpu: "_Cpu", actual: Run, on_device: Callable[[], Run], undefined: str) -> Finding:
    if problems := _layout_problems(cpu.results(actual), cpu.results(cpu.first)):
        return Finding(Status.WRONG, problems)
    if undefined:
        return Finding(Status.INCOMPARABLE, f"{undefined}; shape and dtype are right")
    try:
        return Finding.of(
            chance.compare_draws(lambda: cpu.results(on_device()), lambda: cpu.results(cpu.again()))
        )
    except Exception as error:
        return failure(error)


def _check_by_form(cpu: "_Cpu", actual: Run, form: forms.Form, plain: Finding) -> Finding:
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
            (each.real.dtype for each in (*outputs, *cpu.call.tensors().values()) if is_inexact(each)), None
        )
        return {
            f"invariant {index}": each.to(_at_precision(each.dtype, real)) for index, each in enumerate(found)
        }

    first = [{"output": next(iter(done.outputs.values()))} for done in (actual, cpu.first)]
    try:
        if _layout_problems(*first):
            return plain
        finding = Finding.of(cpu.compare(actual, invariants))
    except (RuntimeError, IndexError, TypeError, ValueError):  # such as an index out of range
        return plain
    return replace(plain, message=f"{plain.message}\n{finding.message}") if finding.failed else finding


def _at_precision(dtype: torch.dtype, real: torch.dtype | None) -> torch.dtype:
    if real is None or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    return torch.promote_types(real, torch.complex64) if dtype.is_complex else real


def _layout_problems(actual: Tensors, cpu: Tensors) -> str:
    if actual.keys() != cpu.keys():
        return f"the device gives {list(actual)}, and the CPU {list(cpu)}"
    problems = ((name, layout_problem(actual[name], cpu[name])) for name in cpu)
    return "\n".join(f"{name}: {problem}" for name, problem in problems if problem)


class _Cpu:
    """The CPU's runs of one call. All but the first are made only when a comparison asks for them."""

    def __init__(self, call: Call, backward: bool) -> None:
        self.call, self.backward = call, backward
        self.function = call.reference or call.function
        self._outputs = not backward or forms.form_of(call) is not None
        self._nudged: list[Run | None] = []
        state = torch.get_rng_state()
        self.first = self.again()
        self.is_random = not torch.equal(state, torch.get_rng_state())

    def again(self) -> Run:
        start = partial(run, self.call, self.function, backward=self.backward, outputs=self._outputs)
        try:
            return start(Side())
        except RuntimeError as error:
            dtypes = [each.real.dtype for each in self.call.tensors().values() if is_inexact(each)]
            if not (dtypes and backend.is_unsupported(error)):
                raise
        # The CPU has no kernel at this dtype, so the reference, rounded once, stands in for it.
        done = start(Side(wide=True))
        for tensors in (done.outputs, done.gradients):
            tensors.update(
                {name: each.to(_at_precision(each.dtype, dtypes[0])) for name, each in tensors.items()}
            )
        done.upstream = [each.to(_at_precision(each.dtype, dtypes[0])) for each in done.upstream]
        return done

    def run(self, function: Callable[..., object], side: Side) -> Run:
        return run(self.call, function, side, backward=self.backward, like=self.first, outputs=self._outputs)

    def results(self, done: Run) -> Tensors:
        return done.gradients if self.backward else done.outputs

    def compare(self, actual: Run, view: Callable[[Run], Tensors]) -> list[Comparison]:
        ours, theirs = view(actual), view(self.first)
        if ours.keys() != theirs.keys():
            return [Comparison("results", "", (), _layout_problems(ours, theirs), ratio=torch.inf)]
        return [
            compare(
                name,
                ours[name],
                theirs[name],
                partial(self._reference, view, name),
                self._movements(view, name),
                self.call.tolerance,
            )
            for name in theirs
        ]

    def _reference(self, view: Callable[[Run], Tensors], name: str) -> Tensor | None:
        return view(self._wide).get(name) if self._wide else None

    def _movements(self, view: Callable[[Run], Tensors], name: str) -> Iterator[Tensor]:
        precise = self._reference(view, name)
        for index in range(_NUDGED_RUNS if precise is not None else 0):
            if index == len(self._nudged):
                nudges = Nudges(index)
                # Nudging every step breaks a backward that finds the maximum by equality, so take turns.
                with nudges if index % 3 else contextlib.nullcontext():
                    self._nudged.append(self._try(Side(wide=True, nudge=nudges)))
            nudged = view(done).get(name) if (done := self._nudged[index]) else None
            if nudged is not None and precise is not None and nudged.shape == precise.shape:
                yield movement(nudged, precise) * self._coarseness(view(self.first)[name])

    def _coarseness(self, result: Tensor) -> float:
        """A float32 gradient that passes through half-precision inputs is no better than they are."""
        sources = [*self.call.tensors().values(), *self.first.upstream] if self.backward else []
        units = [rounding_unit(each.dtype) for each in (result, *sources) if is_inexact(each)]
        return max(units) / units[0]

    @cached_property
    def _wide(self) -> Run | None:
        return self._try(Side(wide=True))

    def _try(self, side: Side) -> Run | None:
        try:
            return self.run(self.function, side)
        except Exception:  # the CPU's result at the tested dtype is then the only reference
            return None
