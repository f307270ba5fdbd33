"""The main job, from its first stage to its last."""

import contextlib
import os
import shlex
from pathlib import Path

from msgspec.structs import replace

from nightrig.concurrency import GRACE, in_parallel, on_signals, unless_cancelled
from nightrig.errors import Cancelled, ExitCode, InfrastructureError, NightrigError
from nightrig.flow import planning
from nightrig.flow.executor import Executor
from nightrig.flow.job_runner import JobRunner
from nightrig.flow.masking import Mask
from nightrig.flow.publishing import Publisher
from nightrig.flow.run_folder import RunFolder
from nightrig.flow.run_setup import RunRequest, RunSetup, open_request
from nightrig.flow.stores import history_store
from nightrig.judge.baselines.reading import skips_for
from nightrig.judge.control import candidates
from nightrig.report.progress import display
from nightrig.runtime import open_runtime, secret_values
from nightrig.values.attempt import Skips
from nightrig.values.plan import Planned
from nightrig.values.result import JobResult, RunResult

CONTROLS_PER_GROUP = 3


def run(request: RunRequest) -> tuple[RunResult, Path, ExitCode]:
    opening = open_request(request)
    project, plan, host = opening.project, opening.plan, opening.project.host()
    folder = RunFolder(opening.folder, Mask(secret_values(host)))
    cache = planning.open_cache(host, folder.store, history_store(project, plan.store))
    publisher = Publisher(project, folder, plan, cache)
    runtime = open_runtime(plan.runtime, host, cache)
    with on_signals() as cancel, display([job.id for job in plan.jobs]) as progress:
        executor = Executor(project, cache, runtime, progress, cancel, request.device_ids)
        work = _Work(request, opening, executor, publisher)
        unless_cancelled(work.check_host, cancel, grace=0)
        with folder.held():
            work.open_folder()
            with contextlib.suppress(Cancelled):
                unless_cancelled(work.resolve, cancel, grace=0)
                unless_cancelled(work.run_jobs, cancel, GRACE)
                if request.bisect_seconds and not cancel.is_set():
                    unless_cancelled(work.bisect, cancel, GRACE)
            try:
                result, code = publisher.finish(work.results(), cancel)
            except OSError as error:
                raise InfrastructureError(_mendable(error, folder)) from None
    return result, folder.path, code


def _mendable(error: Exception, folder: RunFolder) -> str:
    """For a full disk and the like, which lose no finished result."""
    return f"{error}; once that is mended: nightrig run --resume {shlex.quote(str(folder.path))}"


class _Work:
    def __init__(
        self, request: RunRequest, opening: RunSetup, executor: Executor, publisher: Publisher
    ) -> None:
        self._request = request
        self._opening = opening
        self._executor = executor
        self._publisher = publisher
        self._folder = publisher.folder
        self._results: dict[str, JobResult] = {}

    def check_host(self) -> None:
        """Fail in seconds, before any download, if the store does not work or no job's device is here."""
        self._executor.runtime.sweep()
        errors = []
        for job in self._opening.jobs:
            try:
                self._executor.require(job.settings)
                break
            except InfrastructureError as error:
                errors.append(error)
        if errors and len(errors) == len(self._opening.plan.jobs):
            raise errors[0]
        self._publisher.check()

    def open_folder(self) -> None:
        if self._opening.in_place:
            self._folder.withdraw_reports()
        else:
            self._folder.make_room()
            if self._opening.source:
                planning.adopt(self._opening.source, self._folder, self._opening.plan)
        self._folder.write_plan(self._opening.plan)
        for line in (
            f"run {self._opening.plan.id} in {os.path.relpath(self._folder.path)}",
            *self._opening.notes,
            *self._executor.runtime.notes,
        ):
            self._executor.progress.say(line)

    def resolve(self) -> None:
        executor, publisher = self._executor, self._publisher
        if self._opening.jobs:
            publisher.plan, locks = planning.lock_jobs(
                publisher.plan,
                self._opening.jobs,
                executor.cache,
                executor.runtime.pin,
                executor.progress.say,
                self._request.refresh,
            )
            planning.save_locks(
                self._folder, publisher.plan, locks, executor.cache, publisher.records, saved=False
            )

    def run_jobs(self) -> None:
        jobs = self._publisher.plan.jobs
        in_parallel(self._run_job, jobs, self._request.parallel or self._parallel(jobs))

    def bisect(self) -> None:
        """After all jobs, so that it delays no test."""
        from nightrig.repro.unattended import bisect_new

        request, jobs = self._request, list(self._results.values())
        plan = self._publisher.plan
        bisect_new(self._executor, self._folder, plan, jobs, request.bisect_seconds, request.device_ids)

    def results(self) -> list[JobResult]:
        """Of every planned job. One that a cancel caught is judged by what it had written."""
        for job in self._publisher.plan.jobs:
            if job.id not in self._results:
                self._folder.job(job.id).recover(patience=0)
                self._results[job.id] = self._publisher.judge(job, "cancelled", with_history=False)
                self._publisher.job_ended(self._results[job.id], upload=False)
        return [self._results[job.id] for job in self._publisher.plan.jobs]

    def _parallel(self, jobs: tuple[Planned, ...]) -> int:
        """Enough jobs to keep every chip busy."""
        if self._executor.runtime.schedules:
            return len(jobs)
        locks = {job.axes["device"]: lock for job in jobs if (lock := self._folder.job(job.id).lock())}
        return max(1, sum(self._executor.chips(lock.settings) for lock in locks.values()))

    def _run_job(self, job: Planned) -> None:
        cancel = self._executor.cancel
        if cancel.is_set():
            return
        try:
            result = self._run_and_judge(job)
            self._results[job.id] = result
            self._executor.progress.finish(result, self._folder.job(job.id).log_file)
            self._publisher.job_ended(result, upload=not cancel.is_set())
        except Cancelled:
            return
        except (OSError, NightrigError) as error:
            self._results[job.id] = self._publisher.judge(job, _mendable(error, self._folder))

    def _run_and_judge(self, job: Planned) -> JobResult:
        publisher, plan, folder = self._publisher, self._publisher.plan, self._folder.job(job.id)
        lock = folder.lock()
        if lock is None:
            return publisher.judge(job)
        records = publisher.records(job.id)
        tables = records[-1].tables if records else ()
        runner = JobRunner(
            self._executor, lock, folder, plan.id, machine_shard=plan.shard, previous_tables=tables
        )
        rejoined = runner.recover()
        if (runner.unfinished_shards() or rejoined) and runner.prepare():
            baseline = publisher.baseline(lock)
            skips = skips_for(baseline, lock.settings, publisher.today) if baseline else Skips()
            runner.run_suite(replace(skips, inverted=plan.rerun_disabled), self._folder.durations(job.id))
        result = publisher.judge(job)
        tests = candidates(result, lock, CONTROLS_PER_GROUP)
        if (
            not (runner.prepared and self._request.control_seconds and tests)
            or self._executor.cancel.is_set()
        ):
            return result
        self._executor.step(job.id, f"rerunning {len(tests)} of the new failures on the CPU")
        runner.run_control(tests, self._request.control_seconds)
        return publisher.judge(job)
