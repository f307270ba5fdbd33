"""The `diff` command: reads two runs, or two jobs, and compares them."""

import re
from dataclasses import dataclass

from nightrig.errors import ConfigError, suggest
from nightrig.flow.named_runs import locate_for_job, open_run
from nightrig.flow.stored_run import StoredRun
from nightrig.judge.diff import JobSide, diff_job, diff_missing_job, pair_jobs
from nightrig.values.base import Say
from nightrig.values.diff import RunDiff
from nightrig.values.host import Host
from nightrig.values.plan import Choice
from nightrig.values.result import JobResult, RunResult, Verdict

_ONE_JOB = re.compile(r"(.+)/jobs/([^/]+)/?")


@dataclass(frozen=True)
class ComparedRun:
    """One argument of `diff`: a run, or one of its jobs."""

    files: StoredRun
    result: RunResult
    only: str = ""

    @property
    def jobs(self) -> dict[str, JobResult]:
        return {job.id: job for job in self.result.jobs if self.only in ("", job.id)}

    def side(self, job: JobResult) -> JobSide:
        return JobSide(job, self.files.lock(job.id))


def open_compared(text: str, host: Host, store: str, say: Say) -> ComparedRun:
    """Opens `RUN`, or `RUN/jobs/JOB`."""
    one_job = _ONE_JOB.fullmatch(text)
    if one_job and StoredRun.find(text, host):
        one_job = None  # It is a run in a folder that happens to be called `jobs`.
    location = locate_for_job(one_job[1], host, store, say, one_job[2]) if one_job else text
    files = open_run(location, host, store, say)
    result = files.result()
    if result is None:
        raise ConfigError(f"{files.url} has no run.json: it is a saved plan, or a run that has not ended")
    run = ComparedRun(files, result, one_job[2] if one_job else "")
    if run.only and not run.jobs:
        hint = suggest(run.only, (job.id for job in result.jobs))
        raise ConfigError(f"the run {result.id} has no job {run.only!r}; {hint}")
    return run


def diff_runs(before: ComparedRun, after: ComparedRun) -> RunDiff:
    """Compares each job with its partner. A job that the second run has lost makes it worse."""
    old, new = before.jobs, after.jobs
    if before.only and after.only:
        partners = {after.only: before.only}
    else:
        partners = pair_jobs(*({job.id: job.axes for job in jobs.values()} for jobs in (old, new)))
    if not partners and len(old) == len(new) == 1:
        partners = dict(zip(new, old, strict=True))
    if not partners:
        raise ConfigError(
            "no job of the first run can be paired with one of the second: "
            "name two jobs, as in `nightrig diff RUN/jobs/JOB RUN/jobs/JOB`"
        )
    jobs = [
        diff_job(before.side(old[partners[id]]) if id in partners else None, after.side(job))
        for id, job in new.items()
        if id in partners or not before.only
    ]
    notes = []
    unpaired = [] if after.only else [job for job in old.values() if job.id not in partners.values()]
    for job in unpaired:
        if _was_selected(job, after):
            jobs.append(diff_missing_job(job))
        else:
            notes.append(f"{job.id} is not compared, because the second run did not select it")
    verdicts = {job.verdict for job in jobs}
    verdict: Verdict = "pass" if verdicts == {"pass"} and not after.result.cancelled else "error"
    return RunDiff(
        before=before.result.id,
        after=after.result.id,
        verdict="fail" if "fail" in verdicts else verdict,
        notes=(*notes, *(["the second run was cancelled"] if after.result.cancelled else [])),
        jobs=tuple(jobs),
    )


def _was_selected(job: JobResult, run: ComparedRun) -> bool:
    """Returns whether the run's command line would have chosen the job, if its matrix had it."""
    plan = run.files.plan() if run.files.store.exists("plan.json") else None
    choice = plan.choice if plan else Choice()
    axes = ("device", choice.devices), ("suite", choice.suites), ("torch", choice.torches)
    if (plan and plan.part) or choice.only or choice.repeats:
        return False
    return all(not values or job.axes.get(axis) in values for axis, values in axes)
