"""The CPU's side of a check: the call at the tested dtype, in float64, and in float64 with nudges."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from nightrig.parity import backend, forms
from nightrig.parity.calls import Call, Side
from nightrig.parity.findings import Comparison
from nightrig.parity.nudges import Nudges, movement
from nightrig.parity.rule import compare, is_inexact, layout_problem, rounding_unit
from nightrig.parity.runs import Run, Tensors, run

View = Callable[[Run], Tensors]
"""The part of a run that is compared."""

_TRIALS = 15


class Reference:
    """The CPU's runs of one call. All but the first are made only when a comparison asks for them."""

    def __init__(self, call: Call, backward: bool) -> None:
        self.call, self.backward = call, backward
        self.function = call.reference or call.function
        self._outputs = not backward or forms.form_of(call) is not None
        self._nudged: dict[tuple[int, float], Run | None] = {}
        state = torch.get_rng_state()
        self.first = self.again()
        self.is_random = not torch.equal(state, torch.get_rng_state())

    def again(self) -> Run:
        start = partial(run, self.call, self.function, backward=self.backward, outputs=self._outputs)
        try:
            return start(Side())
        except RuntimeError as error:
            dtypes = [each.dtype.to_real() for each in self.call.tensors().values() if is_inexact(each)]
            if not (dtypes and backend.is_unsupported(error)):
                raise
        # The CPU has no kernel at this dtype, so the reference, rounded once, stands in for it.
        done = start(Side(wide=True))
        for tensors in (done.outputs, done.gradients):
            tensors.update(
                {name: each.to(at_precision(each.dtype, dtypes[0])) for name, each in tensors.items()}
            )
        done.upstream = [each.to(at_precision(each.dtype, dtypes[0])) for each in done.upstream]
        return done

    def run(self, function: Callable[..., object], side: Side) -> Run:
        return run(self.call, function, side, backward=self.backward, like=self.first, outputs=self._outputs)

    def results(self, done: Run) -> Tensors:
        return done.gradients if self.backward else done.outputs

    def compare(self, actual: Run, view: View) -> list[Comparison]:
        ours, theirs = view(actual), view(self.first)
        if ours.keys() != theirs.keys():
            return [Comparison("results", "", (), layout_problems(ours, theirs), ratio=torch.inf)]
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

    def _reference(self, view: View, name: str) -> Tensor | None:
        return view(self._wide).get(name) if self._wide else None

    def _movements(self, view: View, name: str) -> Iterator[Tensor]:
        precise, dtype = self._reference(view, name), view(self.first)[name].dtype
        if precise is None:
            return
        # A float32 gradient that passes through half-precision tensors is no better than they are.
        sources = [*self.call.tensors().values(), *self.first.upstream] if self.backward else []
        coarsest = max(map(rounding_unit, [dtype, *(each.dtype for each in sources if is_inexact(each))]))

        def nudged(trial: int, size: float) -> Tensor:
            done = self._nudged_run(trial, size)
            result = view(done).get(name, precise) if done else precise
            return result if result.shape == precise.shape else precise

        for trial in range(_TRIALS):
            yield movement(partial(nudged, trial), precise, coarsest) * coarsest / rounding_unit(dtype)

    def _nudged_run(self, trial: int, size: float) -> Run | None:
        if (trial, size) not in self._nudged:
            nudges = Nudges(trial, size)
            # Nudging every step breaks a backward that finds the maximum by equality, so some trials do not.
            with nudges if trial % 3 else contextlib.nullcontext():
                self._nudged[trial, size] = self._try(Side(wide=True, nudge=nudges))
        return self._nudged[trial, size]

    @cached_property
    def _wide(self) -> Run | None:
        return self._try(Side(wide=True))

    def _try(self, side: Side) -> Run | None:
        try:
            return self.run(self.function, side)
        except Exception:  # the CPU's result at the tested dtype is then the only reference
            return None


def at_precision(dtype: torch.dtype, real: torch.dtype | None) -> torch.dtype:
    if real is None or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    return real.to_complex() if dtype.is_complex else real


def layout_problems(actual: Tensors, cpu: Tensors) -> str:
    if actual.keys() != cpu.keys():
        return f"the device gives {list(actual)}, and the CPU {list(cpu)}"
    problems = ((name, layout_problem(actual[name], cpu[name])) for name in cpu)
    return "\n".join(f"{name}: {problem}" for name, problem in problems if problem)
