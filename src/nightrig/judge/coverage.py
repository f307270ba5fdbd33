"""Finds the tests that `-k`, `--budget` or `--fail-fast` left out, and says how much of a suite ran.

A test counts as left out only on the evidence of an event. Any other test without a result is `not_run`.
"""

from collections.abc import Callable, Sequence

from nightrig.judge.attempts import BUDGET_ENDED, AttemptLog
from nightrig.judge.outcomes import count_executed
from nightrig.judge.shards import ShardPath, overlap
from nightrig.values.events import Collected, Stopped
from nightrig.values.result import Coverage, JobResult, TestResult

_STOPPED_BY = {"budget": BUDGET_ENDED, "fail-fast": "--fail-fast stopped the run"}


def without_replaced_stops(attempts: Sequence[AttemptLog]) -> list[AttemptLog]:
    """Returns the attempts, less those that were stopped before any work and that a resume took over."""
    return [
        attempt
        for index, attempt in enumerate(attempts)
        if not (attempt.stopped_from_outside and not attempt.others and not attempt.results)
        or not any(overlap(later.path, attempt.path) for later in attempts[index + 1 :])
    ]


def apply_coverage(
    attempts: Sequence[AttemptLog], tests: list[TestResult]
) -> tuple[list[TestResult], Coverage | None]:
    """Returns the tests without those that were left out, and the coverage if any were."""
    collections = [event for attempt in attempts for event in attempt.all(Collected)]
    unmatched = collections[-1].unmatched if collections else ()
    stops = {attempt.stop_reason for attempt in _last_attempts(attempts)} - {""}
    reasons = {"budget" if reason == "budget" else "fail-fast" for reason in stops}
    if not unmatched and not reasons:
        return tests, None
    reported = {result.id for attempt in attempts for result in attempt.results}
    stopped = [test for test in _stopped_before(attempts) if test not in reported]
    covered = len(reported.intersection(test for attempt in attempts for test in attempt.collected()))
    total = collections[-1].total + len(unmatched) if collections else 0
    if collections and covered == total and all(attempt.end for attempt in _last_attempts(attempts)):
        return tests, None
    coverage = Coverage(
        covered=covered,
        total=total,
        keywords=collections[-1].keywords if unmatched else "",
        stopped_by=max(reasons, default=""),
        left_out=(*stopped, *unmatched),
    )
    absent = set(stopped)
    return [test for test in tests if test.id not in absent], coverage


def _last_attempts(attempts: Sequence[AttemptLog]) -> list[AttemptLog]:
    return list({attempt.path: attempt for attempt in attempts}.values())


def _stopped_before(attempts: Sequence[AttemptLog]) -> list[str]:
    """Returns the tests that may lack a result because the last attempt of their shard was stopped."""
    unfinished: dict[ShardPath, Sequence[str]] = {}
    for attempt in attempts:
        if stops := attempt.all(Stopped):
            unfinished[attempt.path] = [test for stop in stops for test in stop.tests]
        elif attempt.all(Collected):
            unfinished[attempt.path] = [] if attempt.end else list(attempt.collected())
    stopped = (attempt for attempt in _last_attempts(attempts) if attempt.stop_reason)
    return list(dict.fromkeys(test for attempt in stopped for test in unfinished.get(attempt.path, ())))


def unresolved_pause(attempts: Sequence[AttemptLog]) -> list[str]:
    """Returns an error if a shard paused at a failure, and was neither continued nor stopped."""
    if any(attempt.stop_reason == "failure" for attempt in _last_attempts(attempts)):
        return ["the job paused at a failure, and nightrig was stopped before it went on"]
    return []


def nothing_ran(tests: Sequence[TestResult], coverage: Coverage | None) -> list[str]:
    """Returns an error if the job was stopped before it had executed a test."""
    if coverage and coverage.stopped_by and not count_executed(tests):
        return [f"{_STOPPED_BY[coverage.stopped_by]} before any test of this job was executed"]
    return []


def coverage_notes(attempts: Sequence[AttemptLog], coverage: Coverage | None) -> list[str]:
    """Names each test that the budget ended while it ran, and that still has no result."""
    cut = [stop for attempt in attempts for stop in attempt.all(Stopped) if stop.running]
    return [
        f"the budget ended {stop.running} after {stop.seconds:.0f} s, so it has no result"
        for stop in cut
        if coverage and stop.running in coverage.left_out
    ]


def left_out_of(job: JobResult) -> Callable[[str], bool]:
    """Returns a function that says whether a test without a result may exist, and was only left out."""
    coverage = job.coverage
    if coverage is None:
        return lambda _: job.partial
    if not coverage.total or coverage.covered + len(coverage.left_out) < coverage.total:
        return lambda _: True
    ids = set(coverage.left_out)
    return lambda test: test in ids or test.partition("::")[0] in ids
