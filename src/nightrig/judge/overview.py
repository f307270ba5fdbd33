"""Reduces each run to an entry of the site, and those entries to an overview of the last nights."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from msgspec.structs import replace

from nightrig.judge.causes import open_causes, summary_of
from nightrig.judge.nights import current_runs, last_nights, listed_run, nights_among
from nightrig.values.causes import NightSummary
from nightrig.values.plan import Plan
from nightrig.values.result import CHECK_PREFIX, FAILING, JobResult, RunResult, Verdict
from nightrig.values.site import (
    Flakiness,
    JobNight,
    ListedRun,
    NotableTests,
    Overview,
    SiteEntry,
    SlowTest,
)

_SHOWN_TESTS = 10
_MOST_FLAKES = 50
"""When more tests of a job than this begin failing on one night, it is not counted as flakiness."""


def entry_of(folder: str, plan: Plan, run: RunResult) -> SiteEntry:
    """Returns what the site keeps of the run in this folder of the store."""
    listed = listed_run(folder, plan, run)
    if listed.kind not in ("night", "selection"):
        return SiteEntry(run=listed)
    return SiteEntry(run=listed, summary=summary_of(run), tests={job.id: _notable(job) for job in run.jobs})


def _notable(job: JobResult) -> NotableTests:
    tests = [test for test in job.tests if not test.id.startswith(CHECK_PREFIX)]
    failing = [test for test in tests if test.outcome in FAILING and test.outcome != "not_run"]
    began = tuple(test.id for test in failing if not test.since)
    slowest = heapq.nlargest(_SHOWN_TESTS, tests, key=lambda test: test.duration)
    notable = NotableTests(
        flaky=tuple(test.id for test in tests if test.outcome == "flaky")[:_MOST_FLAKES],
        began_failing=began if len(began) <= _MOST_FLAKES else None,
        slowest={test.id: round(test.duration, 2) for test in slowest if test.duration >= 0.1},
    )
    if not (before := job.comparison):
        return notable
    again = (test.id for test in failing if test.since == before.previous)
    not_recovered = (*again, *before.vanished, *before.newly_skipped)
    return replace(
        notable,
        previous=before.previous,
        changed=bool(before.changes),
        not_recovered=not_recovered if len(not_recovered) <= 4 * _MOST_FLAKES else None,
    )


def overview_of(runs: Sequence[ListedRun], entries: Sequence[SiteEntry], names: dict[str, str]) -> Overview:
    """Returns the overview of these runs. `entries` has each try of the `shown_runs`, oldest first."""
    nights = nights_among(runs)
    by_folder = {entry.run.folder: entry for entry in entries}
    summaries = {entry.run.folder: entry.summary for entry in entries if entry.summary}
    results = {
        run.folder: {job.id: JobNight(run, job) for job in summaries[run.folder].jobs}
        for run in nights
        if run.folder in summaries
    }
    current = {
        job: result
        for job, run in current_runs(nights).items()
        if (result := results.get(run.folder, {}).get(job))
    }
    columns = (
        {job: result for run in night for job, result in results.get(run.folder, {}).items()}
        for night in last_nights(nights)
    )
    slow = (
        SlowTest(test=test, job=job, seconds=seconds, run=night.run)
        for job, night in current.items()
        for test, seconds in by_folder[night.run.folder].tests.get(job, NotableTests()).slowest.items()
    )
    return Overview(
        verdict=_verdict(current.values(), summaries),
        current=current,
        nights=tuple(filter(None, columns)),
        causes=open_causes([_of_jobs(summaries[folder], current) for folder in results]),
        flakiest=_flakiest(entries, current),
        slowest=tuple(heapq.nlargest(_SHOWN_TESTS, slow, key=lambda test: test.seconds)),
        runs=tuple(sorted(runs, key=lambda run: run.order, reverse=True)),
        names=names,
    )


def _verdict(current: Collection[JobNight], summaries: Mapping[str, NightSummary]) -> Verdict:
    """Returns the verdict of the jobs together. A run can be an error although all of its jobs passed."""
    verdicts = {night.job.verdict for night in current}
    for summary in (summaries[night.run.folder] for night in current):
        if all(job.verdict == "pass" for job in summary.jobs):
            verdicts.add(summary.verdict)
    return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "error"


def _of_jobs(night: NightSummary, jobs: Collection[str]) -> NightSummary:
    """Returns the night with only these jobs, and their causes."""
    if all(job.id in jobs for job in night.jobs):
        return night
    causes = (replace(cause, jobs=tuple(job for job in cause.jobs if job in jobs)) for cause in night.causes)
    return replace(
        night,
        jobs=tuple(job for job in night.jobs if job.id in jobs),
        causes=tuple(cause for cause in causes if cause.jobs),
    )


_Try = tuple[ListedRun, NotableTests, bool]
"""One try of a job's night, with whether all of its tests ran."""


def _flakiest(entries: Sequence[SiteEntry], jobs: Collection[str]) -> tuple[Flakiness, ...]:
    tries: dict[str, list[_Try]] = defaultdict(list)
    for entry in entries:
        for job in entry.summary.jobs if entry.summary else ():
            if job.id in jobs and job.id in entry.tests:
                tries[job.id].append((entry.run, entry.tests[job.id], job.answered))
    found = (test for job, own in tries.items() for test in _flaky_tests(job, own))
    return tuple(
        heapq.nlargest(
            _SHOWN_TESTS, found, key=lambda test: (test.retried + test.lone_failures, test.last.order)
        )
    )


def _flaky_tests(job: str, tries: Sequence[_Try]) -> Iterator[Flakiness]:
    """Yields the tests that passed when they ran again, or that failed for one night only.

    One such night can be a fault that was fixed at once. So it counts alone only if nothing had changed.
    """
    retried = {(test, run.id): run for run, tests, _ in tries for test in tests.flaky}
    lone: dict[tuple[str, str], ListedRun] = {}
    unexplained: set[str] = set()
    for (run, tests, _), (later_run, later, answered) in pairwise(tries):
        if not answered:
            continue
        if later_run.id == run.id and later.began_failing is not None:
            passed = (test for test in tests.began_failing or () if test not in later.began_failing)
            retried |= {(test, run.id): run for test in passed}
        elif tests.previous and later.previous == run.id and later.not_recovered is not None:
            recovered = [test for test in tests.began_failing or () if test not in later.not_recovered]
            lone |= {(test, run.id): run for test in recovered}
            unexplained.update(() if tests.changed or later.changed else recovered)
    retries, lone_failures = (Counter(test for test, _ in each) for each in (retried, lone))
    last = {test: run for (test, _), run in sorted((retried | lone).items(), key=lambda each: each[1].order)}
    nights = len({run.id for run, _, _ in tries})
    for test, run in last.items():
        if retries[test] or lone_failures[test] > 1 or test in unexplained:
            yield Flakiness(
                test=test,
                job=job,
                retried=retries[test],
                lone_failures=lone_failures[test],
                nights=nights,
                last=run,
            )
