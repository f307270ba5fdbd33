"""Decides the verdict of a job from its events, and the verdict of a run from its jobs."""

import datetime
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from nightrig.errors import ExitCode
from nightrig.judge import minimums, shards
from nightrig.judge.attempts import AttemptLog, attempt_logs, merge_facts, merge_tables, wall_time
from nightrig.judge.baselines.reading import KnownFailures, has_teardown_error
from nightrig.judge.causes import causes_of
from nightrig.judge.control import with_control
from nightrig.judge.coverage import (
    apply_coverage,
    coverage_notes,
    nothing_ran,
    unresolved_pause,
    without_replaced_stops,
)
from nightrig.judge.first_bad import with_first_bad
from nightrig.judge.history import compare, summarise
from nightrig.judge.outcomes import failed_checks, fold_tests, leak_notes, set_statuses
from nightrig.judge.triage import group_failures
from nightrig.templates import suite_for
from nightrig.values.attempt import Shard
from nightrig.values.baseline import Baseline
from nightrig.values.events import Check, Collected, Crash, Event, Problem
from nightrig.values.history import HistorySummary, Record
from nightrig.values.job import Axes
from nightrig.values.lock import Lock
from nightrig.values.result import FirstBad, JobResult, RunResult, TestResult, Verdict
from nightrig.values.rules import Rules
from nightrig.values.suite import Suite

EXIT_CODES = {"pass": ExitCode.PASS, "fail": ExitCode.TESTS_FAILED, "error": ExitCode.INFRASTRUCTURE}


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
    is_gate: bool = False,
    run: str = "",
) -> JobResult:
    """Returns the result of one job. It depends on nothing but the arguments.

    The rules that need the whole suite are left out for one machine's `part`, for chosen tests
    (`whole=False`), and when only disabled tests ran. A gate may excuse a new failure later, so there
    a failure does not make any other rule needless. With the id of the `run`, and with history, each group
    gets its first bad night.
    """
    if not isinstance(history, HistorySummary):
        history = summarise(history, lock)
    suite = suite_for(lock.suite, lock.device.type, lock.settings) if lock else Suite()
    known = KnownFailures(baseline or Baseline(), lock.settings if lock else axes, today, rerun_disabled)

    root = (part,) if part else ()
    everything = [each for each in attempt_logs(events) if shards.overlap(each.path, root)]
    attempts = without_replaced_stops([each for each in everything if each.begin.purpose == "tests"])
    controls = [each for each in everything if each.begin.purpose == "control"]
    unfinished = shards.outstanding(attempts)
    checks, check_notes = _checks(attempts, unfinished)
    errors = shards.gaps(attempts, unfinished, root) + unresolved_pause(attempts)
    if not errors and not checks:
        errors = shards.collection_errors(attempts, whole=whole and not part)
    collections = [event for attempt in attempts for event in attempt.all(Collected)]
    ran_to_end = bool(collections) and not errors and not checks

    latest = {(attempt, crash.name): crash for attempt in attempts for crash in attempt.all(Crash)}
    crashes = tuple(latest.values())
    results, coverage = apply_coverage(attempts, fold_tests(attempts))
    chosen = bool(part) or not whole or rerun_disabled
    partial = chosen or coverage is not None
    interrupted_tests = {test for attempt in unfinished for test in attempt.collected()}
    set_statuses(results, known, history, interrupted_tests, {crash.name: crash for crash in crashes})
    tests = (*failed_checks(checks), *results)
    groups = group_failures(tests, crashes, rules)

    notes = [*lock.notes] if lock else []
    notes += [note for attempt in attempts for note in attempt.begin.notes]
    notes += check_notes + known.notes + _teardown_notes(tests, known) + coverage_notes(attempts, coverage)
    notes += leak_notes(tests)
    failures = _problems(attempts) + _flaky(tests, suite)
    has_new = any(group.new for group in groups)
    is_decided = has_new and not is_gate
    no_result = [] if is_decided else nothing_ran(tests, coverage)
    # One shard may be empty, but the selection that it is a part of may not.
    is_share_of_some = part and any(event.total for event in collections)
    if ran_to_end and coverage:
        notes += minimums.unchecked_notes(attempts, tests, suite, lock, coverage)
        if not (no_result or is_decided or is_share_of_some):
            expected = None if chosen else history.expected
            failures += minimums.of_partial_job(attempts, tests, suite, lock, coverage, expected)
    elif ran_to_end and not partial:
        failures += minimums.of_whole_suite(attempts, tests, suite, lock, history.expected)
        notes += minimums.device_notes(attempts, lock)
    elif ran_to_end and not is_share_of_some:
        failures += minimums.too_few_executed(tests, min(suite.min_tests, 1))

    verdict: Verdict = "error" if errors or no_result else "pass"
    facts = merge_facts(attempts)
    torch = lock.torch if lock else facts.get("torch", "")
    comparison = compare(history, lock, facts, tests if ran_to_end and not partial else None)
    if run and comparison:
        tonight = FirstBad(run, today.isoformat(), torch, comparison.changes, comparison.previous)
        groups = with_first_bad(groups, tests, history, tonight)
    return JobResult(
        id=job_id,
        axes=axes,
        verdict="fail" if failures or has_new else verdict,
        counts=dict(Counter(map(attrgetter("outcome"), tests))),
        passed_on_device=minimums.passed_on_device(tests, lock),
        reasons=tuple(dict.fromkeys(errors + no_result + failures)),
        notes=tuple(dict.fromkeys(notes)),
        torch=torch,
        simulated=bool(lock and lock.device.simulated),
        duration=wall_time(everything),
        facts=facts,
        groups=with_control(groups, controls, lock, rules) if lock else groups,
        crashes=crashes,
        tables=merge_tables(attempts),
        comparison=comparison,
        reproducible=lock is not None,
        interrupted=bool(errors),
        partial=partial,
        coverage=coverage,
        tests=tests,
    )


def judge_run(
    id: str,
    jobs: Iterable[JobResult],
    *,
    started: str = "",
    cancelled: bool = False,
    location: str = "",
    notes: Iterable[str] = (),
) -> RunResult:
    """Returns the result of a run. It passes only if it has jobs, and all of them pass."""
    results = tuple(jobs)
    counts: Counter[str] = Counter()
    for job in results:
        counts.update(job.counts)
    verdicts = {job.verdict for job in results}
    verdict: Verdict = "pass" if verdicts == {"pass"} and not cancelled else "error"
    run = RunResult(
        id=id,
        verdict="fail" if "fail" in verdicts else verdict,
        counts=dict(counts),
        started=started,
        cancelled=cancelled,
        location=location,
        notes=tuple(notes) if results else (*notes, "this run has no jobs"),
        jobs=results,
    )
    return replace(run, causes=causes_of(run))


def exit_code(run: RunResult) -> ExitCode:
    return ExitCode.CANCELLED if run.cancelled else EXIT_CODES[run.verdict]


def _checks(attempts: list[AttemptLog], unfinished: list[AttemptLog]) -> tuple[list[Check], list[str]]:
    """Returns the failed set-up checks that count, and notes on the others.

    A check does not count if its attempt ran no test, and a later attempt did the work.
    """
    checks: list[Check] = []
    notes: list[str] = []
    for attempt in attempts:
        for check in attempt.all(Check):
            if attempt.results or attempt.finished or attempt in unfinished:
                checks.append(check)
            else:
                notes.append(f"on an earlier attempt, {check.name} failed: {check.message}")
    return checks, notes


def _problems(attempts: list[AttemptLog]) -> list[str]:
    """Returns the faults that belong to no test. No baseline excuses them."""
    problems = []
    for attempt in attempts:
        problems += [problem.message for problem in attempt.all(Problem)]
        for crash in attempt.all(Crash):
            if attempt.finished and not crash.child and not crash.test and not attempt.refers_to(crash):
                problems.append(f"the runner died outside any test: {crash.cause}")
    return problems


def _teardown_notes(tests: Sequence[TestResult], known: KnownFailures) -> list[str]:
    """Says why tests that the baseline lists are new failures, if the cause is their teardown."""
    new = (test for test in tests if test.status == "new" and has_teardown_error(test))
    listed = [test.id for test in new if known.listing(test.id)[0]]
    if not listed:
        return []
    return [f"a baseline never excuses an error in a teardown ({len(listed)} listed, such as {listed[0]})"]


def _flaky(tests: Sequence[TestResult], suite: Suite) -> list[str]:
    """Returns the reason why the job fails `fail_on_flaky`. Failures that the baseline knows do not count."""
    if suite.fail_on_flaky and (count := sum(test.outcome == "flaky" and not test.reason for test in tests)):
        return [f"{count} passed only on a retry, and the suite sets fail_on_flaky"]
    return []
