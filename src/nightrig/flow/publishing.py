"""Judge and publish: each job as it ends, then the run's reports, with `run.json` last."""

import contextlib
import datetime
import itertools
import shlex
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from nightrig.cache import Cache
from nightrig.concurrency import unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ExitCode, InfrastructureError, NightrigError
from nightrig.flow.culprits import with_culprits
from nightrig.flow.executor import effective_suite
from nightrig.flow.run_folder import REPORTS, RunFolder
from nightrig.flow.stores import history_store
from nightrig.judge import exit_code, judge_job, judge_run
from nightrig.judge.baselines.reading import parse_baseline
from nightrig.judge.history import record_of
from nightrig.judge.triage import load_rules
from nightrig.report import write_job_junit, write_reports
from nightrig.store.records import read_history, write_history
from nightrig.values.baseline import Baseline
from nightrig.values.events import Begin, Check, Event, Exit, Infrastructure
from nightrig.values.history import Record
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan, Planned
from nightrig.values.result import JobResult, RunResult

T = TypeVar("T")

HISTORY_NIGHTS = 14


class Publisher:
    """A failure of the store never stops the run: it is kept for `finish` to try again and report."""

    def __init__(self, project: Project, folder: RunFolder, plan: Plan, cache: Cache) -> None:
        host = project.host()
        self.folder = folder
        self.plan = plan
        self.history = history_store(project, plan.store)
        self.today = datetime.datetime.fromisoformat(plan.started).date()
        self._cache = cache
        self._rules = load_rules(project.root)
        self._keep_wheels = host.keep_wheels
        place = f"{plan.id}/parts/{plan.part}" if plan.part else plan.id
        self._target = self.history.at(place) if plan.store or host.store else None
        self._records: dict[str, list[Record]] = {}
        self._uploaded: set[str] = set()
        self._blind = False
        self._error = ""
        self._once = threading.Lock()

    def check(self) -> None:
        if self._target:
            self.history.check()

    def baseline(self, lock: Lock | None) -> Baseline | None:
        if not (lock and lock.baseline):
            return None
        return parse_baseline(self._cache.blob(lock.baseline).read_bytes(), effective_suite(lock).baseline)

    def records(self, job: str) -> list[Record]:
        """The job's earlier nights."""
        if job not in self._records:
            found = self._guarded(lambda: read_history(self.history, job, self.plan.id, HISTORY_NIGHTS))
            self._blind |= found is None
            self._records[job] = found or []
        return self._records[job]

    def judge(self, job: Planned, trouble: str = "", with_history: bool = True) -> JobResult:
        """`trouble` is an infrastructure error that is not among the job's events."""
        folder = self.folder.job(job.id)
        lock, extra = folder.lock(), list[Event]()
        if job.check:
            message, _, log = job.error.partition("\n")
            extra = [Begin(attempt="resolve"), Check(job.check, message, log), Exit()]
        elif trouble := job.error or trouble:
            extra = [Begin(attempt="orchestrator"), Infrastructure(trouble), Exit()]
        return judge_job(
            job.id,
            job.axes,
            lock,
            itertools.chain(folder.events(), extra),
            rules=self._rules,
            today=self.today,
            baseline=self.baseline(lock),
            history=self.records(job.id) if lock and with_history else (),
            part=self.plan.shard,
            rerun_disabled=self.plan.rerun_disabled,
        )

    def job_ended(self, result: JobResult, upload: bool = True) -> None:
        write_job_junit(result, self.folder.job(result.id).path / "junit.xml")
        self._records.pop(result.id, None)
        if upload:
            self._guarded(lambda: self._upload_job(result))

    def finish(self, jobs: Sequence[JobResult], cancel: threading.Event) -> tuple[RunResult, ExitCode]:
        """Write the reports and upload what is left. A cancel leaves no time for the upload."""

        def reported(location: str, *notes: str) -> RunResult:
            run = judge_run(
                self.plan.id,
                [with_culprits(job, self.folder.store) for job in jobs],
                started=self.plan.started,
                cancelled=cancel.is_set(),
                location=location,
                notes=notes,
            )
            write_reports(run, self.folder.path)
            return run

        if self._blind:
            self._error = f"history could not be read, so this run was judged without it: {self._error}"
        elif not cancel.is_set():
            run = reported(self._target.url if self._target else "")
            self._error = ""
            with contextlib.suppress(Cancelled):
                unless_cancelled(lambda: self._guarded(lambda: self._upload_rest(jobs)), cancel, grace=0)
        if cancel.is_set():
            run = reported("", f"to go on: {self._command('run --resume')}")
        elif self._error:
            again = self._command("run --resume" if self.plan.part else "report")
            run = reported("", f"{self._error}. The run is whole on disk; finish the upload with: {again}")
        return run, self._exit_code(run)

    def _exit_code(self, run: RunResult) -> ExitCode:
        code = exit_code(run)
        if code == ExitCode.INFRASTRUCTURE and any(job.misconfigured for job in self.plan.jobs):
            return ExitCode.USAGE
        return ExitCode.INFRASTRUCTURE if self._error and code == ExitCode.PASS else code

    def _command(self, verb: str) -> str:
        store = f" --store {shlex.quote(self.history.url)}" if self._target else ""
        return f"nightrig {verb} {shlex.quote(str(self.folder.path))}{store}"

    def _guarded(self, action: Callable[[], T]) -> T | None:
        """After one failure the store is left alone until the end, so that each job does not wait for it."""
        try:
            return None if self._error else action()
        except InfrastructureError as error:
            self._error = str(error)
            return None

    def _upload(self, keys: Iterable[str]) -> None:
        for key in keys:
            if self._target and key not in self._uploaded and "attempts" not in key.split("/")[2:3]:
                self._target.upload(key, self.folder.path / key)
                self._uploaded.add(key)

    def _upload_job(self, result: JobResult) -> None:
        lock = self.folder.job(result.id).lock()
        with self._once:
            blobs = (f"blobs/{blob}" for blob in (lock.blobs if lock else ()))
            self._upload(filter(self.folder.store.exists, ["plan.json", *blobs]))
            if lock and self._keep_wheels and self._target:
                self._upload_wheels(lock)
        self._upload(self.folder.store.keys(f"jobs/{result.id}"))

    def _upload_wheels(self, lock: Lock) -> None:
        """Those that an index will not keep."""
        for wheel in lock.wheels:
            key = f"blobs/{wheel.sha256}"
            nightly = ".dev" in (lock.torch if wheel.layer == "torch" else wheel.version)
            if (wheel.built or nightly) and not self.history.exists(key):
                try:
                    path = self._cache.wheel(wheel)
                except NightrigError:
                    continue  # A merging host has no wheel that a job's own host built; that host kept it.
                self.history.upload(key, path)

    def _upload_rest(self, jobs: Sequence[JobResult]) -> None:
        plan = self.plan
        for result in jobs:
            self._upload_job(result)
            lock = self.folder.job(result.id).lock()
            if lock and not (plan.part or plan.rerun_disabled or plan.choice.is_experiment):
                write_history(self.history, record_of(plan.id, result, lock))
        self._upload(REPORTS)
