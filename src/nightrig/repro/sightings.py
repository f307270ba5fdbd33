"""Whether an attempt showed the failure that is looked for."""

from typing import Literal

from nightrig.judge.outcomes import stands_in
from nightrig.judge.triage import signature
from nightrig.repro.search import Answer
from nightrig.values.base import Value
from nightrig.values.result import CHECK_PREFIX, JobResult, TestResult

ANSWERS: dict[str, Answer] = {"same": "bad", "passed": "good"}
"""Any other kind of sighting is skipped by a search."""

_FAILED = ("failed", "error", "crashed", "timeout", "flaky")


class Sighting(Value, frozen=True):
    kind: Literal["same", "other", "passed", "absent"]
    """`other` is a failure with another signature. A test is `absent` if it was skipped or could not run."""
    text: str = ""
    """The signature of another failure, or why the test is absent."""


def failures(job: JobResult) -> dict[str, str]:
    """The signature of each test that failed, even if only on its first try."""
    return {test.id: signature(test, job.crashes) for test in job.tests if test.outcome in _FAILED}


def sight(job: JobResult, wanted: dict[str, str]) -> dict[str, Sighting]:
    """`wanted` has each test's recorded signature, which is empty if it did not fail."""
    results = {test.id: test for test in job.tests}
    obstacle = _obstacle(job)
    return {test: _sighting(job, test, results.get(test), known, obstacle) for test, known in wanted.items()}


def _sighting(job: JobResult, id: str, test: TestResult | None, known: str, obstacle: str) -> Sighting:
    if test is None:
        cleared = stands_in(id) and not obstacle and (id.startswith(CHECK_PREFIX) or _has_tests_of(job, id))
        return Sighting("passed") if cleared else Sighting("absent", obstacle or "it was not collected")
    if test.outcome in _FAILED:
        found = signature(test, job.crashes)
        return Sighting("same") if found == known else Sighting("other", found)
    if test.outcome == "skipped":
        return Sighting("absent", f"skipped: {test.message}")
    return Sighting("absent", obstacle or test.message) if test.outcome == "not_run" else Sighting("passed")


def _has_tests_of(job: JobResult, file: str) -> bool:
    return any(test.id.startswith(f"{file}::") for test in job.tests)


def _obstacle(job: JobResult) -> str:
    """What kept all tests from running."""
    checks = (test.message for test in job.tests if test.id.startswith(CHECK_PREFIX))
    return next(checks, job.reasons[0] if job.interrupted else "")
