"""`@autotest` runs plain torch code with random arguments on the CPU and on the device.

The generators here describe those arguments. Hypothesis makes every random choice, so that it can repeat a
failing example and shrink it.
"""

import bisect
import contextlib
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hypothesis
import pytest
import torch
from hypothesis import strategies
from torch import Tensor

from nightrig.parity import backend, modes, settings
from nightrig.parity.calls import Call
from nightrig.parity.checking import check_call
from nightrig.parity.crashes import crash_script
from nightrig.parity.fallbacks import note_fallbacks
from nightrig.parity.findings import ParityStatus, Reason
from nightrig.parity.reproducer import CheckedCall
from nightrig.parity.rule import Tolerance, dtype_name, widest

_ABSENT = object()
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class InvalidExample(Exception):
    """The drawn values do not make a valid argument, so another example is drawn."""


class Example:
    """One set of argument values. A generator that is used twice gives the same value both times."""

    def __init__(self, draw: Callable[[strategies.SearchStrategy[Any]], Any], dtype: torch.dtype) -> None:
        self.draw, self.dtype = draw, dtype
        self._values: dict[Generator, Any] = {}
        self._fractions_drawn = 0

    def value(self, given: Any) -> Any:
        """Returns `given` with each generator replaced by its value, and each `nothing()` left out."""
        if isinstance(given, Generator):
            if given not in self._values:
                self._values[given] = given.make(self)
            return self._values[given]
        if type(given) in (list, tuple):
            return type(given)(each for each in map(self.value, given) if each is not _ABSENT)
        if isinstance(given, dict):
            values = {key: self.value(each) for key, each in given.items()}
            return {key: each for key, each in values.items() if each is not _ABSENT}
        return given

    def seed(self) -> int:
        return int(self.draw(strategies.integers(0, 2**16)))

    def fraction(self) -> float:
        """Draws a number that is uniform in [0, 1) and shrinks to 0.

        Hypothesis prefers small integers, and often repeats one within an example. Multiplying by an
        irrational number, another for each draw, spreads them over the range and keeps the choices
        independent.
        """
        self._fractions_drawn += 1
        return float(self.seed() * _GOLDEN_RATIO * self._fractions_drawn**0.5 % 1)


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., "Generator"]:
    """Returns a method of `Generator` that applies `function` to the values of its operands."""

    def method(*operands: Any) -> "Generator":
        def make(example: Example) -> Any:
            values = [example.value(each) for each in (operands[::-1] if reflected else operands)]
            if any(each is _ABSENT for each in values):
                return _ABSENT
            try:
                return function(*values)
            except ZeroDivisionError as error:
                raise InvalidExample(f"ZeroDivisionError: {error}") from error

        return Generator(make)

    return method


class Generator:
    """Describes a random argument. Generators combine with `|` and with arithmetic operators."""

    def __init__(self, make: Callable[[Example], Any], choices: Sequence[Any] = ()) -> None:
        self.make = make
        self._choices = choices or (self,)

    def __or__(self, other: Any) -> "Generator":
        return _equal_odds(self, other)

    def __ror__(self, other: Any) -> "Generator":
        return _equal_odds(other, self)

    def __bool__(self) -> bool:
        raise TypeError("a generator has no value yet; pass it to the test as an argument, and branch there")

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __neg__ = _arithmetic(operator.neg)


def _equal_odds(*operands: Any) -> Generator:
    """Implements `|`, so that each choice in `a | b | c` has the same odds.

    If `a | b` is also used elsewhere, it has the same value in both places.
    """
    groups = [operand._choices if isinstance(operand, Generator) else (operand,) for operand in operands]
    either = oneof(*operands, weights=[len(group) for group in groups])
    return Generator(either.make, [each for group in groups for each in group])


def constant(value: Any) -> Generator:
    """Always gives `value`. Use it to start a choice, as in `constant("mean") | "sum"`."""
    return Generator(lambda example: example.value(value))


def nothing() -> Generator:
    """Leaves the argument out, so that its default applies."""
    return Generator(lambda example: _ABSENT)


def integer(low: Any, high: Any) -> Generator:
    """Gives an integer from `low` to `high`, both included."""
    return Generator(lambda example: example.draw(strategies.integers(*_bounds(example, low, high))))


def real(low: Any, high: Any) -> Generator:
    """Gives a float from `low` to `high`.

    It avoids Hypothesis's floats, which are often values such as 1e-300 that float32 cannot hold.
    """

    def make(example: Example) -> float:
        least, most = _bounds(example, low, high)
        return float(least + (most - least) * example.fraction())

    return Generator(make)


def _bounds(example: Example, *bounds: Any) -> tuple[Any, Any]:
    low, high = example.value(bounds)
    if low > high:
        raise InvalidExample(f"there is no number from {low} to {high}")
    return low, high


def oneof(*choices: Any, weights: Sequence[float] | None = None) -> Generator:
    """Gives one of the values or generators, with odds in proportion to `weights`.

    It shrinks to the first.
    """
    odds = [1.0] * len(choices) if weights is None else list(weights)
    if len(odds) != len(choices) or min(odds, default=0) < 0 or not sum(odds):
        raise ValueError(
            "oneof needs at least one choice, and one weight for each choice. No weight may be negative, "
            "and at least one must be above 0."
        )
    limits = list(itertools.accumulate(odds))
    return Generator(
        lambda example: example.value(choices[bisect.bisect(limits, limits[-1] * example.fraction())])
    )


def tensor(
    *shape: Any, low: Any = -1, high: Any = 1, dtype: Any = None, requires_grad: bool = True
) -> Generator:
    """Gives a tensor of uniform values from `low` to `high`, in the test's dtype unless one is given.

    A size of `nothing()` leaves its dimension out. For integers, `high` is included.
    """

    def make(example: Example) -> Tensor:
        sizes = example.value(shape)
        if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)):
            sizes = sizes[0]
        least, most = _bounds(example, low, high)
        kind = example.dtype if dtype is None else example.value(dtype)
        random = torch.Generator().manual_seed(example.seed())
        if min(sizes, default=0) < 0:
            raise InvalidExample(f"there is no tensor of shape {list(sizes)}")
        if kind == torch.bool:
            return torch.rand(sizes, generator=random) < 0.5
        if not (kind.is_floating_point or kind.is_complex):
            return torch.randint(least, most + 1, sizes, generator=random).to(kind)
        values = torch.empty(sizes, dtype=widest(kind)).uniform_(least, most, generator=random)
        return values.to(kind).requires_grad_(requires_grad)

    return Generator(make)


def module(build: Callable[..., torch.nn.Module], /, *args: Any, **kwargs: Any) -> Generator:
    """Gives `build(*args, **kwargs)`. It is built once, so the CPU and the device get the same weights."""

    def make(example: Example) -> torch.nn.Module:
        positional, named, seed = example.value(args), example.value(kwargs), example.seed()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            try:
                built = build(*positional, **named)
            except Exception as error:
                raise InvalidExample(f"{type(error).__name__}: {error}") from error
            # Move all-one scales and all-zero biases, or a kernel that ignores them would pass.
            for each in (*built.parameters(), *built.buffers()):
                if each.is_floating_point() and each.ndim == 1 and ((each == 0).all() or (each == 1).all()):
                    each += torch.rand_like(each) / 2
        return built.to(example.dtype)

    return Generator(make)


_COMPILED_EXAMPLES = 3
"""The most examples for a compiled test. It is small because each example is compiled again."""


def autotest(
    *,
    examples: int = 20,
    dtypes: Sequence[torch.dtype] = (torch.float32,),
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **arguments: Any,
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Makes pytest tests of a function: one for each dtype, direction and mode.

    The other keywords are the function's arguments, as generators or plain values. What it returns is
    compared, as are the buffers that it changes and the gradients of its tensors and parameters.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., None]:
        inspect.signature(function).bind_partial(**arguments)
        name = function.__name__.removeprefix("test_")
        call = Call(name, function, reference=reference, tolerance=Tolerance.given(rtol, atol))

        def test(dtype: torch.dtype, check: str, mode: str) -> None:
            __tracebackhide__ = True
            count = examples if mode == modes.EAGER else min(examples, _COMPILED_EXAMPLES)
            with backend.cpu_side():
                _Search(call, arguments, dtype, check == "backward", mode).run(count)

        cases = [
            pytest.param(dtype, check, mode, id=f"{dtype_name(dtype)}-{check}-{mode}")
            for dtype in dtypes
            for check in ("forward", "backward")
            for mode in modes.selected()
        ]
        test.__dict__.update(function.__dict__)
        pytest.mark.parametrize(("dtype", "check", "mode"), cases)(test)
        # With functools.wraps, pytest would treat the function's parameters as fixtures.
        for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(test, attribute, getattr(function, attribute))
        return test

    return decorate


class _Mismatch(Exception):
    """Tells Hypothesis that an example failed, so that it starts to shrink it."""


@dataclass
class _Search:
    """Looks for arguments on which the device differs from the CPU, for one dtype, direction and mode."""

    call: Call
    arguments: Mapping[str, Any]
    dtype: torch.dtype
    backward: bool
    mode: str
    passed: int = 0
    skip_reason: str = ""
    rejection: str = ""
    smallest_failure: CheckedCall | None = None

    @property
    def title(self) -> str:
        """The function's name with its module's, such as `test_modules.conv2d`."""
        return f"{self.call.function.__module__.rpartition('.')[2]}.{self.call.name}"

    def run(self, examples: int) -> None:
        """Tries up to `examples` examples, then passes, fails or skips the current test."""
        __tracebackhide__ = True
        device = settings.device()
        check = "backward" if self.backward else "forward"
        label = f"{self.title}-{dtype_name(self.dtype)}-{check}-{self.mode}"
        torch.manual_seed(settings.seed(label))

        phases = [hypothesis.Phase.generate]
        if self.mode == modes.EAGER:  # Shrinking would compile the function again for every step.
            phases.append(hypothesis.Phase.shrink)

        @hypothesis.seed(settings.seed(self.call.name))
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=phases,
        )
        @hypothesis.given(hypothesis.strategies.data())
        def search(data: hypothesis.strategies.DataObject) -> None:
            self._try(Example(data.draw, self.dtype), device, save_evidence)

        with (
            crash_script(label, device, self.mode) as save_evidence,
            contextlib.suppress(_Mismatch, hypothesis.errors.Unsatisfiable, hypothesis.errors.Flaky),
        ):
            search()
        if self.smallest_failure:
            pytest.fail(self.smallest_failure.explain(label), pytrace=False)
        if not self.passed and self.skip_reason:
            pytest.skip(f"not comparable: {self.skip_reason}")
        if not self.passed:
            pytest.fail(
                f"no valid example was found; the last was rejected because: {self.rejection}", pytrace=False
            )

    def _try(self, example: Example, device: str, save_evidence: Callable[[Call, bool], object]) -> None:
        try:
            call = replace(self.call, kwargs=example.value(dict(self.arguments)))
        except InvalidExample as error:
            self.rejection = str(error)
            hypothesis.reject()
        save_evidence(call, self.backward)
        with _no_new_parameters():
            finding = check_call(call, device, backward=self.backward, mode=self.mode)
        note_fallbacks(self.title, finding.fallbacks)
        if finding.status is ParityStatus.PASSED and not finding.comparisons:
            pytest.fail("nothing was compared: return the tensors to compare", pytrace=False)
        elif finding.status is ParityStatus.PASSED:
            self.passed += 1
        elif finding.reason is Reason.CPU_REJECTS:
            self.rejection = finding.message
            hypothesis.reject()
        elif finding.status is ParityStatus.INCOMPARABLE:
            self.skip_reason = finding.message
        else:
            self.smallest_failure = CheckedCall(call, finding, device, self.backward, self.mode)
            raise _Mismatch


@contextlib.contextmanager
def _no_new_parameters() -> Iterator[None]:
    """Fails the test if its body creates a module, whose weights would differ between the devices."""
    made: list[str] = []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda owner, name, parameter: made.append(type(owner).__name__)
    )
    with hook:
        yield
    if made:
        pytest.fail(f"pass the {made[0]} to the test as an argument: module({made[0]}, ...)", pytrace=False)
