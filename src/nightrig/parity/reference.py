"""Runs a call on the CPU: at the tested dtype, in float64, and in float64 with tiny random errors.

The last kind of run measures how much rounding can change each element of the result.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nightrig.agent import contract
from nightrig.parity import invariants
from nightrig.parity.calls import Call, CallRun, Placement, Tensors, run
from nightrig.parity.findings import TensorComparison
from nightrig.parity.rule import ROUNDINGS, compare, is_inexact, layout_problem, rounding_unit

_TINY_ERROR = 2.0**-32
"""Far below any tested rounding, so it seldom crosses a step of `floor`, and far above float64's."""
_BELOW_FLOAT64 = (torch.float32, torch.float16, torch.bfloat16)
_STEEP_SLOPE = 2.0**10
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ERF_ERROR = 4 * torch.finfo(torch.float32).eps
"""How far a kernel's erf may be off. Kernels compute it in float32 also for half-precision inputs."""


class Perturbation(TorchDispatchMode):
    """Adds random relative errors to a tensor or, as a context manager, to every operator's result."""

    def __init__(self, seed: int, size: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._random = torch.Generator().manual_seed(seed)

    def __call__(self, values: Tensor) -> Tensor:
        # The error has either sign but is never near zero, because a result may depend on a single number,
        # such as a mean.
        draws = torch.rand(values.shape, dtype=torch.float64, generator=self._random) - 0.5
        return values * (1 + self._size * (draws + 0.75 * draws.sign()))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.namespace == "aten":
            result = func(*args, **(kwargs or {}))
        else:  # A custom operator may consist of several steps that each round.
            with self:
                result = func.redispatch(_CPU, *args, **(kwargs or {}))
        if _may_round(func, args):
            for each in result if isinstance(result, (list, tuple)) else (result,):
                if _is_float64(each):
                    each.data.copy_(self(each))  # Writing to `data` hides the change from autograd.
        return result


class _InexactErf(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Computes gelu and its gradient with an erf that is off by a valid amount.

    Both contain `args[0] / 2 * (1 + erf(...))`, which cancels for negative inputs. That happens inside one
    kernel, so `Perturbation` cannot show it.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.gelu.default, torch.ops.aten.gelu_backward.default):
            return result + args[0] / 2 * _ERF_ERROR
        return result


def sensitivity(perturbed: Callable[[float], Tensor], precise: Tensor, rounding: float) -> Tensor:
    """Returns how far each element moves per unit of relative error.

    `perturbed` runs one trial with errors of the given size.
    """

    def slope(size: float) -> Tensor:
        return (perturbed(size) - precise).abs().nan_to_num(0, 0, 0) / size

    largest = float(precise.abs().nan_to_num(0, 0, 0).max())
    # A result that cancels to zero may move with the square of the error, so use an error of full size.
    if largest < _TINY_ERROR:
        return slope(rounding)
    slopes = slope(_TINY_ERROR)
    moderate = slopes < _STEEP_SLOPE * largest
    if moderate.all():
        return slopes
    # A steep slope stays as steep under a larger error. A jump does not, and it must not raise the allowed
    # error.
    return torch.where(moderate | (slope(16 * _TINY_ERROR) > slopes / 2), slopes, 0)


def _may_round(operator: Any, args: Sequence[Any]) -> bool:
    """Returns False for an operator whose result is exact, and so must not be perturbed."""
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    # The backward of a norm of infinite order looks for the element whose magnitude equals it.
    selects = any(isinstance(each, float) and math.isinf(each) for each in args)
    return not (
        is_view or selects or operator in (torch.ops.aten._unsafe_view.default, torch.ops.aten.abs.default)
    )


def _is_float64(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype in (torch.float64, torch.complex128)
        and value.layout == torch.strided
        and not value._is_zerotensor()
        and 0 not in value.stride()
    )


View = Callable[[CallRun], Tensors]
"""Picks the tensors of a run that are compared."""

_TRIALS = 15


class CpuReference:
    """Holds the CPU's runs of one call. Only the first is made at once; the others when they are needed."""

    def __init__(self, call: Call, backward: bool) -> None:
        self.call, self.backward = call, backward
        self.function = call.reference or call.function
        self._outputs = not backward or invariants.invariants_of(call) is not None
        self._perturbed: dict[tuple[int, float], CallRun | None] = {}
        state = torch.get_rng_state()
        self.first = self.run_on_cpu()
        self.is_random = not torch.equal(state, torch.get_rng_state())

    def run_on_cpu(self) -> CallRun:
        """Runs the call on the CPU at the tested dtype."""
        start = partial(run, self.call, self.function, backward=self.backward, outputs=self._outputs)
        try:
            return start(Placement())
        except RuntimeError as error:
            dtypes = [each.dtype.to_real() for each in self.call.tensors().values() if is_inexact(each)]
            if not (dtypes and contract.current().is_unsupported(error)):
                raise
        # The CPU has no kernel for this dtype, so use the float64 result, rounded once.
        done = start(Placement(float64=True))
        for tensors in (done.outputs, done.gradients):
            tensors.update(
                {name: each.to(at_precision(each.dtype, dtypes[0])) for name, each in tensors.items()}
            )
        done.upstream = [each.to(at_precision(each.dtype, dtypes[0])) for each in done.upstream]
        return done

    def run(self, function: Callable[..., object], placement: Placement) -> CallRun:
        """Runs `function` at `placement`, with the upstream gradients of the first run."""
        return run(
            self.call, function, placement, backward=self.backward, like=self.first, outputs=self._outputs
        )

    def results(self, done: CallRun) -> Tensors:
        return done.gradients if self.backward else done.outputs

    def compare(self, actual: CallRun, view: View) -> list[TensorComparison]:
        """Compares the tensors that `view` picks from the device's run with the CPU's."""
        on_device, on_cpu = view(actual), view(self.first)
        if on_device.keys() != on_cpu.keys():
            return [TensorComparison("results", "", (), layout_problems(on_device, on_cpu), ratio=torch.inf)]
        return [self._compare(view, name, on_device[name], on_cpu[name]) for name in on_cpu]

    def _compare(self, view: View, name: str, actual: Tensor, cpu: Tensor) -> TensorComparison:
        def by_rule(values: Tensor) -> TensorComparison:
            reference = partial(self._reference, view, name)
            return compare(name, values, cpu, reference, self._sensitivities(view, name), self.call.tolerance)

        comparison, widening = by_rule(actual), torch.zeros(())
        for valid_range in (partial(self._kinks, name, cpu), partial(self._erf_range, view, name, cpu)):
            if comparison.allowed is not None and (bounds := valid_range()):
                low, high = bounds
                actual = torch.where((low <= actual) & (actual <= high), cpu, actual)
                comparison, widening = by_rule(actual), widening + (high - low).nan_to_num(0)
        if comparison.allowed is None:
            return comparison
        return replace(comparison, allowed=comparison.allowed + widening)

    def _erf_range(self, view: View, name: str, cpu: Tensor) -> tuple[Tensor, Tensor] | None:
        """Returns the lowest and highest values that a valid error of erf inside gelu can give."""
        precise = self._reference(view, name)
        if self.call.tolerance or precise is None or cpu.dtype not in _BELOW_FLOAT64:
            return None
        shifted = view(self._inexact_erf_run).get(name) if self._inexact_erf_run else None
        if shifted is None or not (shifted.shape == precise.shape == cpu.shape) or shifted.equal(precise):
            return None
        distance = (shifted - precise).abs()
        return precise - distance, precise + distance

    @cached_property
    def _inexact_erf_run(self) -> CallRun | None:
        with _InexactErf():  # type: ignore[no-untyped-call]
            return self._try(Placement(float64=True))

    def _kinks(self, name: str, cpu: Tensor) -> tuple[Tensor, Tensor] | None:
        """Returns the lowest and highest valid values of a gradient at kinks, and NaN for other elements.

        At a kink, such as hardswish at -3, any value between the slopes of the two sides is valid. The inputs
        are scaled, not shifted, so kinks at zero and ties between inputs keep the value that torch defines.
        """
        if name not in self.first.gradients or cpu.is_complex():
            return None
        sides = [done.gradients.get(name) for done in self._one_sided_runs if done]
        slopes = [each for each in sides if each is not None and each.shape == cpu.shape]
        if len(slopes) < 2:
            return None
        low, high = torch.minimum(*slopes), torch.maximum(*slopes)
        margin = ROUNDINGS * rounding_unit(cpu.dtype) * torch.maximum(low.abs(), high.abs())
        jumps = (high - low > margin) & (low - margin <= cpu) & (cpu <= high + margin)
        if not jumps.any():
            return None
        return (low - margin).where(jumps, torch.nan), (high + margin).where(jumps, torch.nan)

    @cached_property
    def _one_sided_runs(self) -> list[CallRun | None]:
        """The call in float64 with its inputs a little smaller, and a little larger."""
        scalings = [partial(torch.mul, other=1 + step) for step in (-_TINY_ERROR, _TINY_ERROR)]
        return [self._try(Placement(float64=True, perturb=each)) for each in scalings]

    def _reference(self, view: View, name: str) -> Tensor | None:
        return view(self._float64_run).get(name) if self._float64_run else None

    def _sensitivities(self, view: View, name: str) -> Iterator[Tensor]:
        precise, dtype = self._reference(view, name), view(self.first)[name].dtype
        if precise is None:
            return
        # A gradient that passes through half-precision tensors is only as precise as they are.
        dtypes = [dtype]
        if self.backward:
            sources = [*self.call.tensors().values(), *self.first.upstream]
            dtypes += [each.dtype for each in sources if is_inexact(each)]
        coarsest = max(map(rounding_unit, dtypes))

        def perturbed(trial: int, size: float) -> Tensor:
            done = self._perturbed_run(trial, size)
            result = view(done).get(name, precise) if done else precise
            return result if result.shape == precise.shape else precise

        for trial in range(_TRIALS):
            yield sensitivity(partial(perturbed, trial), precise, coarsest) * coarsest / rounding_unit(dtype)

    def _perturbed_run(self, trial: int, size: float) -> CallRun | None:
        if (trial, size) not in self._perturbed:
            perturbation = Perturbation(trial, size)
            # Every third trial perturbs only the inputs. Perturbing each step breaks a backward pass that
            # finds the maximum by equality.
            with perturbation if trial % 3 else contextlib.nullcontext():
                self._perturbed[trial, size] = self._try(Placement(float64=True, perturb=perturbation))
        return self._perturbed[trial, size]

    @cached_property
    def _float64_run(self) -> CallRun | None:
        return self._try(Placement(float64=True))

    def _try(self, placement: Placement) -> CallRun | None:
        try:
            return self.run(self.function, placement)
        except Exception:  # The CPU's result at the tested dtype is then the only reference.
            return None


def at_precision(dtype: torch.dtype, real: torch.dtype | None) -> torch.dtype:
    """Returns the real or complex dtype with the precision of `real`. Other dtypes do not change."""
    if real is None or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    return real.to_complex() if dtype.is_complex else real


def layout_problems(actual: Tensors, cpu: Tensors) -> str:
    """Describes how the names, shapes or dtypes of two sets of tensors differ, or returns ""."""
    if actual.keys() != cpu.keys():
        return f"the device gives {list(actual)}, but the CPU gives {list(cpu)}"
    problems = ((name, layout_problem(actual[name], cpu[name])) for name in cpu)
    return "\n".join(f"{name}: {problem}" for name, problem in problems if problem)
