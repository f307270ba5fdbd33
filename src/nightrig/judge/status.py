"""Marks each result as new, known, fixed or flaky."""

from collections.abc import Container, Mapping

from msgspec.structs import replace

from nightrig.judge.baselines.reading import Known
from nightrig.values.events import Crash
from nightrig.values.history import HistorySummary
from nightrig.values.result import FAILING, PASSING, TestResult


def with_status(
    tests: list[TestResult],
    known: Known,
    history: HistorySummary,
    excused: Container[str],
    crashes: Mapping[str, Crash],
) -> list[TestResult]:
    """Changes the list in place. The `excused` tests are not to blame if they did not run."""
    since = history.since
    may_be_fixed = bool(since or known)
    for place, test in enumerate(tests):
        if test.outcome in PASSING:
            if may_be_fixed:
                tests[place] = _passing(test, known, test.id in since, history.previous is not None)
        elif test.outcome == "flaky":
            tests[place] = replace(test, status="flaky", reason=known.excuse(test, crashes))
        elif test.outcome in FAILING and not (test.outcome == "not_run" and test.id in excused):
            reason = known.excuse(test, crashes)
            was = "" if reason else known.was(test, crashes)
            status = "known" if reason else "new"
            tests[place] = replace(test, status=status, reason=reason, since=since.get(test.id, ""), was=was)
    return tests


def _passing(test: TestResult, known: Known, was_failing: bool, has_history: bool) -> TestResult:
    """A glob also covers tests that never failed. Where history can tell, those are not called fixed."""
    key, reason = known.listing(test.id)
    if was_failing or key == test.id or (key and (known.rerun_disabled or not has_history)):
        return replace(test, status="fixed", reason=reason)
    return test
