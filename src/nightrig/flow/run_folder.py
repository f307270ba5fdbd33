"""Manages a run's folder on this host. A saved plan is the same folder before any job has run."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from nightrig.concurrency import try_lock
from nightrig.errors import ConfigError
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.stored_run import REFERENCE_LOCK, REFERENCE_RESULT, StoredRun, job_key
from nightrig.judge.gate import RerunSeries
from nightrig.masking import Mask
from nightrig.report import REPORT_FILES
from nightrig.store.folder import FolderStore
from nightrig.values.base import encode, write_atomically
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan

RUNS = Path("runs")
"""Holds the runs that are given no folder of their own."""

_ENTRIES = (*REPORT_FILES, "jobs", "blobs", "plan.json")


def new_run() -> tuple[str, str]:
    """Returns a new run id, which sorts by time, and the current time."""
    now = datetime.now(UTC)
    order = f"{now.microsecond * 256 // 1_000_000:02x}"
    return f"{now:%Y%m%d-%H%M%S}-{order}{secrets.token_hex(2)}", now.isoformat(timespec="seconds")


class RunFolder(StoredRun):
    """A run that this process may write as well as read."""

    def __init__(self, path: Path, mask: Mask | None = None) -> None:
        self.path = Path(os.path.abspath(path))
        super().__init__(FolderStore(self.path))
        self._mask = mask
        self._jobs: dict[str, JobFolder] = {}

    def job(self, job: str) -> JobFolder:
        return self._jobs.setdefault(job, JobFolder(self.path / "jobs" / job, self._mask))

    def reruns(self, job: str, series: RerunSeries) -> JobFolder:
        """Returns the folder of one series of a gate's reruns."""
        return self.job(f"{job}/reruns/{series.value}")

    def copy_blobs(self, lock: Lock, source: StoredRun) -> None:
        """Copies the lock's blobs that this folder lacks."""
        for key in (f"blobs/{blob}" for blob in lock.blobs):
            if not self.store.exists(key):
                source.store.download(key, self.path / key)

    def copy_reference(self, job: str, source: StoredRun) -> None:
        """Copies what a gate's job is compared with, if the source has it."""
        for name in (REFERENCE_LOCK, REFERENCE_RESULT):
            source.download(job, name, self.job(job).path / name)
        if source.store.exists(job_key(job, REFERENCE_LOCK)) and (lock := self.reference(job).job.lock):
            self.copy_blobs(lock, source)

    def readable_lock(self, job: str) -> Lock | None:
        """Returns None for a damaged lock too. Judging reports the damage, as an error of that job alone."""
        with contextlib.suppress(ConfigError):
            return self.lock(job)
        return None

    def write_plan(self, plan: Plan) -> None:
        write_atomically(self.path / "plan.json", encode(plan))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Creates the folder and keeps other processes out of it, until this one ends in any way."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"{self.path} is a file: name a folder for the results")
        self.path.mkdir(parents=True, exist_ok=True)
        with try_lock(self.path) as descriptor:
            if descriptor is None:
                raise ConfigError(f"another nightrig is using {self.path}: choose another folder")
            if link := next(self._links(), None):
                raise ConfigError(
                    f"{link} is a link, and nightrig follows no link in a run's folder: "
                    "remove it, or choose another folder with --out"
                )
            yield

    def _links(self) -> Iterator[Path]:
        """Yields the links among the run's own files. A job's unsealed output may have links of its own."""
        entries = [self.path / name for name in (*_ENTRIES, "bisections", "explaining")]
        yield from filter(Path.is_symlink, [*entries, self.path / "earlier"])
        for entry in entries:
            for top, folders, files in os.walk(entry):
                yield from filter(Path.is_symlink, (Path(top, name) for name in (*folders, *files)))
                if Path(top).parent.name == "attempts":
                    folders.clear()

    def make_room(self) -> None:
        """Moves an earlier run in this folder to `earlier/`, so that it is neither lost nor mixed in."""
        entries = [name for name in _ENTRIES if (self.path / name).exists()]
        if not entries:
            return
        if "plan.json" not in entries:
            raise ConfigError(
                f"{self.path} has a {entries[0]} that is not part of a run: choose another folder"
            )
        aside = self.path / "earlier" / self.plan().id
        if os.path.lexists(aside):
            aside = aside.with_name(f"{aside.name}-{secrets.token_hex(2)}")
        aside.mkdir(parents=True)
        for name in entries:
            (self.path / name).rename(aside / name)

    def withdraw_reports(self) -> None:
        """Removes the reports, which would be out of date once more tests have run."""
        for name in reversed(REPORT_FILES):
            (self.path / name).unlink(missing_ok=True)
