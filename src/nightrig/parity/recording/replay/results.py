"""What a replay is asked to do, and what it finds for each call."""

from dataclasses import dataclass
from pathlib import Path

from nightrig.parity.findings import Status

PASSED = Status.PASSED.value
INCOMPARABLE = Status.INCOMPARABLE.value
CRASHED = "crashed"
TIMEOUT = "timeout"
SKIPPED = "skipped"
NOT_RUN = "not run"
FAILURES = (Status.WRONG.value, Status.ERROR.value, Status.UNSUPPORTED.value, CRASHED, TIMEOUT)
STATUSES = (PASSED, *FAILURES, INCOMPARABLE, SKIPPED, NOT_RUN)


@dataclass(frozen=True)
class Settings:
    device: str
    out: Path
    timeout: float = 600.0
    tolerance: tuple[float, float] | None = None
    """rtol and atol, in place of the comparison rule."""


@dataclass(frozen=True)
class Result:
    status: str
    message: str = ""
    chip: str = ""
    details: tuple[tuple[str, ...], ...] = ()
    """A row for each compared tensor."""
    fallbacks: tuple[str, ...] = ()
