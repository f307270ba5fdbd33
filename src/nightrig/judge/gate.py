"""Judges a job of a gate: it fails only for what is worse than in the reference run.

A test that looks worse is a suspect. It is blamed on the change unless reruns clear it. A rerun of the
suspects alone can confirm one, or show that it is flaky. But a test may depend on the tests before it, so
any other result counts only from a rerun in the job's own order.
"""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from msgspec.structs import replace

from nightrig.errors import short_list
from nightrig.judge.attempts import attempt_logs
from nightrig.judge.diff import JobSide, diff_job, passes, worsening
from nightrig.judge.outcomes import count_executed, fold_tests
from nightrig.judge.triage import group_failures, signature
from nightrig.values.diff import JobDiff
from nightrig.values.events import Check, Crash, Event
from nightrig.values.result import FAILING, Comparison, JobResult, TestResult, Worsening
from nightrig.values.rules import Rules

_NAMED = 20
_NOT_COLLECTED = ("this process did not collect it", "its file could not be collected")
"""How the agent's message begins for a test that it was asked to run, and did not find."""
_SAME_WITHOUT = "a rerun without the change ended in the same way"
_NOW: dict[Worsening, str] = {
    "skipped": "now skipped",
    "vanished": "now gone",
    "left_device": "no longer on the device",
}


class RerunSeries(Enum):
    """Says on which side suspects are run again, and with which other tests. The value names a folder."""

    CHANGE_ALONE = "change-alone"
    REFERENCE_ALONE = "reference-alone"
    CHANGE_IN_ORDER = "change-in-order"
    REFERENCE_IN_ORDER = "reference-in-order"


class Reference(NamedTuple):
    """The job of the other run, with which a gate's job is compared."""

    run: str
    job: JobSide


class Suspects:
    """Holds the tests that look worse than in the reference, and what their reruns have shown."""

    def __init__(self, reference: Reference, job: JobSide) -> None:
        self.reference = reference
        self.job = job.result
        self.diff = diff_job(reference.job, job)
        worse = self.diff.worse
        self.before = {test.id: test for test in reference.job.result.tests if test.id in worse}
        self.now = {test.id: test for test in job.result.tests if test.id in worse}
        self._reruns: dict[tuple[RerunSeries, str], list[tuple[TestResult, str]]] = {}
        """The results of each test in each series, with their signatures."""

    def read_reruns(self, series: RerunSeries, events: Iterable[Event]) -> None:
        """Takes all events of a series. An attempt with an error or a failed set-up proves nothing."""
        self._reruns = {key: results for key, results in self._reruns.items() if key[0] != series}
        for attempt in attempt_logs(events):
            if not attempt.finished or attempt.all(Check):
                continue
            for test in fold_tests([attempt]):
                kind = self.diff.worse.get(test.id)
                if kind and (test.outcome != "not_run" or kind == "vanished"):
                    cause = signature(test, attempt.all(Crash))
                    self._reruns.setdefault((series, test.id), []).append((test, cause))

    def count(self, series: RerunSeries, test: str) -> int:
        """Returns how many results the test has in this series."""
        return len(self._reruns.get((series, test), ()))

    def was_good(self, series: RerunSeries, test: str) -> bool:
        """Returns whether some rerun of this series was no worse than the reference's result."""
        results = self._reruns.get((series, test), ())
        return any(not worsening(self.before.get(test), result) for result, _ in results)

    def was_bad(self, series: RerunSeries, test: str) -> bool:
        results = self._reruns.get((series, test), ())
        return any(worsening(self.before.get(test), result) for result, _ in results)

    def excuse(self, test: str) -> str:
        """Returns why the change is not blamed for this suspect, or nothing if it is."""
        alone, reference_alone, in_order, reference_in_order = RerunSeries
        if test in self.now and self.now[test].outcome == "not_run":
            return ""  # The job gave up before this test, and so has not tested the change.
        if self.was_good(in_order, test) or (self.was_good(alone, test) and self.was_bad(alone, test)):
            return "it is flaky: its reruns gave other results"
        if self.was_good(reference_alone, test) and self._ended_alike(reference_alone, test):
            return "it is flaky without the change too"
        if self._ended_alike(reference_in_order, test):
            return _SAME_WITHOUT
        return ""

    def is_confirmed_alone(self, test: str) -> bool:
        """Returns whether the test, run alone, was always worse with the change and never without it."""
        on_change, on_reference = RerunSeries.CHANGE_ALONE, RerunSeries.REFERENCE_ALONE
        is_always_worse = self.was_bad(on_change, test) and not self.was_good(on_change, test)
        return is_always_worse and not self.was_bad(on_reference, test)

    def _ended_alike(self, series: RerunSeries, test: str) -> bool:
        """Returns whether some rerun of this series was worse in the very way that the job's result is."""
        results = self._reruns.get((series, test), ())
        now = self.now.get(test)
        if now is None:
            return any(
                each.outcome == "not_run" and each.message.startswith(_NOT_COLLECTED) for each, _ in results
            )
        return any(
            worsening(self.before.get(test), result) == self.diff.worse[test]
            and (now.outcome not in FAILING or result.outcome == now.outcome)
            and (now.outcome not in FAILING or cause == signature(now, self.job.crashes))
            for result, cause in results
        )


def judge_gate(suspects: Suspects, rules: Rules) -> JobResult:
    """Returns the job with the gate's verdict. Only failures that are blamed on the change are new."""
    job, reference, diff = suspects.job, suspects.reference, suspects.diff
    excuses = {test: excuse for test in diff.worse if (excuse := suspects.excuse(test))}
    worse = {test: kind for test, kind in diff.worse.items() if test not in excuses}
    # A job that tested nothing does not pass, even if the reference tested nothing either.
    problems = (
        diff.problems if count_executed(job.tests) else tuple(dict.fromkeys(job.reasons + diff.problems))
    )
    tests = _with_statuses(job, diff, worse, excuses, reference.run)
    controls = {group.signature: group.control for group in job.groups}
    groups = group_failures(tests, job.crashes, rules)
    notes = [f"this is a gate: it is red only for what is worse than in the run {reference.run}"]
    on_reference = RerunSeries.REFERENCE_ALONE, RerunSeries.REFERENCE_IN_ORDER
    compared = (test for test in worse if test in suspects.before and test in suspects.now)
    if unconfirmed := [test for test in compared if not any(suspects.count(x, test) for x in on_reference)]:
        named = short_list(unconfirmed, _NAMED)
        notes.append(f"no rerun without the change gave a result, so these may be flaky: {named}")
    notes += [f"the run {reference.run} had this too: {each}" for each in job.reasons if each not in problems]
    notes += [f"not blamed on the change: {test}, as {why}" for test, why in list(excuses.items())[:_NAMED]]
    is_error = job.interrupted or job.verdict == "error"
    untested = sum(excuse == _SAME_WITHOUT for excuse in excuses.values())
    if untested > sum(passes(test) and test.id not in diff.worse for test in job.tests):
        is_error = True
        problems += (
            f"most tests that passed in the run {reference.run} ({untested:,}) do not pass here even without "
            "the change, so little can be said about it. Check this host, and what the tests download",
        )
    return replace(
        job,
        verdict="fail" if worse or (problems and not is_error) else "error" if is_error else "pass",
        reasons=(*problems, *_reasons(worse, suspects.now, reference.run)),
        notes=(*job.notes, *notes),
        groups=tuple(replace(group, control=controls.get(group.signature, "")) for group in groups),
        comparison=Comparison(
            previous=reference.run,
            changes=diff.changes,
            vanished=tuple(test for test in diff.vanished if test not in excuses),
            newly_skipped=tuple(test for test in diff.skipped if test not in excuses),
        ),
        worse=worse,
        tests=tests,
    )


def _with_statuses(
    job: JobResult, diff: JobDiff, worse: Mapping[str, Worsening], excuses: Mapping[str, str], run: str
) -> tuple[TestResult, ...]:
    """Returns the tests, with `new`, `known` and `fixed` as seen from the reference run."""
    fixed = set(diff.fixed)

    def judged(test: TestResult) -> TestResult:
        if test.status in ("new", "known"):
            if test.id in worse:
                return replace(test, status="new", reason="")
            reason = excuses.get(test.id) or test.reason or f"it did not pass in the run {run} either"
            return replace(test, status="known", reason=reason, was="")
        if test.status != "flaky" and (test.id in fixed) != (test.status == "fixed"):
            return replace(test, status="fixed" if test.id in fixed else "")
        return test

    return tuple(map(judged, job.tests))


def _reasons(worse: Mapping[str, Worsening], now: Mapping[str, TestResult], run: str) -> list[str]:
    """Returns a sentence for each kind of worsening that no failed test shows."""
    by_words: dict[str, list[str]] = {}
    for test, kind in worse.items():
        if test not in now or now[test].outcome not in FAILING:
            by_words.setdefault(_NOW.get(kind, "now an expected failure"), []).append(test)
    return [
        f"passed in the run {run}, and {words}: {short_list(tests, _NAMED)}"
        for words, tests in by_words.items()
    ]
