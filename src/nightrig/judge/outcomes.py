"""Folds every try of every test into one outcome."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nightrig.judge.attempts import AttemptLog
from nightrig.values.events import Check, Result
from nightrig.values.result import CHECK_PREFIX, FAILING, PASSING, TestResult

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
        for result in map(_with_teardown, attempt.results):
            if first.get(result.id) is None:
                first[result.id] = result
            elif result.id not in settled:
                later.setdefault(result.id, []).append(result)
        if attempt is not attempts[-1] and attempt.finished:
            failed = (each for each in map(_with_teardown, attempt.results) if each.outcome in _REAL_FAILURES)
            settled.update(
                each.id for each in failed if _of_tries([each, *later.get(each.id, ())]).outcome in FAILING
            )
    return [
        TestResult(id, "not_run", "the job ended before this test had a result")
        if result is None
        else _of_tries([result, *later[id]])
        if id in later
        else _of_one_try(result)
        for id, result in first.items()
    ]


def _with_teardown(result: Result) -> Result:
    """Returns the try as an error if its teardown raised one, whatever the test itself did."""
    if result.teardown and result.outcome not in _REAL_FAILURES:
        return replace(result, outcome="error", message=result.teardown)
    return result


def _of_one_try(result: Result) -> TestResult:
    return TestResult(
        result.id,
        result.outcome,
        result.message,
        result.duration,
        detail=result.detail,
        output=result.output,
        crash=result.crash,
        used_device=result.used_device,
        ran=result.ran,
        teardown=result.teardown,
    )


def _of_tries(tries: list[Result]) -> TestResult:
    """Returns the result of the last try that passed or failed. A later skip or xfail hides no failure."""
    decisive = [
        each for each in tries if each.outcome in _REAL_FAILURES or (each.outcome in PASSING and each.ran)
    ]
    if not decisive:
        reported = [each for each in tries if each.outcome != "not_run"] or tries
        executed = [each for each in reported if each.ran and each.outcome != "skipped"]
        return _of_one_try((executed or reported)[-1])
    if any(each.used_device and each.outcome in FAILING for each in decisive):
        # A retry that passed without the device has fallen back to the CPU, which proves nothing.
        decisive = [each for each in decisive if each.outcome in FAILING or each.used_device is not False]
    *earlier, last = decisive
    failed = [each for each in earlier if each.outcome in FAILING]
    if last.outcome in FAILING or not failed:
        return replace(_of_one_try(last), earlier=tuple(earlier))
    # A flaky test shows the text of its failure, and the measurements of its pass.
    return replace(
        _of_one_try(failed[-1]),
        outcome="flaky",
        duration=last.duration,
        used_device=last.used_device,
        ran=True,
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


def was_executed(test: TestResult) -> bool:
    """Says whether this is a test of the suite that really ran."""
    if test.outcome == "passed":
        return test.ran
    return test.ran and test.outcome not in ("skipped", "not_run") and not stands_in(test.id)


def count_executed(tests: Iterable[TestResult]) -> int:
    return sum(map(was_executed, tests))
