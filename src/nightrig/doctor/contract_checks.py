"""Tries a profile's backend contract in a real job's environment, and reports on each line."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.errors import Cancelled, NightrigError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.job_runner import JobRunner
from nightrig.report.progress import Progress, StepsOnly
from nightrig.resolve import resolve
from nightrig.runtime import open_runtime
from nightrig.runtime.base import Diagnosis
from nightrig.values.attempt import Skips
from nightrig.values.events import Check, End, Event, Exit, Infrastructure, Table
from nightrig.values.job import Job
from nightrig.values.plan import Choice
from nightrig.values.suite import Suite

_SUITE = Suite(install=("numpy",), setup=("python -m nightrig.agent.contract_check",), commands={})
"""It installs the same packages as `smoke`, so the two share an environment."""


def check_contract(
    project: Project, cache: Cache, name: str, jobs: list[Job], runtime: str
) -> list[Diagnosis]:
    """Installs torch and the backend as the device's first job has them, and runs the checks there."""
    job = next((job for job in jobs if job.axes["device"] == name and job.axes["torch"] != "none"), None)
    releases = [torch for row in project.device(name).releases for torch in row.torch]
    try:
        if not job and releases:
            job = find_jobs(project, Choice(devices=(name,), suites=("smoke",), torches=(releases[0],)))[0]
        if not job:
            detail = f"{name}: it was not tried, because no job names a torch for this device"
            return [Diagnosis("contract", "warning", detail, f"Add a {name} job to the matrix.")]
        events = _run(project, cache, replace(job, id=f"{name}-contract", suite=_SUITE), runtime)
    except Cancelled:
        raise
    except NightrigError as error:
        return [Diagnosis("contract", "problem", f"{name}: {error}", _fix_environment(name))]
    return list(_diagnoses(name, events))


def _run(project: Project, cache: Cache, job: Job, runtime: str) -> list[Event]:
    progress = StepsOnly(Progress(()))
    progress.say(f"trying the contract of {job.axes['device']} with torch {job.axes['torch']}")
    lock = resolve([job], cache, progress.say)[job.id]
    if isinstance(lock, NightrigError):
        raise lock
    opened = open_runtime(runtime, project.host(), cache)
    with tempfile.TemporaryDirectory(prefix="nightrig-doctor-") as folder, on_signals() as cancel:
        executor = Executor(project, cache, opened, progress, cancel)
        runner = JobRunner(executor, lock, JobFolder(Path(folder), executor.mask), "doctor", keep_cores=False)
        if unless_cancelled(runner.prepare, cancel):
            runner.run_suite(Skips(), {})
        if cancel.is_set():
            raise Cancelled
        return runner.events()


def _diagnoses(name: str, events: list[Event]) -> Iterator[Diagnosis]:
    """Yields a line for each check that ran, and a problem if the attempt ended in any other way."""
    rows = [row for event in events if isinstance(event, Table) for row in event.rows]
    for line, state, detail, fix in rows:
        yield msgspec.convert(
            {"check": "contract", "state": state, "detail": f"{name} {line}: {detail}", "fix": fix}, Diagnosis
        )
    if any(state == "problem" for _, state, _, _ in rows):
        return
    troubles = [event.message for event in events if isinstance(event, Check | Infrastructure)]
    troubles += [event.error for event in events if isinstance(event, Exit) and event.error]
    if not troubles and not (rows and any(isinstance(event, End) for event in events)):
        troubles.append("the checks did not finish")
    for trouble in troubles:
        yield Diagnosis("contract", "problem", f"{name}: {trouble}", _fix_environment(name))


def _fix_environment(name: str) -> str:
    return f"Correct images/{name}.yaml. `nightrig run --device {name} --suite smoke` keeps the whole log."
