"""Selects and orders what a reader needs from a run, once for every kind of report."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nightrig.report.explanations import group_summaries, of_tests
from nightrig.report.text import counted, decoded_id, headline, label, tally
from nightrig.values.events import Crash
from nightrig.values.result import (
    FAILING,
    Change,
    Coverage,
    FirstBad,
    Group,
    JobResult,
    RunResult,
    TestResult,
)

_NAMED_CHANGES = 5
_ADVICE_TO_EXPLAIN = re.compile(r" ?`nightrig explain` looks for [^.]*\.")


@dataclass(frozen=True)
class FailureGroup:
    """Holds either the new or the known failures of one group."""

    job: JobResult
    group: Group
    tests: Sequence[TestResult]
    run: str = ""
    """The id of the run that is reported."""
    job_has_older: bool = False
    """Some of the job's new failures began before tonight."""

    @property
    def title(self) -> str:
        cause = self.group.cause
        return self.group.category + (f": {label(cause)}" if cause and cause != self.group.category else "")

    @property
    def crash(self) -> Crash | None:
        """The crash to show for the group. One with a core is preferred."""
        names = _crash_names(self.tests)
        own = [crash for crash in self.job.crashes if crash.name in names]
        return max(own, key=lambda crash: bool(crash.core), default=None)

    @property
    def hint(self) -> str:
        """The rule's advice. It does not suggest `nightrig explain` once all of the tests are explained."""
        explained = sum(each.kind != "unexplained" for each in of_tests(self.job, self.tests))
        return (
            _ADVICE_TO_EXPLAIN.sub("", self.group.hint) if explained == len(self.tests) else self.group.hint
        )

    @property
    def control(self) -> str:
        return self._if_new(self.group.control)

    @property
    def since(self) -> str:
        """The earliest failing night, with the number of tests if only some of them failed then."""
        first = min((test.since for test in self.tests if test.since), default="")
        count = sum(test.since == first for test in self.tests)
        return first if count == len(self.tests) else f"{first} ({count:,} of them; the rest began later)"

    @property
    def first_bad(self) -> FirstBad | None:
        """The night on which these failures began. None without history."""
        later = None if self.tests[0].status == "known" else self.group.new_first_bad
        return later or self.group.first_bad

    @property
    def began_tonight(self) -> bool:
        return self.first_bad is not None and self.first_bad.run == self.run

    def history_remarks(self) -> Iterator[tuple[str, str]]:
        """Yields when the failures began, and what changed then, unless the job's own list shows that."""
        night, comparison = self.first_bad, self.job.comparison
        if night is None:
            yield from [("since", self.since)] if self.since else []
        elif self.began_tonight:
            other_way = f"; it failed in another way since {self.since}" if self.since else ""
            yield "since", f"first seen tonight{other_way}"
            if self.job_has_older:
                yield "changed", changes_text(night.changes)
        else:
            yield "since", first_bad_text(night)
            if night.previous:
                yield "changed that night", changes_text(night.changes)
            added = sum(not test.since and test.outcome != "not_run" for test in self.tests)
            if comparison and added:
                changes = changes_text(comparison.changes)
                yield "tonight", f"first seen in {counted(added, 'more test')}. Changed: {changes}"

    def remarks(self, with_history: bool = True) -> Iterator[tuple[str, str]]:
        """Yields the name and text of each thing that is known about the cause."""
        culprit = self._if_new(self.group.culprit)
        history = dict(self.history_remarks() if with_history else ())
        known = {"hint": self.hint, "control": self.control, **history, "culprit": culprit}
        caveats = (("bisect", self._if_new(note)) for note in self.group.bisect_notes)
        explained = (("explained", summary) for summary in group_summaries(self.job, self.tests))
        return ((name, text) for name, text in (*explained, *known.items(), *caveats) if text)

    def _if_new(self, claim: str) -> str:
        """Returns the claim for new failures only: the CPU control and bisection do not try known ones."""
        return "" if self.tests[0].status == "known" else claim


@dataclass(frozen=True)
class JobView:
    """Holds a job's results, sorted into what reports show."""

    job: JobResult
    new: Sequence[FailureGroup]
    known: Sequence[FailureGroup]
    fixed: Sequence[TestResult]
    flaky: Sequence[TestResult]

    @property
    def stray_crashes(self) -> list[Crash]:
        """The crashes that belong to no failing test: at exit, in a child process, or in a flaky test."""
        names = _crash_names(test for finding in (*self.new, *self.known) for test in finding.tests)
        known = {test.id for finding in self.known for test in finding.tests}
        return [crash for crash in self.job.crashes if crash.name not in names and crash.test not in known]

    @property
    def needs_attention(self) -> bool:
        """Whether the job did not pass, or something crashed in it although it passed."""
        return bool(self.new or self.job.verdict != "pass" or self.stray_crashes)

    @property
    def changes(self) -> Sequence[Change]:
        """What changed since the last run."""
        return self.job.comparison.changes if self.job.comparison else ()

    @property
    def shows_changes(self) -> bool:
        """Whether `changes` belongs above the new failures. It would be blamed for those that are older."""
        return bool(self.changes) and not (self.new and self.new[0].job_has_older)


def _crash_names(tests: Iterable[TestResult]) -> set[str]:
    """Returns the crash names of all tries, because only the first crash keeps a core."""
    return {name for test in tests for name in (test.crash, *(each.crash for each in test.earlier))}


def view(job: JobResult, run: str = "") -> JobView:
    """Sorts a job's results into new, known, fixed and flaky ones."""
    notable = [
        test for test in job.tests if test.status or test.outcome in FAILING or test.outcome == "flaky"
    ]
    failing = {test.id: test for test in notable if test.outcome in FAILING and not _interrupted(test, job)}
    members = [(group, [failing.pop(id) for id in group.tests if id in failing]) for group in job.groups]
    members.append((Group("unknown", tuple(failing)), list(failing.values())))
    nights = (group.new_first_bad or group.first_bad for group in job.groups if group.new)
    has_older = any(night and night.run != run for night in nights)

    def findings(known: bool) -> list[FailureGroup]:
        split = ((group, [t for t in tests if (t.status == "known") == known]) for group, tests in members)
        return [FailureGroup(job, group, tests, run, has_older) for group, tests in split if tests]

    fixed = [test for test in notable if test.status == "fixed"]
    flaky = [test for test in notable if test.outcome == "flaky" or test.status == "flaky"]
    return JobView(job, findings(known=False), findings(known=True), fixed, flaky)


def _interrupted(test: TestResult, job: JobResult) -> bool:
    """Returns whether an interruption kept the test from running. The job's reasons report that."""
    return job.interrupted and test.outcome == "not_run" and not test.status


def views(run: RunResult) -> list[JobView]:
    """Returns a view of each job: failed jobs first, then those with an error, then the rest."""
    return [
        view(job, run.id)
        for job in sorted(run.jobs, key=lambda job: ("fail", "error", "pass").index(job.verdict))
    ]


def size(findings: Sequence[FailureGroup]) -> int:
    """Returns the number of tests in these groups."""
    return sum(len(finding.tests) for finding in findings)


def job_name(job: JobResult) -> str:
    return label(job.id) + (" (simulated)" if job.simulated else "")


def job_tally(job: JobResult) -> str:
    """Returns a job's counts in words, with how many of its passes used the device."""
    counts = tally(job.counts, job.passed_on_device)
    return f"{counts} ({coverage_text([job.coverage])})" if job.coverage else counts


def coverage_text(coverages: Sequence[Coverage]) -> str:
    """Returns how many tests these partial jobs covered, and which options left the others out."""
    covered, total = sum(each.covered for each in coverages), sum(each.total for each in coverages)
    stops = sorted({f"--{each.stopped_by}" for each in coverages if each.stopped_by})
    options = ", ".join(["-k", *stops] if any(each.keywords for each in coverages) else stops)
    if not total:
        return f"covered no test, with {options}"
    at_least = "" if all(each.total for each in coverages) else "at least "
    return f"covered {covered:,} of {at_least}{counted(total, 'test')}, with {options}"


def table_source(job: JobResult) -> str:
    """Returns the job's name for the heading of one of its tables, with how much it covered if not all."""
    return job_name(job) + (f" ({coverage_text([job.coverage])})" if job.coverage else "")


def partial_text(run: RunResult) -> str:
    """Returns how many jobs ran only a part of their tests and how much they covered, or else nothing."""
    partial = [job for job in run.jobs if job.partial]
    if not partial:
        return ""
    text = f"{counted(len(partial), 'job')} ran only part of the tests"
    coverages = [job.coverage for job in partial if job.coverage]
    return f"{text} ({coverage_text(coverages)})" if coverages else text


def failure_line(test: TestResult) -> str:
    """Returns how a test failed, in one line, beside the other failure that its baseline recorded."""
    if not test.was:
        return headline(test.message)
    now = headline(" ".join(test.message[:1000].split()))
    return f"was {headline(test.was)}, now {test.outcome}: {now}".removesuffix(": ")


def crash_line(crash: Crash) -> str:
    """Returns what died, and in which test, in one line."""
    process = "a child process" if crash.child else "the runner"
    line = f"{label(crash.cause)} in {process}"
    return f"{line}, at {label(decoded_id(crash.test))}" if crash.test else line


def verdict_word(run: RunResult) -> str:
    return "CANCELLED" if run.cancelled else run.verdict.upper()


def verdict_sentence(run: RunResult, jobs: Sequence[JobView]) -> str:
    """Returns the run's result in one line: jobs, tests, and failures against the baseline."""
    observed = [job.passed_on_device for job in run.jobs if job.passed_on_device is not None]
    on_device = sum(observed) if observed else None
    green = sum(job.verdict == "pass" for job in run.jobs)
    parts = [f"{green:,} of {counted(len(run.jobs), 'job')} passed", tally(run.counts, on_device)]
    if against_baseline := status_tally(statuses(jobs)):
        parts.append(against_baseline)
    if partial := partial_text(run):
        parts.append(partial)
    if run.store_failed:
        parts.append("the store failed")
    simulated = sum(job.simulated for job in run.jobs)
    return "; ".join(parts) + (f" ({counted(simulated, 'job')} simulated)" if simulated else "")


def statuses(jobs: Sequence[JobView]) -> dict[str, int]:
    """Counts the new, known and fixed failures."""
    return {
        "new": sum(size(job.new) for job in jobs),
        "known": sum(size(job.known) for job in jobs),
        "fixed": sum(len(job.fixed) for job in jobs),
    }


def status_tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {status}" for status, number in counts.items() if number)


def notes(run: RunResult) -> list[str]:
    """Returns each note once. A note that holds for only some jobs names them."""
    jobs_by_note: dict[str, list[str]] = {}
    for job in run.jobs:
        for note in job.notes:
            jobs_by_note.setdefault(note, []).append(job.id)

    def addressed(note: str, ids: list[str]) -> str:
        if len(ids) == len(run.jobs):
            return note
        others = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
        return f"{ids[0]}{others}: {note}"

    return list(dict.fromkeys([*run.notes, *(addressed(note, ids) for note, ids in jobs_by_note.items())]))


def lists(jobs: Sequence[JobView]) -> dict[str, list[tuple[JobResult, str, str]]]:
    """Returns further lists for the reader, by title. Each entry has a job, a test id and a remark."""
    compared = [(view.job, view.job.comparison) for view in jobs if view.job.comparison]
    return {
        "Fixed": [(view.job, t.id, t.reason and f"was: {t.reason}") for view in jobs for t in view.fixed],
        "Flaky": [(view.job, t.id, first_failure(t)) for view in jobs for t in view.flaky],
        "Vanished since the last run": [(job, id, "") for job, each in compared for id in each.vanished],
        "Skipped since the last run": [(job, id, "") for job, each in compared for id in each.newly_skipped],
    }


def first_failure(test: TestResult) -> str:
    """Returns the message of a flaky test's failure, or the leak that caused it."""
    if leak := next((each.leak for each in test.earlier if each.leak), ""):
        return headline(f"a leak: {leak}")
    return headline(test.earlier[0].message if test.earlier else test.message)


def change_text(change: Change) -> str:
    """Returns a change as `name before -> after`."""
    return label(f"{change.name} {change.before or '(none)'} -> {change.after or '(none)'}")


def changes_text(changes: Sequence[Change], limit: int = _NAMED_CHANGES) -> str:
    """Returns the first changes in one line."""
    more = [f"and {len(changes) - limit:,} more"] if len(changes) > limit else []
    return ", ".join([*map(change_text, changes[:limit]), *more]) or "nothing recorded"


def first_bad_text(night: FirstBad) -> str:
    """Returns a night as its date and torch version, with its run."""
    known = ", ".join(filter(None, [night.date, night.torch and f"torch {night.torch}"]))
    return label(f"{known} (run {night.run})" if known else night.run)
