"""Joins the failures of a run's jobs into causes, and compares a night's causes with those of earlier nights.

A list of nights always starts with the oldest.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nightrig.judge.triage import cause_id
from nightrig.values.causes import JobSummary, NightChanges, NightSummary
from nightrig.values.result import CHECK_PREFIX, PASSING, Cause, FirstBad, Group, JobResult, RunResult

_PROBLEM_LIMIT = 300


def causes_of(run: RunResult) -> tuple[Cause, ...]:
    """Returns the run's causes. Those with the most new failures come first, and then the larger ones."""
    places: dict[str, list[tuple[JobResult, Group]]] = {}
    for job in run.jobs:
        for group in job.groups:
            places.setdefault(_id_of(group), []).append((job, group))
    return _in_order(_cause(id, each) for id, each in places.items())


def _in_order(causes: Iterable[Cause]) -> tuple[Cause, ...]:
    return tuple(sorted(causes, key=lambda cause: (-cause.new, -cause.tests, cause.id)))


def _id_of(group: Group) -> str:
    """Returns the id of the group's cause. A run of the first release has stored none."""
    return group.id or cause_id(group.signature)


def _cause(id: str, places: list[tuple[JobResult, Group]]) -> Cause:
    places.sort(key=lambda place: (not place[1].new, _first_bad_run(place[1])))
    groups = [group for _, group in places]
    operators: list[str] = []
    for job, group in places:
        members = set(group.tests) if job.explanations else set()
        operators += (name for each in job.explanations if each.test in members for name in each.operators)
    return Cause(
        id=id,
        title=groups[0].signature,
        category=groups[0].category,
        jobs=tuple(dict.fromkeys(job.id for job, _ in places)),
        tests=sum(len(group.tests) for group in groups),
        new=sum(group.new for group in groups),
        first_bad=groups[0].new_first_bad or groups[0].first_bad,
        operators=tuple(dict.fromkeys(operators)),
        culprit=next((group.culprit for group in groups if group.culprit), ""),
        example=groups[0].tests[0],
    )


def _first_bad_run(group: Group) -> tuple[bool, str]:
    """Returns a key that sorts the earliest night first, and a group with no history last."""
    night = group.new_first_bad or group.first_bad
    return (False, night.run) if night else (True, "")


def summary_of(run: RunResult) -> NightSummary:
    """Returns the run without its tests."""
    return NightSummary(
        id=run.id,
        location=run.location,
        started=run.started,
        verdict=run.verdict,
        counts=run.counts,
        jobs=tuple(map(_job_summary, run.jobs)),
        causes=causes_of(run),
    )


def _job_summary(job: JobResult) -> JobSummary:
    causes: Counter[str] = Counter()
    for group in job.groups:
        causes[_id_of(group)] += group.new
    gap = _why_unanswered(job)
    return JobSummary(
        id=job.id,
        axes=job.axes,
        verdict=job.verdict,
        counts=job.counts,
        torch=job.torch,
        answered=not gap,
        problem=next(iter(job.reasons), gap).partition("\n")[0][:_PROBLEM_LIMIT] or gap,
        simulated=job.simulated,
        causes=dict(causes),
    )


def _why_unanswered(job: JobResult) -> str:
    """Returns why the job does not show the state of its whole suite, or nothing if it does."""
    checks = (test for group in job.groups for test in group.tests if test.startswith(CHECK_PREFIX))
    if check := next(checks, ""):
        return f"the set-up check {check.removeprefix(CHECK_PREFIX)} failed"
    if job.verdict == "error" or job.interrupted or job.partial or "not_run" in job.counts or not job.counts:
        return "not all of its tests ran"
    return ""


def _last_states(nights: Sequence[NightSummary]) -> dict[str, JobSummary]:
    """Returns each job as it last ran. A job with no answer keeps the causes that it had before."""
    states: dict[str, JobSummary] = {}
    for night in nights:
        for job in night.jobs:
            before = states[job.id].causes if job.id in states and not job.answered else {}
            causes = before | {id: max(new, before.get(id, 0)) for id, new in job.causes.items()}
            states[job.id] = replace(job, causes=causes)
    return states


def open_causes(nights: Sequence[NightSummary]) -> tuple[Cause, ...]:
    """Returns the causes that some job of these nights still has, also in a job that gave no answer since.

    A cause whose jobs keep no history gets the first of these nights as its first bad night.
    """
    # By its id and a job's id: the cause as it was when that job last had it.
    last_seen: dict[tuple[str, str], Cause] = {}
    for night in nights:
        answered = {job.id for job in night.jobs if job.answered}
        torches = {job.id: job.torch for job in night.jobs}
        tonight: dict[tuple[str, str], Cause] = {}
        for cause in night.causes:
            before = last_seen.get((cause.id, cause.jobs[0]), cause)
            guess = FirstBad(night.id, night.started[:10], torches.get(cause.jobs[0], ""))
            dated = replace(cause, first_bad=cause.first_bad or before.first_bad or guess)
            tonight |= {(cause.id, job.id): dated for job in night.jobs if cause.id in job.causes}
        last_seen = {key: cause for key, cause in last_seen.items() if key[1] not in answered} | tonight
    by_id: dict[str, dict[str, Cause]] = {}
    for (id, job_id), cause in last_seen.items():
        by_id.setdefault(id, {})[job_id] = cause
    states = _last_states(nights)
    return _in_order(_joined(by_job, states) for by_job in by_id.values())


def _joined(by_job: dict[str, Cause], states: dict[str, JobSummary]) -> Cause:
    """Joins one cause from several runs. A run's count of tests is shared equally among its jobs."""
    causes = sorted(by_job.values(), key=lambda each: (not each.new, each.first_bad and each.first_bad.run))
    new = sum(states[job].causes[cause.id] for job, cause in by_job.items())
    return replace(
        causes[0],
        jobs=tuple(dict.fromkeys(job for job in (*causes[0].jobs, *by_job) if job in by_job)),
        tests=max(new, round(sum(cause.tests / len(cause.jobs) for cause in causes))),
        new=new,
        operators=tuple(dict.fromkeys(name for cause in causes for name in cause.operators)),
        culprit=next((cause.culprit for cause in causes if cause.culprit), ""),
    )


def changes_between(earlier: Sequence[NightSummary], night: NightSummary) -> NightChanges:
    """Returns what is different tonight. Each job is compared with the last night on which it ran."""
    before, after = _last_states(earlier), _last_states([*earlier, night])
    had_new = {id for job in before.values() for id, new in job.causes.items() if new}
    last = {job.id: before[job.id] for job in night.jobs if job.id in before}
    grown = {
        id
        for job in night.jobs
        for id, new in job.causes.items()
        if new > (last[job.id].causes.get(id, 0) if job.id in last else 0)
    }
    ended = {id for job in last.values() for id in job.causes}
    ended -= {id for job in night.jobs for id in after[job.id].causes}
    # The jobs of other runs in the store may still have the cause.
    last_seen = {
        cause.id: replace(cause, jobs=jobs)
        for each in earlier
        for cause in each.causes
        if cause.id in ended and (jobs := tuple(job for job in cause.jobs if job in last))
    }
    return NightChanges(
        new=tuple(cause for cause in night.causes if cause.id in grown and cause.id not in had_new),
        spread=tuple(cause for cause in night.causes if cause.id in grown and cause.id in had_new),
        fixed=tuple(last_seen.values()),
        troubled=tuple(job for job in night.jobs if job.problem and _is_new_problem(job, last.get(job.id))),
        recovered=tuple(
            job for job in night.jobs if not job.problem and job.id in last and last[job.id].problem
        ),
    )


def _is_new_problem(job: JobSummary, before: JobSummary | None) -> bool:
    return before is None or not before.problem or before.answered != job.answered


def with_proved_fixes(changes: NightChanges, run: RunResult) -> NightChanges:
    """Moves each fixed cause to `gone`, unless its example has passed in each of its jobs that has it.

    For a file that could not be collected, it is enough that one of its tests has passed.
    """
    wanted = {cause.example for cause in changes.fixed}
    passed: dict[tuple[str, str], bool] = {}
    for job in run.jobs if wanted else ():
        for test in job.tests:
            for name in wanted.intersection((test.id, test.id.partition("::")[0])):
                passed[job.id, name] = passed.get((job.id, name)) or test.outcome in PASSING

    def is_proved(cause: Cause) -> bool:
        found = [passed[job, cause.example] for job in cause.jobs if (job, cause.example) in passed]
        return all(found) if found else cause.example.startswith(CHECK_PREFIX)

    gone = tuple(cause for cause in changes.fixed if not is_proved(cause))
    return replace(changes, fixed=tuple(filter(is_proved, changes.fixed)), gone=gone)
