"""Makes a job's history record, and compares a job or a test with its earlier nights.

A list of records always starts with the oldest.
"""

import re
import statistics
from collections.abc import Container, Iterator, Sequence

from msgspec.structs import replace

from nightrig.judge.changes import between
from nightrig.judge.first_bad import date_of, seen_causes
from nightrig.judge.outcomes import count_executed, is_placeholder
from nightrig.templates import suite_for
from nightrig.values.base import Value
from nightrig.values.history import HistorySummary, Record
from nightrig.values.lock import Lock
from nightrig.values.result import (
    CHECK_PREFIX,
    FAILING,
    PASSING,
    Change,
    Comparison,
    FirstBad,
    JobResult,
    Night,
    Outcome,
    TestResult,
)

_DROP_SHARE = 0.2
_DROP_TESTS = 3
_TREND_NIGHTS = 14
_TIMED_NIGHTS = 5
_FURTHER_TRY = re.compile(r"-try(\d+)$")
"""Ends the id of a run that repeats a plan."""
_PASSED_IN_THE_END = PASSING | {"flaky"}


def record_of(run_id: str, job: JobResult, lock: Lock | None) -> Record:
    """Returns what the store remembers of this job."""
    tests: dict[Outcome, dict[str, float]] = {}
    for test in job.tests:
        if test.outcome != "not_run":
            outcome = "skipped" if _never_started(test) else test.outcome
            tests.setdefault(outcome, {})[test.id] = round(test.duration, 3)
    set_up = not any(test.startswith(CHECK_PREFIX) for test in tests.get("failed", ()))
    complete = set_up and bool(tests) and not (job.interrupted or job.partial or "not_run" in job.counts)
    executed = count_executed(job.tests)
    expected = job.comparison.expected if job.comparison else 0
    first_bad = (night for group in job.groups for night in (group.first_bad, group.new_first_bad) if night)
    return Record(
        run=run_id,
        job=job.id,
        verdict=job.verdict,
        complete=complete,
        torch=job.torch,
        driver=job.facts.get("driver", ""),
        toolkit=job.facts.get("toolkit", ""),
        executed=executed,
        expected=executed if complete and not is_sharp_drop(executed, expected) else expected,
        lock=lock,
        since={test.id: test.since for test in job.tests if test.since},
        tables=job.tables,
        tests=tests,
        explanations=job.explanations,
        causes=seen_causes(run_id, job.groups),
        first_bad={night.run: night for night in first_bad},
    )


def join_tries(records: Sequence[Record]) -> list[Record]:
    """Returns one record for each run. A test that failed in one try and passed in a later one is flaky."""
    nights: dict[str, Record] = {}
    for record in sorted(records, key=_try_order):
        run = _try_order(record)[0]
        earlier = nights.get(run)
        nights[run] = _join(earlier, record) if earlier else record
    return list(nights.values())


def _try_order(record: Record) -> tuple[str, int]:
    further = _FURTHER_TRY.search(record.run)
    return (record.run[: further.start()], int(further[1])) if further else (record.run, 1)


def _join(earlier: Record, later: Record) -> Record:
    results = {
        test: (outcome, seconds)
        for outcome, tests in earlier.tests.items()
        for test, seconds in tests.items()
    }
    for outcome, tests in later.tests.items():
        for test, seconds in tests.items():
            before, _ = results.get(test, ("skipped", 0))
            has_failed = before in FAILING or before == "flaky"
            if outcome in _PASSED_IN_THE_END:
                results[test] = ("flaky" if has_failed else outcome, seconds)
            elif outcome in FAILING or before == "skipped":
                results[test] = (outcome, seconds)
    joined: dict[Outcome, dict[str, float]] = {}
    for test, (outcome, seconds) in results.items():
        joined.setdefault(outcome, {})[test] = seconds
    return replace(
        earlier if earlier.complete and not later.complete else later,
        run=earlier.run,
        verdict=later.verdict,
        since=later.since | earlier.since,
        tests=joined,
        tries=earlier.tries + later.tries,
    )


def summarise(records: Sequence[Record], lock: Lock | None) -> HistorySummary:
    """Reduces a job's records to what judging needs, so that this can be stored with the run."""
    nights = join_tries(records)
    if not nights:
        return HistorySummary()
    since = _failing_since(nights)
    causes = {id: seen for night in nights for id, seen in (night.causes or {}).items()}
    return HistorySummary(
        previous=_last_complete(nights),
        since=since,
        causes=causes,
        first_bad=first_bad_nights(nights, {*since.values(), *(seen.first for seen in causes.values())}),
        trend=tuple(map(night_of, nights[-_TREND_NIGHTS:])),
        expected=_expected(nights, lock) if lock else 0,
    )


def _last_complete(nights: Sequence[Record]) -> Record:
    return next((night for night in reversed(nights) if night.complete), nights[-1])


def first_bad_nights(nights: Sequence[Record], runs: Container[str]) -> dict[str, FirstBad]:
    """Describes those of the `runs` that are among the nights, or that a record describes."""
    found = {run: first for night in nights for run, first in night.first_bad.items() if run in runs}
    for place, night in enumerate(nights):
        if night.run in runs and night.run not in found:
            previous = _last_complete(nights[:place]) if place else None
            changes = changes_since(previous, night.lock, night.facts) if previous else ()
            before = previous.run if previous else ""
            found[night.run] = FirstBad(night.run, date_of(night.run), night.torch, changes, before)
    return found


def durations(records: Sequence[Record]) -> dict[str, float]:
    """Returns each test's median seconds over the last nights, for splitting a suite into shards."""
    seen: dict[str, list[float]] = {}
    for record in [record for record in records if record.executed][-_TIMED_NIGHTS:]:
        for tests in record.tests.values():
            for test, seconds in tests.items():
                seen.setdefault(test, []).append(seconds)
    return {test: statistics.median(seconds) for test, seconds in seen.items()}


def _failing(record: Record) -> Iterator[str]:
    return (test for outcome, tests in record.tests.items() if outcome in FAILING for test in tests)


def _failing_since(records: Sequence[Record]) -> dict[str, str]:
    """Returns the tests that failed when they last ran, each with the first run of its failures."""
    since: dict[str, str] = {}
    for record in records:
        since = {test: run for test, run in since.items() if not _recovered(test, record)}
        for test in _failing(record):
            since.setdefault(test, record.since.get(test, record.run))
    return since


def _recovered(test: str, record: Record) -> bool:
    outcome = record.outcome(test)
    if outcome is None:
        return record.complete and is_placeholder(test)
    return outcome in _PASSED_IN_THE_END


def night_of(record: Record) -> Night:
    failed, flaky = sum(1 for _ in _failing(record)), len(record.tests.get("flaky", ()))
    return Night(record.run, record.verdict, record.torch, record.executed, failed, flaky, record.tries)


def compare(
    history: HistorySummary, lock: Lock | None, facts: dict[str, str], tests: Sequence[TestResult] | None
) -> Comparison | None:
    """Compares a job with its last complete night. `tests` is None if the job itself is not complete."""
    previous = history.previous
    if previous is None:
        return None
    vanished: list[str] = []
    newly_skipped: list[str] = []
    if tests is not None and previous.complete:
        present = {test.id for test in tests}
        before = (test for listed in previous.tests.values() for test in listed)
        vanished = [test for test in before if test not in present and not is_placeholder(test)]
        skipped = (test.id for test in tests if test.outcome == "skipped" or _never_started(test))
        newly_skipped = [test for test in skipped if previous.outcome(test) not in (None, "skipped")]
    return Comparison(
        previous=previous.run,
        changes=changes_since(previous, lock, facts),
        vanished=tuple(vanished),
        newly_skipped=tuple(newly_skipped),
        trend=history.trend,
        expected=history.expected,
    )


def _never_started(test: TestResult) -> bool:
    return not test.ran and test.outcome not in FAILING


def changes_since(previous: Record, lock: Lock | None, facts: dict[str, str]) -> tuple[Change, ...]:
    """Returns what has changed in the lock, the driver and the toolkit since the previous record."""
    changes = between(previous.lock, lock) if previous.lock and lock else ()
    return (*changes, *host_changes(previous, facts))


def host_changes(previous: Record, facts: dict[str, str]) -> list[Change]:
    """Returns the changes of the driver and the toolkit. A version that is unknown on one side is none."""
    versions = (Change(name, before, facts.get(name, "")) for name, before in previous.facts.items())
    return [change for change in versions if change.before and change.after not in ("", change.before)]


def is_sharp_drop(executed: int, expected: int) -> bool:
    """Says whether the job executed so many fewer tests than on earlier nights that it must fail."""
    lost = expected - executed
    return lost >= _DROP_TESTS and lost > expected * _DROP_SHARE


def _expected(records: Sequence[Record], lock: Lock) -> int:
    """Returns how many tests the job last executed with the same selection, or 0 if that is unknown."""
    selection = _selection(lock)
    for record in reversed(records):
        if record.expected and record.lock and _selection(record.lock) == selection:
            return record.expected
    return 0


def _selection(lock: Lock) -> object:
    """Returns the settings that choose a suite's tests. When one changes, earlier counts no longer apply."""
    suite = suite_for(lock.suite, lock.device.type, lock.settings)
    return suite.source, suite.cwd, suite.env, suite.pytest, suite.unittest, suite.commands, suite.min_tests


class TestNight(Value, frozen=True):
    """The result of one test on one night."""

    run: str
    torch: str
    outcome: Outcome
    duration: float


class TestHistory(Value, frozen=True):
    """What `nightrig history --test` shows."""

    job: str
    test: str
    first_bad: str
    """The run since which it has failed; empty if it does not fail now."""
    last_good: str
    """The last run before that in which it passed, if that is among the nights read."""
    changes: tuple[Change, ...]
    """What changed from the last good run to the first bad one."""
    flake_rate: float
    """The share of its nights with a pass on a retry, or a failure between passes with nothing changed."""
    median_duration: float
    nights: tuple[TestNight, ...]


def history_of_test(test: str, records: Sequence[Record]) -> TestHistory | None:
    """Returns the history of one test, or None if no record has it."""
    seen = [(record, outcome) for record in records if (outcome := record.outcome(test))]
    if not seen:
        return None
    ran = [(record, outcome) for record, outcome in seen if outcome != "skipped"]
    first_bad = _failing_since(records).get(test, "")
    passes = [record for record, outcome in ran if outcome in _PASSED_IN_THE_END]
    good = passes[-1] if passes and first_bad else None
    bad = next((record for record in records if record.run == first_bad), None)
    return TestHistory(
        job=seen[0][0].job,
        test=test,
        first_bad=first_bad,
        last_good=good.run if good else "",
        changes=changes_since(good, bad.lock, bad.facts) if good and bad else (),
        flake_rate=_count_flakes(ran) / len(ran) if ran else 0,
        median_duration=statistics.median(each.tests[outcome][test] for each, outcome in ran or seen),
        nights=tuple(
            TestNight(each.run, each.torch, outcome, each.tests[outcome][test]) for each, outcome in seen
        ),
    )


def _count_flakes(ran: Sequence[tuple[Record, Outcome]]) -> int:
    count = sum(outcome == "flaky" for _, outcome in ran)
    for (before, first), (record, outcome), (after, last) in zip(ran, ran[1:], ran[2:], strict=False):
        if outcome in FAILING and first in _PASSED_IN_THE_END and last in _PASSED_IN_THE_END:
            count += not any(changes_since(other, record.lock, record.facts) for other in (before, after))
    return count
