"""What a reader needs from a run, picked out and ordered once for every kind of report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nightrig.report.text import counted, headline, label, tally
from nightrig.values.events import Crash
from nightrig.values.result import FAILING, Change, Group, JobResult, RunResult, TestResult


@dataclass(frozen=True)
class Finding:
    """The new, or the known, failures of one group."""

    job: JobResult
    group: Group
    tests: Sequence[TestResult]

    @property
    def title(self) -> str:
        cause = self.group.cause
        return self.group.category + (f": {label(cause)}" if cause and cause != self.group.category else "")

    @property
    def crash(self) -> Crash | None:
        """The evidence to show: one with a core, if there is any."""
        names = {test.crash for test in self.tests}
        own = [crash for crash in self.job.crashes if crash.name in names]
        return max(own, key=lambda crash: bool(crash.core), default=None)

    def remarks(self) -> Iterator[tuple[str, str]]:
        since = min((test.since for test in self.tests if test.since), default="")
        group = self.group
        known = {"hint": group.hint, "control": group.control, "since": since, "culprit": group.culprit}
        return ((name, text) for name, text in known.items() if text)


@dataclass(frozen=True)
class JobView:
    job: JobResult
    new: Sequence[Finding]
    known: Sequence[Finding]
    fixed: Sequence[TestResult]
    flaky: Sequence[TestResult]

    @property
    def stray_crashes(self) -> list[Crash]:
        """Those that no failing test accounts for: at exit, of a child, or of a try that was repeated."""
        names = {test.crash for finding in (*self.new, *self.known) for test in finding.tests}
        return [crash for crash in self.job.crashes if crash.name not in names]

    @property
    def changes(self) -> Sequence[Change]:
        return self.job.comparison.changes if self.job.comparison else ()

    def statuses(self) -> Counter[str]:
        return Counter(new=size(self.new), known=size(self.known), fixed=len(self.fixed))


def view(job: JobResult) -> JobView:
    notable = [
        test for test in job.tests if test.status or test.outcome in FAILING or test.outcome == "flaky"
    ]
    failing = {test.id: test for test in notable if test.outcome in FAILING}
    members = [(group, [failing.pop(id) for id in group.tests if id in failing]) for group in job.groups]
    members.append((Group("unknown", tuple(failing)), list(failing.values())))

    def findings(known: bool) -> list[Finding]:
        split = ((group, [t for t in tests if (t.status == "known") == known]) for group, tests in members)
        return [Finding(job, group, tests) for group, tests in split if tests]

    fixed = [test for test in notable if test.status == "fixed"]
    flaky = [test for test in notable if test.outcome == "flaky" or test.status == "flaky"]
    return JobView(job, findings(known=False), findings(known=True), fixed, flaky)


def views(run: RunResult) -> list[JobView]:
    """Failed jobs first, then those with an error."""
    return [
        view(job) for job in sorted(run.jobs, key=lambda job: ("fail", "error", "pass").index(job.verdict))
    ]


def size(findings: Sequence[Finding]) -> int:
    return sum(len(finding.tests) for finding in findings)


def job_name(job: JobResult) -> str:
    return label(job.id) + (" (simulated)" if job.simulated else "")


def verdict_word(run: RunResult) -> str:
    return "CANCELLED" if run.cancelled else run.verdict.upper()


def verdict_sentence(run: RunResult, jobs: Sequence[JobView]) -> str:
    statuses = sum((job.statuses() for job in jobs), Counter[str]())
    green = sum(job.verdict == "pass" for job in run.jobs)
    parts = [f"{green:,} of {counted(len(run.jobs), 'job')} passed", tally(run.counts)]
    if statuses:
        parts.append(status_tally(statuses))
    simulated = sum(job.simulated for job in run.jobs)
    return "; ".join(parts) + (f" ({counted(simulated, 'job')} simulated)" if simulated else "")


def status_tally(statuses: Counter[str]) -> str:
    return ", ".join(f"{number:,} {status}" for status, number in statuses.items() if number)


def first_failure(test: TestResult) -> str:
    """What a flaky test said when it failed."""
    return headline(test.earlier[0].message if test.earlier else test.message)


def change_text(change: Change) -> str:
    return label(f"{change.name} {change.before or '(none)'} -> {change.after or '(none)'}")
