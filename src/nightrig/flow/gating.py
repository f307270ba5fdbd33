"""Starts a gate from its reference: the run of `--against`, whose jobs and locks it takes.

Each job's folder gets a copy of the reference's lock and result, so that the gate can be judged anywhere.
"""

import os
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.config.jobs import check_swaps, find_jobs, job_of_lock, select, takes_backend
from nightrig.config.overrides import split_target
from nightrig.config.project import Project
from nightrig.errors import ConfigError, NightrigError, short_list
from nightrig.flow.named_runs import age_note, incompleteness, open_run
from nightrig.flow.run_folder import RunFolder
from nightrig.flow.stored_run import REFERENCE_LOCK, REFERENCE_RESULT, StoredRun, job_key
from nightrig.values.base import Say, encode
from nightrig.values.job import Job
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice
from nightrig.values.result import RunResult


@dataclass(frozen=True)
class ReferenceRun:
    """The run with which a gate is compared, and the jobs that the gate takes from it."""

    files: StoredRun
    result: RunResult
    locks: dict[str, Lock]
    jobs: list[Job]
    choice: Choice
    """What the command line chose, with the run's location in place of `latest` or a name."""

    @staticmethod
    def open(project: Project, choice: Choice, store: str, say: Say) -> "ReferenceRun":
        if not (choice.sources or choice.patches or choice.backend):
            raise ConfigError(
                "--against needs the change to test: give --backend, --source or --patch. "
                "`nightrig diff` compares two finished runs"
            )
        files = open_run(choice.against, project.host(), store, say, choice)
        plan, result = files.plan(), files.result()
        if (problem := incompleteness(files, plan, choice)) or result is None:
            raise ConfigError(f"a gate needs a complete run, and {plan.id} is not one: {problem}")
        # A job with no lock is another tool's JUnit file.
        locks = {job.id: lock for job in select(plan.jobs, choice) if (lock := files.lock(job.id))}
        notes = tuple(filter(None, [age_note(plan), _untested_note(project, choice, plan.id, locks)]))
        jobs = [replace(job_of_lock(project, lock, choice), notes=notes) for lock in locks.values()]
        check_swaps(project, choice, jobs)
        if choice.backend and not any(takes_backend(job.device, choice.backend) for job in jobs):
            raise ConfigError(
                f"no selected job of the run {plan.id} has a backend that --backend can replace"
            )
        return ReferenceRun(files, result, locks, jobs, replace(choice, against=files.url))

    def swap_code(
        self, jobs: Sequence[Job], cache: Cache, say: Say, refresh: bool
    ) -> dict[str, Lock | NightrigError]:
        """Returns the locks of these jobs with the change in them. It takes the place of resolving."""
        from nightrig.resolve.swaps import CodeSwap, swap_code

        suites = {split_target(place)[0] for place in self.choice.sources}
        swaps = [
            CodeSwap(
                self.locks[job.id],
                job,
                source=not suites.isdisjoint({"", job.axes["suite"]}),
                backend=takes_backend(job.device, self.choice.backend),
            )
            for job in jobs
        ]
        return swap_code(swaps, cache, say, refresh)

    def refuse_as_output(self, folder: Path) -> None:
        """Raises ConfigError if writing a run into `folder` would move this run away."""
        if os.path.realpath(folder) == os.path.realpath(self.files.url):
            raise ConfigError(f"{folder} is the run of --against: choose another --out")

    def save(self, folder: RunFolder) -> None:
        """Copies the lock, the blobs and the result of each job into the gate's folder."""
        for job in self.result.jobs:
            if lock := self.locks.get(job.id):
                folder.copy_blobs(lock, self.files)
                folder.store.put(job_key(job.id, REFERENCE_LOCK), encode(lock))
                folder.store.put(job_key(job.id, REFERENCE_RESULT), encode(replace(self.result, jobs=(job,))))


def _untested_note(project: Project, choice: Choice, run: str, tested: Container[str]) -> str:
    """Names the selected jobs of today's matrix that the run does not have, if there are any."""
    try:
        jobs = find_jobs(project, replace(choice, sources=(), patches=(), backend=""))
    except ConfigError:  # A gate needs no matrix.
        return ""
    missing = [job.id for job in jobs if job.id not in tested]
    return f"not tested, as the run {run} has no such job: {short_list(missing, 5)}" if missing else ""
