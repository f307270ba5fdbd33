"""Defines judged results. A `RunResult` is stored as `run.json`."""

from typing import Literal

import msgspec

from nightrig.values.base import FORMAT, Value
from nightrig.values.events import Crash, Result, Table, TryOutcome
from nightrig.values.explanation import Explanation
from nightrig.values.job import Axes

Outcome = TryOutcome | Literal["flaky"]
Verdict = Literal["pass", "fail", "error"]
Status = Literal["", "new", "known", "fixed", "flaky"]
Worsening = Literal["broken", "skipped", "vanished", "left_device", "crashed"]
Category = Literal["environment", "device", "numerics", "crash", "timeout", "unknown"]

FAILING: frozenset[Outcome] = frozenset({"failed", "error", "crashed", "timeout", "not_run"})
"""These fail a job unless its baseline knows them."""

PASSING: frozenset[Outcome] = frozenset({"passed", "xpassed"})

CHECK_PREFIX = "nightrig::"
"""Starts the id of a failed set-up check."""


class TestResult(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    __test__ = False

    id: str
    outcome: Outcome
    message: str
    duration: float = 0
    status: Status = ""
    detail: str = ""
    output: str = ""
    crash: str = ""
    reason: str = ""
    """The baseline's reason and link, for a known or fixed failure."""
    since: str = ""
    """The first run of the unbroken series in which it has failed, if history has one."""
    earlier: tuple[Result, ...] = ()
    """The tries before the last."""
    used_device: bool | None = None
    """Whether the test worked on the device. None, and absent from JSON, where that cannot be observed."""
    was: str = ""
    """The failure that the baseline recorded, if the test now fails in another way."""
    ran: bool = True
    """False for an outcome that was decided without running the test, as by `xfail(run=False)`."""
    teardown: str = ""
    """The error that the test's teardown raised."""


class Change(Value, frozen=True):
    """Holds one difference between two locks, or between their hosts."""

    name: str
    before: str
    after: str


class FirstBad(Value, frozen=True):
    """Describes the night on which a cause began in a job."""

    run: str
    date: str
    """YYYY-MM-DD, in UTC. Empty if it is not known, like `torch`."""
    torch: str = ""
    changes: tuple[Change, ...] = ()
    """What changed from `previous` to this night."""
    previous: str = ""
    """The job's last complete run before it. Empty if none is known."""


class Group(Value, frozen=True):
    """Lists failures that have one cause."""

    category: Category
    tests: tuple[str, ...]
    signature: str = ""
    cause: str = ""
    """The name of the triage rule, such as `missing library`."""
    hint: str = ""
    new: int = 0
    """How many of the tests are new failures. They come first."""
    control: Literal["", "fails on CPU too", "only on the device"] = ""
    culprit: str = ""
    """What bisecting found. It names the tests for which that was proved, unless it was for all."""
    bisect_notes: tuple[str, ...] = ()
    """What limits that answer, or why there is none."""
    id: str = ""
    """The id of the cause. It depends only on the signature, so it is the same in every job and night."""
    first_bad: FirstBad | None = None
    """The first night of the unbroken series in which the job had this cause. None without history."""
    new_first_bad: FirstBad | None = None
    """The first bad night of the new failures, if they began later than the known ones."""


class Night(Value, frozen=True):
    """Holds one point of a job's trend."""

    run: str
    verdict: Verdict
    torch: str
    executed: int
    failing: int
    flaky: int = 0
    tries: int = 1
    """How many times the job ran in this run, as after "Re-run failed jobs" on GitHub."""


class Comparison(Value, frozen=True):
    """Compares a job with its previous run."""

    previous: str
    changes: tuple[Change, ...] = ()
    vanished: tuple[str, ...] = ()
    newly_skipped: tuple[str, ...] = ()
    trend: tuple[Night, ...] = ()
    """Earlier nights, oldest first."""
    expected: int = 0
    """How many tests this definition of the suite executed before any sharp drop; 0 if unknown."""


class Coverage(Value, frozen=True):
    """Says how much of its suite a job covered, if `-k`, `--budget` or `--fail-fast` left tests out."""

    covered: int
    """How many tests have a result. A command counts as one test, whatever cases it reports."""
    total: int
    """How many tests the suite selects; 0 if the job was stopped before it had collected them."""
    keywords: str = ""
    stopped_by: str = ""
    """`budget` or `fail-fast`."""
    left_out: tuple[str, ...] = ()
    """The ids that were collected and not run. They are not among the job's `tests`."""


class JobResult(Value, frozen=True):
    id: str
    axes: Axes
    verdict: Verdict
    counts: dict[str, int] = {}
    """By outcome; only those that occur."""
    passed_on_device: int | None = None
    """How many of the passed tests worked on the device. None where that cannot be observed."""
    reasons: tuple[str, ...] = ()
    """Why the job is not green, other than its failed tests."""
    notes: tuple[str, ...] = ()
    torch: str = ""
    simulated: bool = False
    duration: float = 0
    facts: dict[str, str] = {}
    groups: tuple[Group, ...] = ()
    crashes: tuple[Crash, ...] = ()
    tables: tuple[Table, ...] = ()
    comparison: Comparison | None = None
    reproducible: bool = True
    """False for a job with no lock: another tool's JUnit file, or a job that did not resolve."""
    interrupted: bool = False
    """Some tests did not run because of a cancel, an infrastructure error or a missing shard."""
    partial: bool = False
    """Only some of the suite was asked for: one machine's share, chosen tests, or the disabled ones."""
    worse: dict[str, Worsening] = {}
    """In a run with `--against`: the tests that the change is blamed for, each with how it got worse."""
    explanations: tuple[Explanation, ...] = ()
    """Why some of the tests fail. They are added after the verdict, and never change it."""
    coverage: Coverage | None = None
    tests: tuple[TestResult, ...] = ()


class Cause(Value, frozen=True, kw_only=True):
    """Holds one cause of failures, in all jobs of a run that have it."""

    id: str
    title: str
    """The failures' signature. It comes from a test, so it must be escaped wherever it is shown."""
    category: Category
    jobs: tuple[str, ...]
    tests: int
    """How many results fail in this way. A test counts once for each job."""
    new: int = 0
    """How many of them no baseline knows."""
    first_bad: FirstBad | None = None
    """The earliest first bad night among the jobs. New failures count before known ones."""
    operators: tuple[str, ...] = ()
    """The operators that were proved to be at fault."""
    culprit: str = ""
    example: str = ""
    """The id of one failed test of the first job."""


class RunResult(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    verdict: Verdict
    counts: dict[str, int]
    started: str = ""
    """ISO 8601, in UTC."""
    cancelled: bool = False
    store_failed: bool = False
    """Some results did not reach the store. A run that would have passed is then an error."""
    location: str = ""
    """What `nightrig repro` takes as RUN: the store URL, else the folder."""
    notes: tuple[str, ...] = ()
    causes: tuple[Cause, ...] = ()
    """The groups of all jobs, joined by their ids."""
    jobs: tuple[JobResult, ...] = ()
