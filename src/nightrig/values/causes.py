"""Defines the small summary that the store keeps of a night, and how two nights differ."""

from nightrig.values.base import FORMAT, Value
from nightrig.values.job import Axes
from nightrig.values.result import Cause, Verdict


class JobSummary(Value, frozen=True, kw_only=True):
    """Holds one job's result without its tests."""

    id: str
    axes: Axes
    verdict: Verdict
    counts: dict[str, int] = {}
    torch: str = ""
    answered: bool
    """The whole suite ran, so a cause that is absent is really gone."""
    problem: str = ""
    """Why the job gave no answer, or why it is not green apart from its failed tests."""
    simulated: bool = False
    causes: dict[str, int] = {}
    """The id of each cause in this job, with how many of its failures are new."""


class NightSummary(Value, frozen=True, kw_only=True):
    """Holds what the site and the message need of a run."""

    format: int = FORMAT
    id: str
    location: str = ""
    started: str = ""
    """ISO 8601, in UTC."""
    verdict: Verdict
    counts: dict[str, int] = {}
    jobs: tuple[JobSummary, ...] = ()
    causes: tuple[Cause, ...] = ()


class NightChanges(Value, frozen=True, kw_only=True):
    """Says how a night differs from the nights before it. It is false if nothing changed."""

    new: tuple[Cause, ...] = ()
    """The causes that have new failures, and had none before."""
    spread: tuple[Cause, ...] = ()
    """The causes that had new failures before, and now have more of them in some job."""
    fixed: tuple[Cause, ...] = ()
    """The causes that no longer occur in tonight's jobs, as they were last seen in those."""
    gone: tuple[Cause, ...] = ()
    """The causes that no longer occur, although their test has not passed."""
    troubled: tuple[JobSummary, ...] = ()
    """The jobs that have a `problem`, and did not have one of this kind when they last ran."""
    recovered: tuple[JobSummary, ...] = ()
    """The jobs that had a `problem`, and have none now."""

    def __bool__(self) -> bool:
        return bool(self.new or self.spread or self.fixed or self.gone or self.troubled or self.recovered)
