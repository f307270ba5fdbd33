"""Defines the differences between two runs, as `nightrig diff --json` prints them."""

from nightrig.values.base import FORMAT, Value
from nightrig.values.result import Change, Verdict, Worsening


class ChangedFailure(Value, frozen=True):
    """Describes a test that fails on both sides, in different ways."""

    id: str
    before: str
    after: str


class SlowerTest(Value, frozen=True):
    """Holds the seconds of a test that passes on both sides."""

    id: str
    before: float
    after: float


class SupportChange(Value, frozen=True):
    """Describes one cell of an operator support table that began or stopped to pass."""

    operator: str
    dtype: str
    check: str
    before: str
    after: str


class JobDiff(Value, frozen=True):
    """Lists the differences between two results of a job. A test may be in several lists."""

    id: str
    before: str
    """The id of the job on the first side. It is empty if that side has no such job."""
    verdict: Verdict
    """`fail` if the second side is worse, and `error` if it could not be judged."""
    worse: dict[str, Worsening] = {}
    """The tests that make the second side worse, each with the list below that says how."""
    problems: tuple[str, ...] = ()
    """What else makes it worse, or kept it from being judged."""
    broken: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    vanished: tuple[str, ...] = ()
    added: tuple[str, ...] = ()
    left_device: tuple[str, ...] = ()
    crashed: tuple[str, ...] = ()
    """Failures that became a crash or a hang."""
    changed: tuple[ChangedFailure, ...] = ()
    slower: tuple[SlowerTest, ...] = ()
    support_gained: tuple[SupportChange, ...] = ()
    support_lost: tuple[SupportChange, ...] = ()
    changes: tuple[Change, ...] = ()
    """What differs between the two locks, and their hosts' drivers."""
    notes: tuple[str, ...] = ()


class RunDiff(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    before: str
    after: str
    """The ids of the two runs."""
    verdict: Verdict
    notes: tuple[str, ...] = ()
    jobs: tuple[JobDiff, ...] = ()
