"""Decides the outcome of each test from all its tries, and marks it as new, known, fixed or flaky."""

from collections.abc import Container, Iterable, Mapping, Sequence

from msgspec.structs import replace

from nightrig.judge.attempts import AttemptLog
from nightrig.judge.baselines.reading import KnownFailures
from nightrig.values.events import Check, Crash, Result
from nightrig.values.history import HistorySummary
from nightrig.values.result import CHECK_PREFIX, FAILING, PASSING, TestResult

_REAL_FAILURES = FAILING - {"not_run"}
_MOST_LEAK_NOTES = 5


def fold_tests(attempts: Sequence[AttemptLog]) -> list[TestResult]:
    """Returns one result for each test that was collected or reported, in the order of collection.

    If an attempt finished with a test failing, a pass in a later attempt is not a retry and changes nothing.
    """
    final: set[str] = set()
    # Most tests have one try. Keeping it outside a list saves memory in a job with a million tests.
    first: dict[str, Result | None] = {}
    later: dict[str, list[Result]] = {}
    for attempt in attempts:
        first.update(dict.fromkeys(attempt.collected()))
    for attempt in attempts:
        failed = []
        for result in map(_with_teardown, attempt.results):
            if first.get(result.id) is None:
                first[result.id] = result
            elif result.id not in final:
                later.setdefault(result.id, []).append(result)
            if result.outcome in _REAL_FAILURES:
                failed.append(result)
        if attempt.finished and attempt is not attempts[-1]:
            decided = (_of_tries([each, *later.get(each.id, ())]) for each in failed)
            final.update(test.id for test in decided if test.outcome in FAILING)
    tests = []
    for test_id, first_try in first.items():
        if first_try is None:
            tests.append(TestResult(test_id, "not_run", "the job ended before this test had a result"))
        elif test_id in later:
            tests.append(_of_tries([first_try, *later[test_id]]))
        else:
            tests.append(_of_one_try(first_try))
    return tests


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
    if any(each.shared_teardown for each in decisive):
        # A retry runs without the other tests of the class, module or session, which may be the cause.
        decisive = [each for each in decisive if each.outcome in FAILING]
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


def set_statuses(
    tests: list[TestResult],
    known: KnownFailures,
    history: HistorySummary,
    interrupted: Container[str],
    crashes: Mapping[str, Crash],
) -> None:
    """Gives each test its status, in place. An `interrupted` test that did not run is not a new failure."""
    may_be_fixed = bool(history.since or known)
    # A glob also covers tests that never failed. Where history can tell, those are not called fixed.
    every_listed_failed = known.rerun_disabled or history.previous is None
    for index, test in enumerate(tests):
        if test.outcome in PASSING and may_be_fixed:
            key, reason = known.listing(test.id)
            if key and known.is_flaky(test.id):
                continue
            if test.id in history.since or key == test.id or (key and every_listed_failed):
                tests[index] = replace(test, status="fixed", reason=reason)
        elif test.outcome == "flaky":
            tests[index] = replace(test, status="flaky", reason=known.excuse(test, crashes))
        elif test.outcome in FAILING and not (test.outcome == "not_run" and test.id in interrupted):
            since = history.since.get(test.id, "")
            if reason := known.excuse(test, crashes):
                tests[index] = replace(test, status="known", since=since, reason=reason)
            else:
                tests[index] = replace(test, status="new", since=since, was=known.was(test, crashes))


def leak_notes(tests: Iterable[TestResult]) -> list[str]:
    """Names each leak that made a test fail, if that test then passed in a fresh process."""
    flaky = (test for test in tests if test.outcome == "flaky")
    leaks = {test.id: each.leak for test in flaky for each in test.earlier if each.leak}
    notes = [f"a leak: {leak}. So {test} passed only in a fresh process" for test, leak in leaks.items()]
    if more := notes[_MOST_LEAK_NOTES:]:
        notes[_MOST_LEAK_NOTES:] = [
            f"a leak made {len(more)} more test(s) flaky; the first try of each names it"
        ]
    return notes


def failed_checks(checks: Iterable[Check]) -> list[TestResult]:
    """Returns each failed set-up check as a test. A check that several shards report counts once."""
    named = {CHECK_PREFIX + check.name: check for check in checks}
    return [
        TestResult(id, "failed", check.message, status="new", detail=check.detail, crash=check.crash)
        for id, check in named.items()
    ]


def is_placeholder(test_id: str) -> bool:
    """Says whether the id names a set-up check or a file that could not be collected, and not a real test."""
    return test_id.startswith(CHECK_PREFIX) or (test_id.endswith(".py") and "::" not in test_id)


def was_executed(test: TestResult) -> bool:
    """Says whether this is a test of the suite that really ran."""
    if test.outcome == "passed":
        return test.ran
    return test.ran and test.outcome not in ("skipped", "not_run") and not is_placeholder(test.id)


def count_executed(tests: Iterable[TestResult]) -> int:
    return sum(map(was_executed, tests))
