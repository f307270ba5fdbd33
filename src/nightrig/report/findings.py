"""Selects and orders what a reader needs from a run, once for every kind of report."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nightrig.report.explanations import group_summaries
from nightrig.report.text import counted, headline, label, tally
from nightrig.values.events import Crash
from nightrig.values.result import FAILING, Change, Coverage, Group, JobResult, RunResult, TestResult


@dataclass(frozen=True)
class FailureGroup:
    """Holds either the new or the known failures of one group."""

    job: JobResult
    group: Group
    tests: Sequence[TestResult]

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
    def control(self) -> str:
        return self._if_new(self.group.control)

    @property
    def since(self) -> str:
        """The earliest failing night, with the number of tests if only some of them failed then."""
        first = min((test.since for test in self.tests if test.since), default="")
        count = sum(test.since == first for test in self.tests)
        return first if count == len(self.tests) else f"{first} ({count:,} of them; the rest began later)"

    def remarks(self) -> Iterator[tuple[str, str]]:
        """Yields the name and text of each thing that is known about the cause."""
        culprit = self._if_new(self.group.culprit)
        known = {"hint": self.group.hint, "control": self.control, "since": self.since, "culprit": culprit}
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
        return self.job.comparison.changes if self.job.comparison else ()


def _crash_names(tests: Iterable[TestResult]) -> set[str]:
    """Returns the crash names of all tries, because only the first crash keeps a core."""
    return {name for test in tests for name in (test.crash, *(each.crash for each in test.earlier))}


def view(job: JobResult) -> JobView:
    """Sorts a job's results into new, known, fixed and flaky ones."""
    notable = [
        test for test in job.tests if test.status or test.outcome in FAILING or test.outcome == "flaky"
    ]
    failing = {test.id: test for test in notable if test.outcome in FAILING and not _interrupted(test, job)}
    members = [(group, [failing.pop(id) for id in group.tests if id in failing]) for group in job.groups]
    members.append((Group("unknown", tuple(failing)), list(failing.values())))

    def findings(known: bool) -> list[FailureGroup]:
        split = ((group, [t for t in tests if (t.status == "known") == known]) for group, tests in members)
        return [FailureGroup(job, group, tests) for group, tests in split if tests]

    fixed = [test for test in notable if test.status == "fixed"]
    flaky = [test for test in notable if test.outcome == "flaky" or test.status == "flaky"]
    return JobView(job, findings(known=False), findings(known=True), fixed, flaky)


def _interrupted(test: TestResult, job: JobResult) -> bool:
    """Returns whether an interruption kept the test from running. The job's reasons report that."""
    return job.interrupted and test.outcome == "not_run" and not test.status


def views(run: RunResult) -> list[JobView]:
    """Returns a view of each job: failed jobs first, then those with an error, then the rest."""
    return [
        view(job) for job in sorted(run.jobs, key=lambda job: ("fail", "error", "pass").index(job.verdict))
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
    return f"{line}, at {label(crash.test)}" if crash.test else line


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
        "Flaky": [(view.job, t.id, _first_failure(t)) for view in jobs for t in view.flaky],
        "Vanished since the last run": [(job, id, "") for job, each in compared for id in each.vanished],
        "Skipped since the last run": [(job, id, "") for job, each in compared for id in each.newly_skipped],
    }


def _first_failure(test: TestResult) -> str:
    """Returns the message of a flaky test's failure."""
    return headline(test.earlier[0].message if test.earlier else test.message)


def change_text(change: Change) -> str:
    """Returns a change as `name before -> after`."""
    return label(f"{change.name} {change.before or '(none)'} -> {change.after or '(none)'}")
