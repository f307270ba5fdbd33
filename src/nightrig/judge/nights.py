"""Decides which runs of a store are nights, and which of them show the present state of each job.

Several matrices or devices may share a store, so one night can consist of several runs.
A list of runs always starts with the oldest.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import PurePosixPath

from nightrig.judge.attempts import BUDGET_ENDED
from nightrig.values.plan import Limits, Plan
from nightrig.values.result import JobResult, RunResult
from nightrig.values.site import ListedRun, RunKind

SHOWN_NIGHTS = 30


def kind_of(plan: Plan, run: RunResult | None) -> RunKind:
    """Returns what kind of run this is. Without its result, a budget is taken to have left no test out."""
    if plan.choice.is_experiment:
        return "gate" if plan.choice.against else "experiment"
    if plan.part or plan.other_jobs or plan.rerun_disabled or plan.limits.keywords:
        return "partial"
    if run and (run.cancelled or any(_was_stopped(job, plan.limits) for job in run.jobs)):
        return "stopped"
    if run and any(job.partial for job in run.jobs):
        return "partial"
    if not any("device" in job.axes for job in plan.jobs):
        return "imported"
    return "selection" if plan.choice.only or plan.choice.suites or plan.choice.torches else "night"


def _was_stopped(job: JobResult, limits: Limits) -> bool:
    """Returns whether a limit ended the job. With a budget, a job that has another error was not stopped."""
    if limits.fail_fast:
        return job.partial or job.interrupted
    return bool(limits.budget) and (job.partial or any(BUDGET_ENDED in reason for reason in job.reasons))


def listed_run(folder: str, plan: Plan, run: RunResult | None) -> ListedRun:
    return ListedRun(
        folder=folder,
        id=plan.id,
        started=datetime.fromisoformat(plan.started).astimezone(UTC).isoformat(timespec="seconds"),
        kind=kind_of(plan, run),
        verdict=run.verdict if run else None,
        matrix=plan.matrix,
        jobs={job.id: (job.axes.get("device", ""), job.axes.get("suite", "")) for job in plan.jobs},
    )


def nights_among(runs: Iterable[ListedRun]) -> list[ListedRun]:
    """Returns the last try of each night. As for `latest`, selections count only if there is no other."""
    ordered = sorted(runs, key=lambda run: run.order)
    kind = "night" if any(run.kind == "night" for run in ordered) else "selection"
    return list({run.id: run for run in ordered if run.kind == kind}.values())


def last_nights(nights: Sequence[ListedRun]) -> list[list[ListedRun]]:
    """Returns the runs of each of the last nights. Runs of one day with different jobs are one night."""
    columns: list[list[ListedRun]] = []
    for run in reversed(nights):
        same_day = [column for column in columns if column[0].started[:10] == run.started[:10]]
        while any(not run.jobs.keys().isdisjoint(other.jobs) for column in same_day for other in column):
            del same_day[0]
        if same_day:
            same_day[0].insert(0, run)
        elif len(columns) < SHOWN_NIGHTS:
            columns.append([run])
        elif columns[-1][0].started[:10] != run.started[:10]:
            break
    return columns[::-1]


def current_runs(nights: Sequence[ListedRun]) -> dict[str, ListedRun]:
    """Returns the last run of each job, without the jobs that have left their matrix.

    A job that has only stopped reporting is overdue, and stays until the other jobs are 30 days ahead of it.
    """
    if not nights:
        return {}
    start = datetime.fromisoformat(nights[-1].started) - timedelta(days=SHOWN_NIGHTS)
    recent = [run for run in nights if run.started >= start.isoformat()]
    last = {job: place for place, run in enumerate(recent) for job in run.jobs}
    return {
        job: recent[place]
        for job, place in sorted(last.items())
        if not any(
            _replaces(later, recent[place], recent[place].jobs[job][0]) for later in recent[place + 1 :]
        )
    }


def _replaces(later: ListedRun, run: ListedRun, device: str) -> bool:
    """Returns whether `later` ran the same matrix on this device. Another tool's job has no device.

    A matrix has another path on each runner, and two projects can have the same path. So the two runs must
    also have something in common: a job, or a suite if the versions in all job ids have changed.
    """
    old, new = ({job: on for job, on in each.jobs.items() if device in ("", on[0])} for each in (run, later))
    if later.matrix == run.matrix and not set(old.values()).isdisjoint(new.values()):
        return True
    same_name = PurePosixPath(later.matrix).name == PurePosixPath(run.matrix).name
    return same_name and not old.keys().isdisjoint(new)


def shown_runs(runs: Iterable[ListedRun]) -> list[ListedRun]:
    """Returns the runs of the last nights, and the last run of each current job."""
    nights = nights_among(runs)
    shown = {run.folder for night in last_nights(nights) for run in night}
    shown |= {run.folder for run in current_runs(nights).values()}
    return [run for run in nights if run.folder in shown]
