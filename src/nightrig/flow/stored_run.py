"""Finds a run in a folder, a zip or a store, and reads its files. A saved plan is a run with no results."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from nightrig.errors import ConfigError
from nightrig.flow.culprits import Culprits
from nightrig.judge.diff import JobSide
from nightrig.judge.gate import Reference
from nightrig.store import Store, open_store
from nightrig.values.attempt import Forecast
from nightrig.values.base import FORMAT, Value, decode, encode
from nightrig.values.events import Event, parse_events
from nightrig.values.explanation import Explanation
from nightrig.values.history import HistorySummary
from nightrig.values.host import Host
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan
from nightrig.values.result import RunResult

T = TypeVar("T")

RUN_MARKERS = ("run.json", "plan.json")
"""A folder that has one of these files is a run."""

REFERENCE_LOCK = "against/lock.json"
REFERENCE_RESULT = "against/result.json"
"""In a gate, each job's folder has these two files of the run that it is compared with."""

_FOLDER_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,200}")


class _Explanations(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    explanations: tuple[Explanation, ...] = ()


def job_key(job: str, name: str = "") -> str:
    """Returns the key of a job's file within its run. With no name, it returns the job's folder."""
    return f"jobs/{job}/{name}"


class StoredRun:
    """Reads the files of one run. They may come from someone else, so each is checked as it is read."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.url = store.url

    @staticmethod
    def find(location: str, host: Host) -> list["StoredRun"]:
        """Returns the run at `location`, or else every run below it, as in a folder of CI artifacts."""
        if PurePosixPath(location).name in RUN_MARKERS:
            location = location.rpartition("/")[0] or "."
        store = open_store(location, host.s3)
        if any(map(store.exists, RUN_MARKERS)):
            return [StoredRun(store)]
        folders = {key.parent for key in map(PurePosixPath, store.keys()) if key.name in RUN_MARKERS}
        outermost = (folder for folder in sorted(folders) if folders.isdisjoint(folder.parents))
        return [StoredRun(store.at(str(folder))) for folder in outermost]

    @staticmethod
    def open(location: str, host: Host) -> "StoredRun":
        """Returns the one run at `location`: a run folder, a zip of one, or a store URL."""
        runs = StoredRun.find(location, host)
        if not runs:
            raise ConfigError(
                f"{location} holds no run: give a run's folder, a zip of it, or its URL in the store"
            )
        if len(runs) > 1:
            newest = "".join(f"\n  {run.url}" for run in runs[-5:])
            raise ConfigError(f"{location} holds {len(runs)} runs: name one, such as{newest}")
        return runs[0]

    def plan(self) -> Plan:
        """Returns `plan.json`, after checking that the names in it are safe to use as folder names."""
        plan = self._read("plan.json", Plan)
        if plan is None:
            raise ConfigError(f"{self.url} has no plan.json: give a folder that `plan --out` or `run` wrote")
        for name in (plan.id, plan.part or "whole", *(job.id for job in plan.jobs)):
            if not _FOLDER_NAME.fullmatch(name):
                raise self._damaged("plan.json", f"{name!r} cannot be a folder's name")
        for started in (plan.started, *(job.started for job in plan.jobs if job.started)):
            try:
                datetime.fromisoformat(started)
            except ValueError:
                raise self._damaged("plan.json", f"{started!r} is not a time") from None
        return plan

    def result(self) -> RunResult | None:
        """Returns `run.json`. A saved plan has none, and neither has a run that was killed."""
        return self._read("run.json", RunResult)

    def lock(self, job: str) -> Lock | None:
        """Returns the job's lock. A job that did not resolve has none, nor has another tool's JUnit file."""
        key = job_key(job, "lock.json")
        lock = self._read(key, Lock)
        if lock and (lock.job != job or not {"device", "python", "arch"} <= lock.settings.keys()):
            raise self._damaged(key, f"it is not a whole lock of {job}")
        return lock

    def events(self, job: str) -> Iterator[Event]:
        """Yields the events of the job's sealed attempts. A large file is never held in memory."""
        with tempfile.TemporaryFile() as copy:
            self.store.read_into(job_key(job, "events.jsonl"), copy)
            copy.seek(0)
            yield from parse_events(copy)

    def history(self, job: str) -> HistorySummary | None:
        """Returns the history by which the job is judged. Runs of the first release have none."""
        return self._read(job_key(job, "history.json"), HistorySummary)

    def reference(self, job: str) -> Reference:
        """Returns the lock and the result with which this job of a gate is compared."""
        key = job_key(job, REFERENCE_RESULT)
        run, lock = self._read(key, RunResult), self._read(job_key(job, REFERENCE_LOCK), Lock)
        if not (run and lock and [each.id for each in run.jobs] == [lock.job] == [job]):
            raise self._damaged(key, "a gate cannot be judged without the other run's lock and result")
        return Reference(run.id, JobSide(run.jobs[0], lock))

    def durations(self, job: str) -> dict[str, float]:
        """Returns the seconds of each test, as saved with the plan so that every host splits alike."""
        key = job_key(job, "durations.json")
        try:
            return msgspec.json.decode(self.store.get(key) or b"{}", type=dict[str, float])
        except msgspec.DecodeError as error:
            raise self._damaged(key, str(error)) from None

    def forecast(self, job: str) -> Forecast:
        """Returns what history expects of each test. It is saved with a plan, and for `--budget`."""
        return self._read(job_key(job, "forecast.json"), Forecast) or Forecast()

    def culprits(self, job: str) -> Culprits:
        """Returns what `run --bisect` found."""
        return self._read(job_key(job, "culprits.json"), Culprits) or Culprits()

    def add_culprits(self, job: str, found: Culprits) -> None:
        if found != Culprits():
            self.store.put(job_key(job, "culprits.json"), encode(self.culprits(job).merged_with(found)))

    def explanations(self, job: str) -> dict[str, Explanation]:
        """Returns the explanations that were found for this run's failures, by test."""
        stored = self._read(job_key(job, "explanations.json"), _Explanations)
        return {each.test: each for each in stored.explanations} if stored else {}

    def save_explanations(self, job: str, explanations: Iterable[Explanation]) -> None:
        """Adds explanations to the job's file. Each replaces an earlier one of the same test."""
        if added := {each.test: each for each in explanations}:
            stored = _Explanations(explanations=tuple((self.explanations(job) | added).values()))
            self.store.put(job_key(job, "explanations.json"), encode(stored))

    def download(self, job: str, name: str, path: Path) -> bool:
        """Copies one of a job's files, such as `crashes/1-1/core.zst`. Returns False if it is missing."""
        return self.store.download(job_key(job, name), path)

    def _read(self, key: str, kind: type[T]) -> T | None:
        data = self.store.get(key)
        return None if data is None else decode(data, kind, f"{self.url}/{key}")

    def _damaged(self, key: str, why: str) -> ConfigError:
        return ConfigError(f"{self.url}/{key} is damaged: {why}")
