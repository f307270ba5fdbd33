"""The `run` command, from its first stage to its last."""

import contextlib
import os
import shlex
import threading
import time
from pathlib import Path

from msgspec.structs import replace

from nightrig.concurrency import Stop, in_parallel, on_signals, unless_cancelled
from nightrig.errors import Cancelled, ExitCode, InfrastructureError, NightrigError
from nightrig.flow import planning
from nightrig.flow.channels import open_channels
from nightrig.flow.executor import Executor
from nightrig.flow.gate_reruns import GateReruns
from nightrig.flow.job_runner import JobRunner
from nightrig.flow.judging import FolderJudge, error_text, locked_baseline
from nightrig.flow.pacing import JobPacer, RunPacer
from nightrig.flow.publishing import Publisher
from nightrig.flow.run_folder import RunFolder
from nightrig.flow.run_setup import RunRequest, RunSetup, open_request
from nightrig.flow.stores import history_store, remember_store
from nightrig.judge.attempts import BUDGET_ENDED
from nightrig.judge.baselines.reading import listed_tests, skips_for
from nightrig.judge.control import candidates
from nightrig.judge.forecast import forecast_from
from nightrig.judge.history import record_of
from nightrig.judge.nights import kind_of
from nightrig.masking import Mask
from nightrig.prepare.variables import secret_values
from nightrig.report.progress import Progress, StepsOnly, display
from nightrig.runtime import open_runtime
from nightrig.values.attempt import Forecast, Skips
from nightrig.values.lock import Lock
from nightrig.values.plan import Limits, Planned
from nightrig.values.result import FAILING, JobResult, RunResult

CONTROLS_PER_GROUP = 3
"""How many new failures of each group are run again on the CPU."""

EXPLAIN_SECONDS = 600
"""The default time for explaining the failures of one accelerator job."""

_NOT_READY = f"{BUDGET_ENDED} before this job could report"


def run(request: RunRequest) -> tuple[RunResult, Path, ExitCode]:
    """Runs the requested jobs. After a cancel it still reports what has finished."""
    setup = open_request(request)
    with on_signals() as cancel, display([job.id for job in setup.plan.jobs]) as progress:
        pacer = RunPacer(setup.plan.limits, request.started, len(setup.plan.jobs), cancel)
        current = Run(request, setup, progress, cancel, pacer)
        unless_cancelled(current.check_host, cancel, grace=0)
        with current.folder.held():
            current.open_folder()
            with contextlib.suppress(Cancelled):
                unless_cancelled(current.resolve_jobs, pacer.out_of_time, grace=0)
                unless_cancelled(current.read_history, pacer.out_of_time, grace=0)
                unless_cancelled(current.run_jobs, pacer.out_of_time)
                unless_cancelled(current.explain_new_failures, pacer.out_of_time)
                unless_cancelled(current.bisect_new_failures, pacer.out_of_time)
            result, code = current.report_and_publish()
    return result, current.folder.path, code


class Run:
    """Holds the state that the stages of one run share. Each public method is a stage."""

    def __init__(
        self,
        request: RunRequest,
        setup: RunSetup,
        progress: Progress,
        cancel: threading.Event,
        pacer: RunPacer,
    ) -> None:
        project, plan, host = setup.project, setup.plan, setup.project.host()
        self.folder = RunFolder(setup.folder, Mask(secret_values(host)))
        self._request = request
        self._setup = setup
        self._plan = plan
        self._progress = progress
        self._cancel = cancel
        self._pacer = pacer
        self._store = history_store(project, plan.store)
        self._cache = cache = planning.open_cache(host, self.folder.store, self._store)
        self._runtime = open_runtime(plan.runtime, host, cache)
        self._executor = Executor(project, cache, self._runtime, progress, pacer.stop, request.device_ids)
        self._judge = FolderJudge(project, self.folder, plan, cache)
        self._publisher = Publisher(project, self.folder, plan, cache, self._store, upload=bool(plan.store))
        self._results: dict[str, JobResult] = {}
        self._misconfigured: set[str] = set()

    def check_host(self) -> None:
        """Fails in seconds, before any download, if no job's device is here or the store does not work."""
        self._runtime.sweep()
        errors = []
        for job in self._setup.unresolved:
            try:
                self._executor.require(job.settings)
                break
            except InfrastructureError as error:
                errors.append(error)
        if errors and len(errors) == len(self._plan.jobs):
            raise errors[0]
        if self._plan.store:
            self._check_store()
        self._check_addresses()

    def _check_addresses(self) -> None:
        """Refuses a night whose message could not be sent, because silence means that nothing changed.

        A machine that runs a saved plan may lack the addresses, and leave the message to `report`.
        """
        kind = kind_of(self._plan, None)
        if kind in ("night", "selection"):
            _, errors = open_channels(self._setup.project.host())
            if errors and kind == "night" and not self._setup.saved_plan:
                raise errors[0]
            for error in errors:
                self._progress.say(str(error))

    def _check_store(self) -> None:
        try:
            self._store.check()
        except NightrigError as error:
            if not self._plan.choice.against:
                raise
            # A gate only needs to read the store, and is often given no right to do more.
            self._progress.say(f"this gate is not uploaded: {error}")
            self._plan = plan = replace(self._plan, store="")
            self._publisher = Publisher(
                self._setup.project, self.folder, plan, self._cache, None, upload=False
            )
        remember_store(self._plan.store)

    def open_folder(self) -> None:
        """Writes the plan before any job starts, so that a job that never reports is an error."""
        if self._setup.in_place:
            self.folder.withdraw_reports()
        else:
            self.folder.make_room()
        if self._setup.saved_plan:
            planning.copy_plan(self._setup.saved_plan, self.folder, self._plan)
        self.folder.write_plan(self._plan)
        where = f"run {self._plan.id} in {os.path.relpath(self.folder.path)}"
        hidden = self._setup.project.hidden_settings()
        for line in filter(None, (where, hidden, *self._setup.notes, *self._runtime.notes)):
            self._progress.say(line)

    def resolve_jobs(self) -> None:
        """Gives a lock to each job that has none."""
        if not self._setup.unresolved:
            return
        if self._setup.reference:
            self._setup.reference.save(self.folder)
        self._plan, locks = planning.lock_jobs(
            self._plan,
            self._setup.unresolved,
            self._cache,
            self._runtime.pin,
            self._progress.say,
            self._request.refresh,
            self._setup.reference,
        )
        self.folder.write_plan(self._plan)
        for lock in locks:
            planning.save_lock(self.folder, lock, self._cache)

    def read_history(self) -> None:
        """Saves each job's history in the run folder, one job at a time to keep the memory small."""
        # Machines that plan for themselves may see different histories, and must still split alike.
        split = {job.id for job in self._setup.unresolved if job.suite.shards != 1 and not self._plan.shard}
        jobs = tuple(self._save_history(job, with_durations=job.id in split) for job in self._plan.jobs)
        self._plan = replace(self._plan, jobs=jobs)
        self.folder.write_plan(self._plan)

    def run_jobs(self) -> None:
        """Runs, judges and uploads each job, as many at once as keep every chip busy."""
        self._pacer.jobs_at_once = self._request.parallel or self._jobs_at_once()
        in_parallel(self._run_job, self._plan.jobs, self._pacer.jobs_at_once)

    def explain_new_failures(self) -> None:
        """Finds out why the new failures fail. It runs after all jobs, so that it delays no test."""
        failed = [job for job in self._results.values() if job.verdict == "fail"]
        in_parallel(self._explain_job, failed, self._pacer.jobs_at_once)

    def _explain_job(self, job: JobResult) -> None:
        seconds, lock = self._request.explain_seconds, self.folder.readable_lock(job.id)
        if seconds is None:  # A job on the CPU has no operator to find, and --fail-fast asks for speed.
            is_wanted = lock and lock.device.type != "cpu" and not self._plan.limits.fail_fast
            seconds = EXPLAIN_SECONDS if is_wanted else 0
        stop = Stop(self._pacer.out_of_time, "explain", at=min(time.time() + seconds, self._pacer.tests_end))
        if self._request.control_seconds and not stop.is_set():
            from nightrig.explain.new_failures import explain_new

            progress, device_ids = StepsOnly(self._progress), self._request.device_ids
            executor = Executor(self._setup.project, self._cache, self._runtime, progress, stop, device_ids)
            explain_new(executor, self.folder, self._plan, job)

    def bisect_new_failures(self) -> None:
        """Looks for the culprits of new failures. It runs after all jobs, so that it delays no test."""
        seconds, device_ids = self._request.bisect_seconds, self._request.device_ids
        self._pacer.stop.clear()  # --fail-fast stops the tests, and not the search for a culprit.
        if seconds and not self._pacer.stop.is_set():
            from nightrig.repro.bisect_new import bisect_new

            jobs = list(self._results.values())
            bisect_new(self._executor, self.folder, self._plan, jobs, seconds, device_ids)

    def report_and_publish(self) -> tuple[RunResult, ExitCode]:
        """Reports every planned job. One that a cancel stopped is judged by what it had written."""
        try:
            results = [self._results.get(job.id) or self._cancelled(job) for job in self._plan.jobs]
            jobs = (
                job if job.error else replace(job, misconfigured=job.id in self._misconfigured)
                for job in self._plan.jobs
            )
            self.folder.write_plan(replace(self._plan, jobs=tuple(jobs)))
            return self._publisher.finish(results, self._cancel)
        except OSError as error:
            raise InfrastructureError(self._with_resume_command(error)) from None

    def _jobs_at_once(self) -> int:
        if self._runtime.schedules:
            return len(self._plan.jobs)
        locks = filter(None, (self.folder.readable_lock(job.id) for job in self._plan.jobs))
        settings = {lock.settings["device"]: lock.settings for lock in locks}
        return max(1, sum(map(self._executor.chips, settings.values())))

    def _run_job(self, job: Planned) -> None:
        """Runs one job. Whatever goes wrong becomes that job's error, and costs no other job anything."""
        if self._cancel.is_set():
            return
        try:
            lock = self.folder.lock(job.id)
            result = self._test_and_judge(job, lock) if lock else self._judge.judge(job)
        except Cancelled:
            return
        except Exception as error:
            result = self._judge.judge(job, self._executor.mask.text(self._with_resume_command(error)))
        self._results[job.id] = result
        self._pacer.job_ended(result)
        self._progress.finish(result, self.folder.job(job.id).log_file)
        self._publisher.job_ended(result, upload=not self._cancel.is_set())

    def _test_and_judge(self, job: Planned, lock: Lock) -> JobResult:
        """Runs the job's remaining tests, and then runs some of its new failures on the CPU."""
        history, pacer = self.folder.history(job.id), self._job_pacer(job, lock)
        tables = history.previous.tables if history and history.previous else ()
        runner = JobRunner(
            self._executor,
            lock,
            self.folder.job(job.id),
            self._plan.id,
            machine_shard=self._plan.shard,
            previous_tables=tables,
            pacer=pacer,
        )
        del history  # It can be large, and the tests may run for hours.
        reruns = GateReruns(self._executor, self.folder, runner, self._plan.id, tables)
        rejoined = runner.recover()
        # A rejoined job is prepared even with no tests left, because its CPU control has not run.
        if rejoined or runner.unfinished_shards():
            self._run_tests(job, runner, pacer, reruns)
        self._rerun_suspects(job, reruns)
        if runner.misconfigured:
            self._misconfigured.add(job.id)
        if not self._cancel.is_set():
            self._save_history(job)  # It reads the store only if that failed before the run.
        result = self._judge.judge(job)
        tests, seconds = candidates(result, lock, CONTROLS_PER_GROUP), self._request.control_seconds
        seconds = 0 if self._plan.limits.fail_fast else min(seconds, pacer.seconds_left())
        if runner.prepared and tests and seconds and not self._pacer.stop.is_set():
            self._executor.step(job.id, f"rerunning {len(tests)} of the new failures on the CPU")
            runner.run_control(tests, seconds)
            result = self._judge.judge(job)
        return result

    def _run_tests(self, job: Planned, runner: JobRunner, pacer: JobPacer, reruns: GateReruns) -> None:
        """Runs the job's remaining tests, until all have a result or the run's limits stop it."""
        skips, durations = self._skips(job, runner.lock), self.folder.durations(job.id)
        pacer.stop_if_failed()  # A resumed job may have failed already.
        try:
            if not self._pacer.stop.is_set():
                if not runner.prepare():
                    return
                runner.run_suite(skips, durations)
                while pacer.goes_on(lambda: self._judge_stopped_job(job, runner, reruns)):
                    runner.run_suite(skips, durations)
        except Cancelled:
            if not pacer.stop.reason:
                raise
        if pacer.stop.reason:
            runner.record_stop(pacer.stop.reason)

    def _judge_stopped_job(self, job: Planned, runner: JobRunner, reruns: GateReruns) -> JobResult:
        """Returns the result that the job has if it ends at the failure which stopped it."""
        runner.record_stop("fail-fast")
        self._rerun_suspects(job, reruns)
        return self._judge.judge(job)

    def _rerun_suspects(self, job: Planned, reruns: GateReruns) -> None:
        """In a gate, reruns the tests that look worse. If it is stopped, the change stays blamed for them."""
        if self._plan.choice.against:
            with contextlib.suppress(Cancelled):
                reruns.run(self._judge.suspects(job))

    def _job_pacer(self, job: Planned, lock: Lock) -> JobPacer:
        forecast = Forecast()
        if self._plan.limits.budget:
            with contextlib.suppress(NightrigError):  # A store that fails is reported with the job's history.
                planning.save_forecast(self.folder, self._plan, job.id, self._store)
            forecast = self.folder.forecast(job.id)
            if not forecast.seconds and self._plan.choice.against:
                night = record_of(self._plan.id, self.folder.reference(job.id).job.result, None)
                forecast = forecast_from([night])
            if not forecast.seconds:
                self._executor.step(job.id, "it has no history yet, so its tests keep the suite's order")
        baseline = locked_baseline(lock, self._cache) if self._plan.limits != Limits() else None
        expected = [*listed_tests(baseline, lock.settings, self._plan.day_of(job))] if baseline else []
        is_gate = bool(self._plan.choice.against)
        if is_gate:
            before = self.folder.reference(job.id).job.result
            expected += [test.id for test in before.tests if test.outcome in FAILING]
        return JobPacer(
            self._pacer,
            forecast,
            expected,
            lambda: self._judge.judge(job).verdict == "fail",
            reruns_failures=bool(lock.suite.retries) or is_gate,
        )

    def _skips(self, job: Planned, lock: Lock) -> Skips:
        baseline = locked_baseline(lock, self._cache)
        skips = skips_for(baseline, lock.settings, self._plan.day_of(job)) if baseline else Skips()
        return replace(skips, inverted=self._plan.rerun_disabled)

    def _save_history(self, job: Planned, with_durations: bool = False) -> Planned:
        return planning.save_history_or_say(
            self.folder, self._plan, job, self._store, self._progress.say, with_durations=with_durations
        )

    def _cancelled(self, job: Planned) -> JobResult:
        self.folder.job(job.id).recover(patience=0)
        result = self._judge.judge(job, "cancelled" if self._cancel.is_set() else _NOT_READY)
        self._publisher.job_ended(result, upload=False)
        return result

    def _with_resume_command(self, error: Exception) -> str:
        """Explains an error such as a full disk, which loses no finished result."""
        command = f"nightrig run --resume {shlex.quote(str(self.folder.path))}"
        return f"{error_text(error)}; once that is fixed: {command}"
