"""Checks that a job did enough: `min_tests`, the sharp drop, `expect`, `uses_device` and `min_device_tests`.

Each check returns the reasons why the job fails it, or an empty list.
"""

from collections.abc import Iterable, Sequence

from nightrig.judge.attempts import AttemptLog
from nightrig.judge.history import is_sharp_drop
from nightrig.judge.outcomes import count_executed, was_executed
from nightrig.values.events import Crash, Result
from nightrig.values.lock import Lock
from nightrig.values.result import PASSING, Coverage, TestResult
from nightrig.values.suite import Suite


def of_whole_suite(
    attempts: list[AttemptLog], tests: Sequence[TestResult], suite: Suite, lock: Lock | None, expected: int
) -> list[str]:
    """Applies every check to a job that ran its whole suite. `expected` is the count of earlier nights."""
    executed = count_executed(tests)
    reasons = too_few_executed(tests, suite.min_tests)
    # A test that did not run is a failure of its own, so it is not counted as lost too.
    if is_sharp_drop(executed + sum(test.outcome == "not_run" for test in tests), expected):
        reasons.append(
            f"a sharp drop: {executed} executed, after {expected} on earlier nights. If that is intended, "
            f"accept it by changing the suite's min_tests, for example to {executed}"
        )
    if executed:
        matched = {pattern for attempt in attempts for met in attempt.met() for pattern in met.matched}
        reasons += [
            f"the output never matched `{each}` (expect)" for each in suite.expect if each not in matched
        ]
    if lock and lock.device.type != "cpu":
        if suite.uses_device and lock.torch and executed and not _is_unobservable(attempts):
            reasons += _device_unused(attempts, tests, lock.device.type)
        reasons += _too_few_on_device(tests, suite.min_device_tests, lock.device.type)
    return reasons


def of_partial_job(
    attempts: list[AttemptLog],
    tests: Sequence[TestResult],
    suite: Suite,
    lock: Lock | None,
    coverage: Coverage,
    expected: int | None,
) -> list[str]:
    """Applies the checks that still hold when tests were left out. `expected` is None for one shard."""
    executed = count_executed(tests)
    if not executed and coverage.keywords:
        return [f"-k `{coverage.keywords}` selects no test that runs, of the {coverage.total} of this suite"]
    if not executed or coverage.keywords or expected is None or coverage.stopped_by == "fail-fast":
        return too_few_executed(tests, 1) if coverage.total else []
    reasons = []
    most = executed + coverage.total - coverage.covered
    # A command that was left out may report any number of cases.
    if not suite.commands and (most < suite.min_tests or is_sharp_drop(most, expected)):
        reasons.append(
            f"even with the tests that were left out, at most {most} would be executed: "
            f"min_tests is {suite.min_tests}, and earlier nights executed {expected or 'none'}"
        )
    if (
        lock
        and lock.device.type != "cpu"
        and lock.torch
        and suite.uses_device
        and not _is_unobservable(attempts)
    ):
        reasons += _device_unused(attempts, tests, lock.device.type)
    return reasons


def unchecked_notes(
    attempts: list[AttemptLog],
    tests: Sequence[TestResult],
    suite: Suite,
    lock: Lock | None,
    coverage: Coverage,
) -> list[str]:
    """Says what a job that left tests out has not shown, although its whole suite would have to."""
    matched = {pattern for attempt in attempts for met in attempt.met() for pattern in met.matched}
    notes = [
        f"the tests that ran did not print `{each}` (expect)" for each in suite.expect if each not in matched
    ]
    if coverage.keywords:
        if lock and suite.uses_device and passed_on_device(tests, lock) == 0:
            notes.append(f"no test that -k selected passed on the {lock.device.type} device")
        left_out = set(coverage.left_out)
        commands = (suite.commands or {}).items()
        with_junit = [name for name, each in commands if not isinstance(each, str) and each.junit]
        if names := [name for name in with_junit if name in left_out]:
            notes.append(f"-k chooses commands by name, so no case of these was run: {', '.join(names)}")
    return notes


def too_few_executed(tests: Sequence[TestResult], least: int) -> list[str]:
    executed = count_executed(tests)
    if executed >= least:
        return []
    if not executed:
        return [f"no test was executed (min_tests is {least}): the selection is empty, or all were skipped"]
    return [f"only {executed} executed, and min_tests is {least}"]


def device_notes(attempts: list[AttemptLog], lock: Lock | None) -> list[str]:
    if lock and lock.device.type != "cpu" and _is_unobservable(attempts):
        return [f"nightrig cannot observe whether tests use the {lock.device.type} device"]
    return []


def _device_use_observed(tests: Iterable[TestResult | Result]) -> bool:
    return any(test.used_device is not None for test in tests)


def _is_unobservable(attempts: list[AttemptLog]) -> bool:
    """Says whether the agent found that the backend has no counters that show its use."""
    ends = [attempt.end for attempt in attempts if attempt.end]
    if any(_device_use_observed(attempt.results) for attempt in attempts):
        return False
    return bool(ends) and all(end.device_used is None for end in ends)


def passed_on_device(tests: Sequence[TestResult], lock: Lock | None) -> int | None:
    """Returns how many passed tests used the accelerator, or None if there is none or that is unknown."""
    if not lock or lock.device.type == "cpu" or not _device_use_observed(tests):
        return None
    return sum(1 for test in tests if test.used_device and test.outcome == "passed" and test.ran)


def _device_unused(attempts: list[AttemptLog], tests: Sequence[TestResult], device: str) -> list[str]:
    """Returns the reason why the job fails `uses_device`, if it does."""
    if any(test.used_device and was_executed(test) for test in tests):
        return []
    observed = any(_device_use_observed(attempt.results) for attempt in attempts)
    for attempt in attempts:
        # The logs of the first release tell of device use only for a whole attempt.
        has_passes = any(result.outcome in PASSING for result in attempt.results)
        is_only_evidence = not observed or (has_passes and not _device_use_observed(attempt.results))
        if is_only_evidence and any(report.device_used for report in attempt.met()):
            return []
    if any(attempt.all(Crash) for attempt in attempts):
        return [f"no test was seen to use the {device} device, though one that crashed may have"]
    return [
        f"the tests never touched the {device} device. Use while a file is imported does not count. "
        "Check how the suite chooses its device, or set `uses_device: false`"
    ]


def _too_few_on_device(tests: Sequence[TestResult], least: int, device: str) -> list[str]:
    """Returns the reason why the job fails `min_device_tests`. A pass on a retry counts as a pass."""
    passed = [test for test in tests if test.outcome in PASSING or test.outcome == "flaky"]
    count = sum(1 for test in passed if test.used_device and test.ran)
    if count >= least:
        return []
    if passed and not _device_use_observed(tests):
        return [
            f"min_device_tests is {least}, but nightrig cannot observe which tests of this job use the "
            f"{device} device: remove the setting, or use min_tests and expect"
        ]
    return [f"only {count} passed on the {device} device, and min_device_tests is {least}"]
