"""The results of checking a call. This module does not import torch."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


class ParityStatus(Enum):
    """The outcomes of a check, from the least severe to the most."""

    INCOMPARABLE = "not comparable"
    PASSED = "passed"
    UNSUPPORTED = "unsupported"
    ERROR = "error"
    WRONG = "wrong"

    @property
    def severity(self) -> int:
        return list(ParityStatus).index(self)


class Reason(Enum):
    """Why a call is not comparable. Code reads this; the result's message is only for people."""

    CPU_REJECTS = auto()
    NO_GRADIENT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class TensorComparison:
    """How one tensor compares with its reference. The figures are 0 if it equals the CPU's exactly."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    problem: str = ""
    """What is wrong with the tensor, or empty if it is right."""
    error: float = 0.0
    """The device's largest distance from the reference."""
    cpu_error: float = 0.0
    """The CPU's largest distance from the reference, at the tested dtype."""
    ratio: float = 0.0
    """The worst element's error divided by its allowed error. A value above 1 is wrong."""
    wrong_elements: int = 0
    expected: "Tensor | None" = field(default=None, repr=False, compare=False)
    allowed: "Tensor | None" = field(default=None, repr=False, compare=False)
    """The allowed error of each element. It and `expected` are kept only for a wrong tensor's reproducer."""


@dataclass(frozen=True)
class ParityResult:
    """The result of one call, forward or backward."""

    status: ParityStatus
    message: str = ""
    comparisons: tuple[TensorComparison, ...] = ()
    fallbacks: tuple[str, ...] = ()
    """What the backend ran on the CPU: the names of operators, or its own warnings."""

    reason: Reason | None = None
    """Set only when the status is INCOMPARABLE."""

    @property
    def failed(self) -> bool:
        return self.status in (ParityStatus.WRONG, ParityStatus.ERROR)

    @classmethod
    def of(cls, comparisons: list[TensorComparison]) -> "ParityResult":
        problems = [f"{each.name}: {each.problem}" for each in comparisons if each.problem]
        return cls(
            ParityStatus.WRONG if problems else ParityStatus.PASSED, "\n".join(problems), tuple(comparisons)
        )

    @classmethod
    def incomparable(cls, message: str, reason: Reason = Reason.OTHER) -> "ParityResult":
        return cls(ParityStatus.INCOMPARABLE, message, reason=reason)
