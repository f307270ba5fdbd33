"""Defines what the store remembers of one job in one run: `history/<job id>/<run id>.json`."""

from nightrig.values.base import FORMAT, Value
from nightrig.values.events import Table
from nightrig.values.explanation import Explanation
from nightrig.values.lock import Lock
from nightrig.values.result import FirstBad, Night, Outcome, Verdict


class SeenCause(Value, frozen=True):
    """Holds the latest unbroken series of nights on which a job had one cause."""

    first: str
    last: str
    """The first and the last run of the series."""
    culprit: str = ""
    bisect_notes: tuple[str, ...] = ()


class Record(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    run: str
    job: str
    verdict: Verdict
    complete: bool
    """The whole suite was run, so a test that is absent really did not exist."""
    torch: str = ""
    driver: str = ""
    toolkit: str = ""
    executed: int = 0
    expected: int = 0
    """A later night's `executed` is compared with this. A sharp drop does not lower it."""
    lock: Lock | None = None
    since: dict[str, str] = {}
    """For each test that was already failing, the first run of its series."""
    tables: tuple[Table, ...] = ()
    tests: dict[Outcome, dict[str, float]] = {}
    """By outcome, each test's seconds. Tests that were not run are left out."""
    tries: int = 1
    """How many tries of the run this record covers. Each try is stored alone, and joined when it is read."""
    explanations: tuple[Explanation, ...] = ()
    causes: dict[str, SeenCause] | None = None
    """By the id of each cause. None in a record of the first release."""
    first_bad: dict[str, FirstBad] = {}
    """The first bad nights of those causes, by run."""

    @property
    def facts(self) -> dict[str, str]:
        """Returns the versions that belong to the host, and so are in no lock."""
        return {"driver": self.driver, "toolkit": self.toolkit}

    def outcome(self, test: str) -> Outcome | None:
        return next((outcome for outcome, tests in self.tests.items() if test in tests), None)


class HistorySummary(Value, frozen=True, kw_only=True):
    """Holds all that the judge needs from a job's earlier nights. It is stored with the run."""

    format: int = FORMAT
    previous: Record | None = None
    """The last complete night, or else the last night. None if the job has no history."""
    since: dict[str, str] = {}
    """For each test that failed when it last ran, the first run of its series of failures."""
    trend: tuple[Night, ...] = ()
    expected: int = 0
    """How many tests this definition of the suite executed before any sharp drop; 0 if unknown."""
    causes: dict[str, SeenCause] = {}
    """By the id of each cause that these nights had."""
    first_bad: dict[str, FirstBad] = {}
    """The nights on which these causes and the failures in `since` began, by run."""
