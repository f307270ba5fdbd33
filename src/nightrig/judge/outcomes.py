"""Folds every try of every test into one outcome."""

from collections.abc import Iterable, Sequence

from nightrig.judge.attempts import AttemptLog
from nightrig.values.events import Check, Result
from nightrig.values.result import CHECK_PREFIX, FAILING, Outcome, TestResult

_REAL_FAILURES = FAILING - {"not_run"}


def fold_tests(attempts: Sequence[AttemptLog]) -> list[TestResult]:
    """One result for each test that was collected or reported, in the order of collection.

    A failure that a finished attempt ended with stands: a pass in another, as in a `repro`, is no retry.
    """
    settled: set[str] = set()
    first: dict[str, Result | None] = {}
    later: dict[str, list[Result]] = {}
    for attempt in attempts:
        first.update(dict.fromkeys(attempt.collected()))
    for attempt in attempts:
        for result in attempt.results:
            if first.get(result.id) is None:
                first[result.id] = result
            elif result.id not in settled:
                later.setdefault(result.id, []).append(result)
        if attempt is not attempts[-1] and attempt.finished:
            failed = (each for each in attempt.results if each.outcome in _REAL_FAILURES)
            settled.update(
                each.id for each in failed if _of_tries([each, *later.get(each.id, ())]).outcome in FAILING
            )
    return [
        TestResult(id, "not_run", "the job ended before this test had a result")
        if result is None
        else _of_tries([result, *later[id]])
        if id in later
        else TestResult(
            id,
            result.outcome,
            result.message,
            result.duration,
            "",
            result.detail,
            result.output,
            result.crash,
        )
        for id, result in first.items()
    ]


def _of_tries(tries: list[Result]) -> TestResult:
    """The last try that really ran decides, so a later skip or `not_run` hides nothing."""
    real = [each for each in tries if each.outcome != "not_run"] or tries[-1:]
    ran = [each for each in real if each.outcome != "skipped"] or real[-1:]
    *earlier, last = ran
    failed = [each for each in earlier if each.outcome in FAILING]
    flaky = bool(failed) and last.outcome not in FAILING
    outcome: Outcome = "flaky" if flaky else last.outcome
    shown = failed[-1] if flaky else last
    return TestResult(
        last.id,
        outcome,
        shown.message,
        last.duration,
        detail=shown.detail,
        output=shown.output,
        crash=shown.crash,
        earlier=tuple(earlier),
    )


def failed_checks(checks: Iterable[Check]) -> list[TestResult]:
    """One test for each name, though every shard reports the same check."""
    named = {CHECK_PREFIX + check.name: check for check in checks}
    return [
        TestResult(id, "failed", check.message, status="new", detail=check.detail, crash=check.crash)
        for id, check in named.items()
    ]


def stands_in(test_id: str) -> bool:
    """Whether the id is no test of the suite, but a check or a file that could not be collected."""
    return test_id.startswith(CHECK_PREFIX) or (test_id.endswith(".py") and "::" not in test_id)


def count_executed(tests: Iterable[TestResult]) -> int:
    return sum(
        1
        for test in tests
        if test.outcome == "passed" or not (test.outcome in ("skipped", "not_run") or stands_in(test.id))
    )
