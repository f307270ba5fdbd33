"""What a check finds."""

from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class Status(Enum):
    """In rising order of concern."""

    INCOMPARABLE = "not comparable"
    PASSED = "passed"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    WRONG = "wrong"

    @property
    def concern(self) -> int:
        return list(Status).index(self)


@dataclass(frozen=True)
class Comparison:
    """One tensor beside its reference. The figures are 0 where the device gave the CPU's very result."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    problem: str = ""
    """Empty if the tensor is right."""
    error: float = 0.0
    """The device's largest distance from the reference."""
    cpu_error: float = 0.0
    """The same for the CPU, at the tested dtype."""
    ratio: float = 0.0
    """The worst element's error over its allowance. Above 1 is wrong."""
    wrong_elements: int = 0
    expected: "Tensor | None" = field(default=None, repr=False, compare=False)
    allowed: "Tensor | None" = field(default=None, repr=False, compare=False)
    """With `expected`, kept only for a wrong tensor: what a reproducer holds the device to."""


@dataclass(frozen=True)
class Finding:
    """The result of one call, forward or backward."""

    status: Status
    message: str = ""
    comparisons: tuple[Comparison, ...] = ()
    fallbacks: tuple[str, ...] = ()
    """The backend's own warnings that it ran something on the CPU."""

    @property
    def failed(self) -> bool:
        return self.status in (Status.WRONG, Status.ERROR)

    @classmethod
    def of(cls, comparisons: list[Comparison]) -> "Finding":
        problems = [f"{each.name}: {each.problem}" for each in comparisons if each.problem]
        return cls(Status.WRONG if problems else Status.PASSED, "\n".join(problems), tuple(comparisons))
