"""The verdict of one job: a pure fold over its events."""

import datetime
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

from nightrig.judge import shards
from nightrig.judge.attempts import AttemptLog, transcripts
from nightrig.judge.baselines.reading import Known, has_teardown_error
from nightrig.judge.control import with_control
from nightrig.judge.evidence import merge_facts, merge_tables, wall_time
from nightrig.judge.history import compare, sharp_drop, summarise
from nightrig.judge.outcomes import count_executed, failed_checks, fold_tests, was_executed
from nightrig.judge.status import with_status
from nightrig.judge.triage import group_failures
from nightrig.templates import suite_for
from nightrig.values.attempt import Shard
from nightrig.values.baseline import Baseline
from nightrig.values.events import Check, Collected, Crash, End, Event, Met, Problem, Result, Table
from nightrig.values.history import HistorySummary, Record
from nightrig.values.job import Axes
from nightrig.values.lock import Lock
from nightrig.values.result import PASSING, JobResult, TestResult, Verdict
from nightrig.values.rules import Rules
from nightrig.values.suite import Suite


def judge_job(
    job_id: str,
    axes: Axes,
    lock: Lock | None,
    events: Iterable[Event],
    *,
    rules: Rules,
    today: datetime.date,
    baseline: Baseline | None = None,
    history: HistorySummary | Sequence[Record] = (),
    part: Shard | None = None,
    whole: bool = True,
    rerun_disabled: bool = False,
) -> JobResult:
    """`history` is oldest first.

    The rules that need the whole suite (`min_tests`, `uses_device`, `expect`, the sharp drop) are left out
    for one machine's `part`, for chosen tests (`whole=False`) and when only disabled tests ran.
    """
    if not isinstance(history, HistorySummary):
        history = summarise(history, lock)
    root = (part,) if part else ()
    everything = [each for each in transcripts(events) if shards.overlap(each.path, root)]
    attempts = [each for each in everything if each.begin.purpose == "tests"]
    unfinished = shards.outstanding(attempts)
    checks, mended = _checks(attempts, unfinished)
    errors = _errors(attempts, unfinished, root, whole=whole and not part, set_up=not checks)
    interrupted, partial = bool(errors), bool(part) or not whole or rerun_disabled

    suite = suite_for(lock.suite, lock.device.type, lock.settings) if lock else Suite()
    known = Known(baseline or Baseline(), lock.settings if lock else axes, today, rerun_disabled)
    excused = {test for attempt in unfinished for test in attempt.collected()}
    crashes = tuple(crash for attempt in attempts for crash in attempt.all(Crash))
    by_name = {crash.name: crash for crash in crashes}
    tests = (*failed_checks(checks), *with_status(fold_tests(attempts), known, history, excused, by_name))
    counts = Counter(map(attrgetter("outcome"), tests))
    facts = merge_facts(attempts)
    ran = not (interrupted or checks) and any(attempt.all(Collected) for attempt in attempts)
    comparison = compare(history, lock, facts, tests if ran and not partial else None)

    notes = [note for attempt in attempts for note in attempt.begin.notes]
    failures = _problems(attempts) + _flaky(tests, suite)
    if ran and part and not any(each.total for attempt in attempts for each in attempt.all(Collected)):
        failures += _too_few(0, min(suite.min_tests, 1))
    if ran and not part:
        executed = count_executed(tests)
        failures += _too_few(executed, min(suite.min_tests, 1) if partial else suite.min_tests)
        if not partial and comparison and "not_run" not in counts:
            failures += sharp_drop(executed, comparison.expected)
        if not partial and executed:
            failures += _unmatched_output(attempts, suite)
        if not partial and lock and lock.device.type != "cpu":
            if _is_unobservable(attempts):
                notes.append(f"nightrig cannot observe whether tests use the {lock.device.type} device")
            elif suite.uses_device and lock.torch and executed:
                failures += _device_unused(attempts, tests, lock.device.type)
            failures += _too_few_on_device(tests, suite.min_device_tests, lock.device.type)

    groups = group_failures(tests, crashes, rules)
    controls = [each for each in everything if each.begin.purpose == "control"]
    verdict: Verdict = "error" if errors else "pass"
    return JobResult(
        id=job_id,
        axes=axes,
        verdict="fail" if failures or any(group.new for group in groups) else verdict,
        counts=dict(counts),
        passed_on_device=_passed_on_device(tests) if lock and lock.device.type != "cpu" else None,
        reasons=tuple(dict.fromkeys(errors + failures)),
        notes=tuple(
            dict.fromkeys(
                [*(lock.notes if lock else ()), *notes, *mended, *known.notes, *_teardown_notes(tests, known)]
            )
        ),
        torch=lock.torch if lock else facts.get("torch", ""),
        simulated=bool(lock and lock.device.simulated),
        duration=wall_time(everything),
        facts=facts,
        groups=with_control(groups, controls, lock, rules) if lock else groups,
        crashes=crashes,
        tables=merge_tables(table for attempt in attempts for table in attempt.all(Table)),
        comparison=comparison,
        reproducible=lock is not None,
        interrupted=interrupted,
        partial=partial,
        tests=tests,
    )


def _checks(attempts: list[AttemptLog], unfinished: list[AttemptLog]) -> tuple[list[Check], list[str]]:
    """The failed checks that stand, and notes on those that tainted no result and held on a later attempt."""
    checks: list[Check] = []
    notes: list[str] = []
    for attempt in attempts:
        if attempt.results or attempt.finished or attempt in unfinished:
            checks += attempt.all(Check)
        else:
            notes += [
                f"on an earlier attempt, {each.name} failed: {each.message}" for each in attempt.all(Check)
            ]
    return checks, notes


def _errors(
    attempts: list[AttemptLog],
    unfinished: list[AttemptLog],
    root: shards.ShardPath,
    *,
    whole: bool,
    set_up: bool,
) -> list[str]:
    """Why nothing can be said about some of the tests."""
    if not attempts:
        return ["the job never reported: it did not start, or its results were lost"]
    errors = [
        f"{shards.label(attempt.path)}: {trouble}" if len(attempt.path) > len(root) else trouble
        for attempt in unfinished
        for trouble in attempt.trouble
    ]
    errors += [f"{shards.label(path)} never reported" for path in shards.missing(attempts, root)]
    if errors or not set_up:
        return errors
    if any(each.finished and not each.all(Collected) and not _explained(each) for each in attempts):
        return ["the job ended without saying which tests it had collected"]
    explained = any(each.finished and not each.all(Collected) for each in attempts)
    return [reason] if (reason := shards.disagreement(attempts, whole and not explained)) else []


def _explained(attempt: AttemptLog) -> bool:
    """Whether the attempt fails the job by itself, as one whose runner would not start does."""
    return bool(attempt.all(Problem))


def _problems(attempts: list[AttemptLog]) -> list[str]:
    problems = []
    for attempt in attempts:
        problems += [problem.message for problem in attempt.all(Problem)]
        deaths = [crash for crash in attempt.all(Crash) if not crash.child and not crash.test]
        if deaths and attempt.finished:
            owners = (attempt.results, attempt.all(Problem), attempt.all(Check))
            owned = {event.crash for events in owners for event in events}
            problems += [
                f"the runner died outside any test: {c.cause}" for c in deaths if c.name not in owned
            ]
    return problems


def _teardown_notes(tests: Sequence[TestResult], known: Known) -> list[str]:
    """Says why tests that the baseline lists are new failures, if the cause is their teardown."""
    new = (test for test in tests if test.status == "new" and has_teardown_error(test))
    listed = [test.id for test in new if known.listing(test.id)[0]]
    if not listed:
        return []
    return [f"a baseline never excuses an error in a teardown ({len(listed)} listed, such as {listed[0]})"]


def _flaky(tests: Sequence[TestResult], suite: Suite) -> list[str]:
    """A flaky test has a `reason` when the baseline knows its failures."""
    count = sum(test.outcome == "flaky" and not test.reason for test in tests) if suite.fail_on_flaky else 0
    return [f"{count} passed only on a retry, and the suite sets fail_on_flaky"] if count else []


def _too_few(executed: int, least: int) -> list[str]:
    if executed >= least:
        return []
    if not executed:
        return [f"no test was executed (min_tests is {least}): the selection is empty, or all were skipped"]
    return [f"only {executed} executed, and min_tests is {least}"]


def _progress_reports(attempt: AttemptLog) -> list[Met | End]:
    return [*attempt.all(Met), attempt.end] if attempt.end else [*attempt.all(Met)]


def _unmatched_output(attempts: list[AttemptLog], suite: Suite) -> list[str]:
    """Returns a reason for each `expect` pattern that no attempt matched, finished or not."""
    reports = [report for attempt in attempts for report in _progress_reports(attempt)]
    matched = {pattern for report in reports for pattern in report.matched}
    return [f"the output never matched `{each}` (expect)" for each in suite.expect if each not in matched]


def _device_use_observed(tests: Iterable[TestResult | Result]) -> bool:
    return any(test.used_device is not None for test in tests)


def _is_unobservable(attempts: list[AttemptLog]) -> bool:
    """Says whether the agent found that the backend has no counters that show its use."""
    ends = [attempt.end for attempt in attempts if attempt.end]
    if any(_device_use_observed(attempt.results) for attempt in attempts):
        return False
    return bool(ends) and all(end.device_used is None for end in ends)


def _passed_on_device(tests: Sequence[TestResult]) -> int | None:
    if not _device_use_observed(tests):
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
        if is_only_evidence and any(report.device_used for report in _progress_reports(attempt)):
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
