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
    """Holds a test's last try, and how it compares with the baseline and history."""

    __test__ = False

    id: str
    """pytest's node id, with its escapes, or the name of a command."""
    outcome: Outcome
    """`flaky` is a test that failed, and then passed when it was tried again."""
    message: str
    """The error, or the reason for a skip."""
    duration: float = 0
    """In seconds."""
    status: Status = ""
    """Empty unless the test fails, was fixed or is flaky. Only `new` fails the job."""
    detail: str = ""
    """The traceback."""
    output: str = ""
    """The start and the end of what the test printed, if it failed."""
    crash: str = ""
    """The `name` of its entry in the job's `crashes`."""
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
    """A package, a source, the driver or the toolkit."""
    before: str
    """Empty if it was added."""
    after: str
    """Empty if it was removed."""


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
    """The ids of the tests."""
    signature: str = ""
    """The part of the failures' text that is the same wherever this cause occurs."""
    cause: str = ""
    """The name of the triage rule, such as `missing library`."""
    hint: str = ""
    """The triage rule's advice."""
    new: int = 0
    """How many of the tests are new failures. They come first."""
    control: Literal["", "fails on CPU too", "only on the device"] = ""
    """The result of running new failures again on the CPU. Empty if that gave no answer."""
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
    """The id of that run."""
    changes: tuple[Change, ...] = ()
    vanished: tuple[str, ...] = ()
    """The tests that it had, and that this run does not have."""
    newly_skipped: tuple[str, ...] = ()
    """The tests that it executed, and that this run skips."""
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
    """Holds the result of one combination of the matrix."""

    id: str
    """It is also the name of the job's folder under `jobs/`."""
    axes: Axes
    """The job's values in the matrix, such as `device`, `torch` and `suite`."""
    verdict: Verdict
    """`fail` blames the tested code. `error` means that the job gave no answer."""
    counts: dict[str, int] = {}
    """By outcome; only those that occur."""
    passed_on_device: int | None = None
    """How many of the passed tests worked on the device. None where that cannot be observed."""
    reasons: tuple[str, ...] = ()
    """Why the job is not green, other than its failed tests."""
    notes: tuple[str, ...] = ()
    """Remarks that do not change the verdict."""
    torch: str = ""
    """The exact version of torch."""
    simulated: bool = False
    """The job ran on a simulated device."""
    duration: float = 0
    """In seconds."""
    facts: dict[str, str] = {}
    """What was found about the environment, such as `python`, `driver` and `device_name`."""
    groups: tuple[Group, ...] = ()
    """The failures, by cause. Groups with new failures come first."""
    crashes: tuple[Crash, ...] = ()
    """Every crash and hang, also those that failed no test."""
    tables: tuple[Table, ...] = ()
    """The tables that the suite wrote."""
    comparison: Comparison | None = None
    """None without history."""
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
    """None unless an option left tests out."""
    tests: tuple[TestResult, ...] = ()
    """One result for each test."""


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
    """Holds the result of a whole run."""

    format: int = FORMAT
    """The version of this format. A new key does not raise it."""
    id: str
    """Starts with the time at which the run began, so ids sort by age."""
    verdict: Verdict
    """`fail` if a job failed. `pass` only if every job passed, and the run was finished and stored."""
    counts: dict[str, int]
    """The number of tests with each outcome that occurs, in all jobs."""
    started: str = ""
    """ISO 8601, in UTC."""
    cancelled: bool = False
    """The run was stopped before its end."""
    store_failed: bool = False
    """Some results did not reach the store. A run that would have passed is then an error."""
    location: str = ""
    """The run's place in the store, which `nightrig repro` takes as RUN. Empty if it was not stored."""
    notes: tuple[str, ...] = ()
    """Remarks about the whole run."""
    causes: tuple[Cause, ...] = ()
    """The groups of all jobs, joined by their ids."""
    jobs: tuple[JobResult, ...] = ()
    """One result for each job."""
