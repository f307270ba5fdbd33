"""Random arguments for `autotest`. Hypothesis makes each choice, so that it can shrink and replay them."""

import bisect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from hypothesis import strategies
from torch import Tensor

from nightrig.parity.rule import widest

_ABSENT = object()
_GOLDEN = (5**0.5 - 1) / 2


class Rejected(Exception):
    """The drawn values make no valid argument."""


class Example:
    """One set of values. A generator that is used twice gives the same value both times."""

    def __init__(self, draw: Callable[[strategies.SearchStrategy[Any]], Any], dtype: torch.dtype) -> None:
        self.draw, self.dtype = draw, dtype
        self._values: dict[Generator, Any] = {}

    def value(self, given: Any) -> Any:
        """`given`, with the generators in it replaced by their values and `nothing()` left out."""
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

    def share(self) -> float:
        """Even over [0, 1), and shrinking to 0. Hypothesis favours small numbers, which this scatters."""
        return float(self.seed() * _GOLDEN % 1)


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., "Generator"]:
    def method(*operands: Any) -> "Generator":
        def make(example: Example) -> Any:
            values = [example.value(each) for each in (operands[::-1] if reflected else operands)]
            if any(each is _ABSENT for each in values):
                return _ABSENT
            try:
                return function(*values)
            except ZeroDivisionError as error:
                raise Rejected(f"ZeroDivisionError: {error}") from error

        return Generator(make)

    return method


class Generator:
    def __init__(self, make: Callable[[Example], Any], choices: Sequence[Any] = ()) -> None:
        self.make = make
        self._choices = choices or (self,)

    def __or__(self, other: Any) -> "Generator":
        return _evenly(self, other)

    def __ror__(self, other: Any) -> "Generator":
        return _evenly(other, self)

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


def _evenly(*sides: Any) -> Generator:
    """`a | b | c` is one choice of three. `(a | b)` stays one value wherever else it is used."""
    groups = [side._choices if isinstance(side, Generator) else (side,) for side in sides]
    either = oneof(*sides, weights=[len(group) for group in groups])
    return Generator(either.make, [each for group in groups for each in group])


def constant(value: Any) -> Generator:
    """Needed only to start a choice, as in `constant("mean") | "sum"`."""
    return Generator(lambda example: example.value(value))


def nothing() -> Generator:
    """Leaves the argument out, so that its default applies."""
    return Generator(lambda example: _ABSENT)


def integer(low: Any, high: Any) -> Generator:
    """From `low` to `high`, both included."""
    return Generator(lambda example: example.draw(strategies.integers(*_bounds(example, low, high))))


def real(low: Any, high: Any) -> Generator:
    """A float from `low` to `high`. Hypothesis's own favour values like 1e-300, which float32 cannot hold."""

    def make(example: Example) -> float:
        least, most = _bounds(example, low, high)
        return float(least + (most - least) * example.share())

    return Generator(make)


def _bounds(example: Example, *bounds: Any) -> tuple[Any, Any]:
    low, high = example.value(bounds)
    if low > high:
        raise Rejected(f"there is no number from {low} to {high}")
    return low, high


def oneof(*choices: Any, weights: Sequence[float] | None = None) -> Generator:
    """One of some values or generators, with odds in proportion to `weights`. It shrinks to the first."""
    odds = [1.0] * len(choices) if weights is None else list(weights)
    if len(odds) != len(choices) or min(odds, default=0) < 0 or not sum(odds):
        raise ValueError("oneof needs at least one choice, and for each a weight of 0 or more, not all 0")
    limits = list(itertools.accumulate(odds))
    return Generator(
        lambda example: example.value(choices[bisect.bisect(limits, limits[-1] * example.share())])
    )


def tensor(
    *shape: Any, low: Any = -1, high: Any = 1, dtype: Any = None, requires_grad: bool = True
) -> Generator:
    """Uniform values from `low` to `high`, in the test's dtype unless one is given.

    A size of `nothing()` leaves its dimension out. Integers include `high`.
    """

    def make(example: Example) -> Tensor:
        sizes = example.value(shape)
        if len(sizes) == 1 and isinstance(sizes[0], (list, tuple)):
            sizes = sizes[0]
        least, most = _bounds(example, low, high)
        kind = example.dtype if dtype is None else example.value(dtype)
        random = torch.Generator().manual_seed(example.seed())
        if min(sizes, default=0) < 0:
            raise Rejected(f"there is no tensor of shape {list(sizes)}")
        if kind == torch.bool:
            return torch.rand(sizes, generator=random) < 0.5
        if not (kind.is_floating_point or kind.is_complex):
            return torch.randint(least, most + 1, sizes, generator=random).to(kind)
        values = torch.empty(sizes, dtype=widest(kind)).uniform_(least, most, generator=random)
        return values.to(kind).requires_grad_(requires_grad)

    return Generator(make)


def module(build: Callable[..., torch.nn.Module], /, *args: Any, **kwargs: Any) -> Generator:
    """`build(*args, **kwargs)`, made once, so that both sides start from the same weights and buffers."""

    def make(example: Example) -> torch.nn.Module:
        positional, named, seed = example.value(args), example.value(kwargs), example.seed()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            try:
                built = build(*positional, **named)
            except Exception as error:
                raise Rejected(f"{type(error).__name__}: {error}") from error
            # A kernel that ignored a scale of ones or a bias of zeros would pass.
            for each in (*built.parameters(), *built.buffers()):
                if each.is_floating_point() and each.ndim == 1 and ((each == 0).all() or (each == 1).all()):
                    each += torch.rand_like(each) / 2
        return built.to(example.dtype)

    return Generator(make)
