"""Defines what the store's site keeps of each run, and what its page shows."""

from datetime import timedelta
from typing import Literal

from nightrig.values.base import FORMAT, Value
from nightrig.values.causes import JobSummary, NightSummary
from nightrig.values.result import Cause, Verdict

OLD_NIGHT = timedelta(hours=36)
"""When a job's last night began this long ago, the next one is overdue."""

RunKind = Literal["night", "selection", "stopped", "partial", "gate", "experiment", "imported", "unreadable"]
"""A selection chose its jobs with `--only`, `--suite` or `--torch`. An imported run has only JUnit files.

A stopped run would have been a night or a selection, but a cancel, `--budget` or `--fail-fast` ended it.
"""


def folder_order(folder: str) -> tuple[str, int, str]:
    """Returns a key that sorts the folders of runs by time, and the tries of one run by their number."""
    return folder.partition("-try")[0], len(folder), folder


class ListedRun(Value, frozen=True, kw_only=True):
    """Holds the little that the site needs of every run in the store, however old it is."""

    folder: str
    """The run's id, with `-try2` or the like for a further try."""
    id: str
    started: str
    """ISO 8601, in UTC."""
    kind: RunKind
    verdict: Verdict | None = None
    """None for an old run whose `run.json` was never read."""
    page: str = "report.html"
    """The file of the run that the site links to."""
    matrix: str = ""
    jobs: dict[str, tuple[str, str]] = {}
    """The device and the suite of each job, by its id."""

    @property
    def order(self) -> tuple[str, int, str]:
        return folder_order(self.folder)


class NotableTests(Value, frozen=True, kw_only=True, omit_defaults=True):
    """Holds the tests of one job in one run that may be among the flakiest or the slowest."""

    flaky: tuple[str, ...] = ()
    began_failing: tuple[str, ...] | None = ()
    """The tests that fail, and did not before. None if there are too many for a flake."""
    not_recovered: tuple[str, ...] | None = None
    """The tests that began failing in the previous run and did not pass now. None if that is not known."""
    previous: str = ""
    changed: bool = False
    """Whether the lock or the host differs from that of the previous run."""
    slowest: dict[str, float] = {}


class SiteEntry(Value, frozen=True, kw_only=True):
    """Is stored as `site/runs/<folder>.json`."""

    format: int = FORMAT
    run: ListedRun
    summary: NightSummary | None = None
    tests: dict[str, NotableTests] = {}
    """By job."""


class JobNight(Value, frozen=True):
    """Holds the result of one job on one night."""

    run: ListedRun
    job: JobSummary


class Flakiness(Value, frozen=True, kw_only=True):
    """Says how often one test of a job was flaky in the last nights."""

    test: str
    job: str
    retried: int
    """On how many nights it failed, and passed when it ran again."""
    lone_failures: int
    """How many times it failed for one night only."""
    nights: int
    """On how many nights its job ran."""
    last: ListedRun
    """The last run in which it did one of these."""


class SlowTest(Value, frozen=True, kw_only=True):
    """Holds the time of one test on the last night of its job."""

    test: str
    job: str
    seconds: float
    run: ListedRun


class Overview(Value, frozen=True, kw_only=True):
    """Holds all that `index.html` and `latest.json` say."""

    verdict: Verdict
    """Of the current jobs together."""
    current: dict[str, JobNight]
    """The last night of each job that is still in its matrix."""
    nights: tuple[dict[str, JobNight], ...]
    """The last nights, oldest first, each with its jobs."""
    causes: tuple[Cause, ...]
    flakiest: tuple[Flakiness, ...]
    slowest: tuple[SlowTest, ...]
    runs: tuple[ListedRun, ...]
    """Every run that has a report, newest first."""
    names: dict[str, str]
    """The folder of each named run, by name."""

    @property
    def newest(self) -> ListedRun | None:
        """Returns the newest night."""
        return max((each.run for each in self.current.values()), key=lambda run: run.order, default=None)
