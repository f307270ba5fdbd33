"""Writes a run's reports, and uploads the run and its history records. No stored result is overwritten.

A run goes to `<run id>/` in the store. If other results of the same plan are there, this run is a further
try, and goes to `<run id>-try2/`, `<run id>-try3/` and so on. Parts and history records are named alike.
"""

import contextlib
import itertools
import re
import shlex
import tempfile
import threading
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.concurrency import unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, ExitCode, InfrastructureError, NightrigError
from nightrig.flow.culprits import with_culprits
from nightrig.flow.notifying import notify
from nightrig.flow.run_folder import RunFolder
from nightrig.flow.site import counts_as_night, save_entry, update_site
from nightrig.flow.stored_run import StoredRun, job_key
from nightrig.judge import exit_code, judge_run
from nightrig.judge.explanations import with_explanations
from nightrig.judge.history import record_of
from nightrig.judge.nights import kind_of, listed_run
from nightrig.judge.overview import entry_of
from nightrig.report import REPORT_FILES, write_job_junit, write_reports
from nightrig.report.commands import located
from nightrig.store import Store
from nightrig.store.records import try_names, write_history
from nightrig.values.base import encode
from nightrig.values.lock import Lock
from nightrig.values.plan import Limits, Plan
from nightrig.values.result import JobResult, RunResult

HISTORY_NIGHTS = 14

_NO_NIGHT = (
    "--budget stopped a job, so this run is not a night: the site only lists it, and no message is sent. "
    "To limit a night's time, set `timeout.job` in each suite instead"
)


class Publisher:
    """Uploads each job as it ends, and the reports last. A failure of the store never stops the run."""

    def __init__(
        self, project: Project, folder: RunFolder, plan: Plan, cache: Cache, store: Store | None, upload: bool
    ) -> None:
        """`store` receives the history records and, with `upload`, the run's files too."""
        self._folder = folder
        self._plan = plan
        self._cache = cache
        self._store = store
        self._upload_to = store if upload else None
        self._host = project.host()
        self._place: Store | None = None
        self._uploaded: set[str] = set()
        self._refused: dict[str, str] = {}
        """The files that a working store did not take, each with the error."""
        self._shared_files = threading.Lock()

    def job_ended(self, result: JobResult, upload: bool = True) -> None:
        """Writes the job's JUnit file and uploads its folder. `finish` tries again if the upload fails."""
        try:
            write_job_junit(result, self._folder.job(result.id).path / "junit.xml")
        except OSError as error:
            self._refused[job_key(result.id, "junit.xml")] = str(error)
        if upload:
            with contextlib.suppress(NightrigError, OSError):
                self._upload_job(result.id)

    def finish(
        self,
        jobs: Sequence[JobResult],
        cancel: threading.Event,
        earlier_tries: Iterable[JobResult] = (),
    ) -> tuple[RunResult, ExitCode]:
        """Writes the reports, uploads what is left, and adds the jobs to history.

        The reports are written first, so that they exist whatever the store does. A cancel stops the upload.
        """
        jobs = [self._with_causes(job) for job in jobs]
        run = self._write_reports(jobs, cancel)
        try:
            if not cancel.is_set():
                run = unless_cancelled(lambda: self._publish(run, earlier_tries), cancel, grace=0)
        except Cancelled:
            run = self._write_reports(jobs, cancel)
        except (NightrigError, OSError) as error:
            run = self._write_reports(jobs, cancel, str(error))
        code = exit_code(run)
        if code == ExitCode.INFRASTRUCTURE and any(job.misconfigured for job in self._folder.plan().jobs):
            code = ExitCode.USAGE
        return run, code

    def _publish(self, run: RunResult, earlier_tries: Iterable[JobResult]) -> RunResult:
        for job in run.jobs:
            self._upload_job(job.id)
        for job in itertools.chain(earlier_tries, run.jobs):
            self._add_to_history(job)
        error = ""
        if self._refused:
            key, why = next(iter(self._refused.items()))
            error = f"{len(self._refused)} of the run's files could not be stored, such as {key}: {why}"
        if error or (self._place and self._place.url != run.location):
            run = self._write_reports(run.jobs, threading.Event(), error, uploaded=True)
        for name in ("plan.json", *REPORT_FILES):
            if self._place:
                self._place.upload(name, self._folder.path / name)
        return self._send_message(self._add_to_site(run))

    def _add_to_site(self, run: RunResult) -> RunResult:
        """Stores the run's entry and updates the site. A failure becomes a note, and changes no verdict.

        A project with no store has no site, but keeps the entries beside its history. An experiment that is
        not uploaded, such as a gate, writes nothing to the store.
        """
        is_private = self._plan.choice.is_experiment and not self._place
        if not self._store or self._plan.part or is_private:
            return run
        folder = self._place.url.rpartition("/")[2] if self._place else run.id
        try:
            save_entry(self._store, entry_of(folder, self._plan, run))
            if self._place:
                update_site(self._store)
        except Exception as error:  # Not even a bug may turn a stored result into an error.
            why = str(error) if isinstance(error, NightrigError) else repr(error)
            again = self._command("report")
            note = f"the site was not updated: {why}. No result is lost; try again with: {again}"
            return replace(run, notes=(*run.notes, note))
        return run

    def _send_message(self, run: RunResult) -> RunResult:
        """Tells the addresses of `notify` what changed. A failure becomes a note, and changes no verdict."""
        notes: list[str] = []
        try:
            if not (self._host.notify and self._is_night(run)):
                return run
            if self._store:
                folder = self._place.url.rpartition("/")[2] if self._place else ""
                night = located(run, self._folder.path)
                notes += notify(self._host, self._store, night, folder, self._command("report"))
            else:
                notes.append("no message was sent, because the earlier nights are not known: give --store")
        except Exception as error:  # The text of an unexpected error could hold an address.
            why = str(error) if isinstance(error, NightrigError) else type(error).__name__
            notes.append(f"the message may not have been sent: {why}")
        return replace(run, notes=(*run.notes, *notes))

    def _is_night(self, run: RunResult) -> bool:
        """Returns whether the site counts this run as a night. It may read the store."""
        listed = listed_run(run.id, self._plan, run)
        return counts_as_night(self._store, listed) if self._store else listed.kind == "night"

    def _write_reports(
        self, jobs: Sequence[JobResult], cancel: threading.Event, error: str = "", uploaded: bool = False
    ) -> RunResult:
        notes = []
        if cancel.is_set():
            notes.append(f"to go on: {self._command('run --resume')}")
        elif error:
            again = self._command("run --resume" if self._plan.part else "report")
            notes.append(f"{error}. The run is whole on disk; finish the upload with: {again}")
        location = self._place.url if self._place and (uploaded or not notes) else ""
        if self._plan.other_jobs and not self._plan.part:
            missing = self._plan.other_jobs
            notes.append(
                f"this report lacks {len(missing)} of its plan's jobs, such as {missing[0]}. "
                "With `report --plan`, a missing job is an error"
            )
        run = judge_run(
            self._plan.id,
            jobs,
            started=self._plan.started,
            cancelled=cancel.is_set(),
            location=location,
            notes=notes,
        )
        is_cut = self._plan.limits.budget and not (self._plan.limits.fail_fast or run.cancelled)
        if is_cut and (self._upload_to or self._host.notify) and kind_of(self._plan, run) == "stopped":
            run = replace(run, notes=(*run.notes, _NO_NIGHT))
        if error:
            run = replace(run, store_failed=True, verdict="error" if run.verdict == "pass" else run.verdict)
        write_reports(run, self._folder.path)
        return run

    def _command(self, verb: str) -> str:
        store = f" --store {shlex.quote(self._upload_to.url)}" if self._upload_to else ""
        return f"nightrig {verb} {shlex.quote(str(self._folder.path))}{store}"

    def _with_causes(self, job: JobResult) -> JobResult:
        """Returns the job with what bisecting and explaining have found."""
        try:
            job = with_culprits(job, self._folder.culprits(job.id))
            history = self._folder.history(job.id) if job.groups else None
            return with_explanations(job, self._folder.explanations(job.id), history)
        except NightrigError as error:
            return replace(job, notes=(*job.notes, str(error)))

    def _upload_job(self, job: str) -> None:
        if not self._upload_to:
            return
        lock = self._folder.readable_lock(job)
        with self._shared_files:
            place = self._place = self._place or self._claim_place(self._upload_to)
            if lock:
                self._upload(place, (f"blobs/{blob}" for blob in lock.blobs))
                if self._host.keep_wheels:
                    self._upload_wheels(self._upload_to, lock)
        unmasked = re.compile(rf"{re.escape(job_key(job))}(reruns/[^/]+/)?attempts/")
        keys = self._folder.store.keys(job_key(job))
        self._upload(place, (key for key in keys if not unmasked.match(key)))

    def _upload(self, place: Store, keys: Iterable[str]) -> None:
        """Uploads each file once. It goes on after a file that is refused, but not if the store is down."""
        for key in keys:
            try:
                if key not in self._uploaded and self._folder.store.exists(key):
                    place.upload(key, self._folder.path / key)
                    self._uploaded.add(key)
                    self._refused.pop(key, None)
            except (NightrigError, OSError) as error:
                place.check()
                self._refused[key] = str(error)

    def _upload_wheels(self, store: Store, lock: Lock) -> None:
        """Uploads the wheels that no index will keep: nightlies, and those that nightrig built."""
        for wheel in lock.wheels:
            key = f"blobs/{wheel.sha256}"
            nightly = ".dev" in (lock.torch if wheel.layer == "torch" else wheel.version)
            if (wheel.built or nightly) and not store.exists(key):
                try:
                    path = self._cache.wheel(wheel)
                except NightrigError:
                    continue  # The host that merges lacks a wheel that a job's host built and uploaded.
                store.upload(key, path)

    def _claim_place(self, store: Store) -> Store:
        """Returns the first place in the store that is free, or that holds an earlier state of this run."""
        plan = self._folder.plan()
        names = try_names(f"{plan.id}/parts/{plan.part}" if plan.part else plan.id)
        while True:
            place = store.at(next(names))
            place.create("plan.json", encode(plan))
            if self._continues(StoredRun(place)):
                return place

    def _continues(self, stored: StoredRun) -> bool:
        """Returns whether this run has every result of the stored one, as after a resume or a late shard."""
        if not stored.store.exists("plan.json"):
            raise InfrastructureError(f"the store lost {stored.url}/plan.json just after it was written")
        try:
            before = stored.plan()
        except ConfigError:
            return False
        if before.try_id and self._plan.try_id and before.try_id != self._plan.try_id:
            return False
        own_jobs = {job.id for job in self._plan.jobs}
        return all(
            job.id in own_jobs and _starts_with(self._folder, stored, job_key(job.id, "events.jsonl"))
            for job in before.jobs
        )

    def _add_to_history(self, job: JobResult) -> None:
        """Records a whole job of the matrix. A part, or a run of other code or other tests, is left out."""
        plan, lock = self._plan, self._folder.readable_lock(job.id)
        # With limits, an interrupted job may not show yet that it would have left tests out.
        is_limited = job.coverage or (plan.limits != Limits() and job.interrupted)
        is_whole = not (plan.part or plan.rerun_disabled or is_limited)
        if self._store and lock and is_whole and not plan.choice.is_experiment:
            write_history(self._store, record_of(plan.id, job, lock))


def _starts_with(run: StoredRun, other: StoredRun, key: str) -> bool:
    """Returns whether a file of `run` starts with the same file of `other`. A missing file is empty."""
    with tempfile.TemporaryFile() as whole, tempfile.TemporaryFile() as start:
        run.store.read_into(key, whole)
        other.store.read_into(key, start)
        whole.seek(0)
        start.seek(0)
        return all(whole.read(len(line)) == line for line in start)
