"""Runs tests of a recorded job again, and compares each try with the recorded failure."""

from collections.abc import Sequence
from typing import Any, Literal

from nightrig.errors import Cancelled
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.job_runner import NO_CHANGES, AttemptChanges, JobRunner
from nightrig.judge import judge_job
from nightrig.judge.outcomes import is_placeholder
from nightrig.judge.triage import load_rules, signature
from nightrig.repro.recorded import RecordedJob
from nightrig.values.base import Value
from nightrig.values.events import Table
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX, JobResult, TestResult

_FAILED = ("failed", "error", "crashed", "timeout", "flaky")


class TryRunner:
    """Runs one lock any number of times, and judges each try alone. The lock is prepared only once."""

    def __init__(
        self,
        executor: Executor,
        recorded: RecordedJob,
        lock: Lock,
        folder: JobFolder,
        previous_tables: Sequence[Table] = (),
        *,
        whole_job: bool = False,
        keep_cores: bool = True,
    ) -> None:
        """`previous_tables` are those of the night before the recorded one."""
        self.job = JobRunner(
            executor,
            lock,
            folder,
            recorded.plan.id,
            machine_shard=recorded.plan.shard if whole_job else None,
            previous_tables=previous_tables,
            keep_cores=keep_cores,
            recorded_events=recorded.events_for(lock),
        )
        self._cancel = executor.cancel
        self._recorded = recorded
        self._rules = load_rules(executor.project.root)

    def run_tests(
        self, tests: Sequence[str], *, retries: bool = False, changes: AttemptChanges = NO_CHANGES
    ) -> JobResult:
        """Runs the tests in this order, in one process unless one crashes. No baseline applies.

        If the lock does not build or install, the result says so. Raises Cancelled after a cancel.
        """
        self.job.start_try()
        if self.job.prepare():
            self.job.run_tests(tests, retries=retries, changes=changes)
        if self._cancel.is_set():
            raise Cancelled
        return self.judge(whole=False)

    def judge(self, **options: Any) -> JobResult:
        """Returns the result of the current try. `options` go to `judge_job`."""
        lock, day = self.job.lock, self._recorded.day
        return judge_job(
            lock.job, lock.axes, lock, self.job.events(), rules=self._rules, today=day, **options
        )


class TryMatch(Value, frozen=True):
    """How one test ended in one try, compared with its recorded failure."""

    kind: Literal["same", "other", "passed", "absent"]
    """`other` is a failure with another signature. A test is `absent` if it was skipped or could not run."""
    text: str = ""
    """The signature of the other failure, or the reason why the test is absent."""


def failures(job: JobResult) -> dict[str, str]:
    """Returns the signature of each test that failed, even if a retry passed."""
    return {test.id: signature(test, job.crashes) for test in job.tests if test.outcome in _FAILED}


def match_failures(job: JobResult, wanted: dict[str, str]) -> dict[str, TryMatch]:
    """Compares a try with the recorded signatures in `wanted`. A test that did not fail has an empty one."""
    results = {test.id: test for test in job.tests}
    obstacle = _obstacle(job)
    return {
        test: _match(job, results[test], known, obstacle)
        if test in results
        else _match_missing(job, test, obstacle)
        for test, known in wanted.items()
    }


def _match(job: JobResult, test: TestResult, known: str, obstacle: str) -> TryMatch:
    if test.outcome in _FAILED:
        found = signature(test, job.crashes)
        return TryMatch("same") if found == known else TryMatch("other", found)
    if test.outcome == "skipped":
        return TryMatch("absent", f"skipped: {test.message}")
    if test.outcome == "not_run":
        return TryMatch("absent", obstacle or test.message)
    return TryMatch("passed")


def _match_missing(job: JobResult, test: str, obstacle: str) -> TryMatch:
    """Judges an id with no result. A set-up check, or a file's collection, has one only if it fails."""
    if is_placeholder(test) and not obstacle:
        was_collected = any(each.id.startswith(f"{test}::") for each in job.tests)
        if was_collected or test.startswith(CHECK_PREFIX):
            return TryMatch("passed")
    return TryMatch("absent", obstacle or "it was not collected")


def _obstacle(job: JobResult) -> str:
    """Returns what kept all tests from running, or an empty string."""
    for test in job.tests:
        if test.id.startswith(CHECK_PREFIX):
            return test.message
    return job.reasons[0] if job.interrupted else ""
