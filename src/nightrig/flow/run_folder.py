"""A run's folder on this host. A saved plan is the same folder before any job has run."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from nightrig.errors import ConfigError
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.masking import Mask
from nightrig.flow.stored_run import StoredRun
from nightrig.store import Store
from nightrig.store.folder import FolderStore
from nightrig.values.base import encode, write_atomically
from nightrig.values.plan import Plan

REPORTS = ("junit.xml", "summary.md", "report.html", "run.json")
_ENTRIES = (*REPORTS, "jobs", "blobs", "plan.json")


def new_run() -> tuple[str, str]:
    """An id that sorts by time, and the time."""
    now = datetime.now(UTC)
    order = f"{now.microsecond * 256 // 1_000_000:02x}"
    return f"{now:%Y%m%d-%H%M%S}-{order}{secrets.token_hex(2)}", now.isoformat(timespec="seconds")


def read_plan(run: Store) -> Plan:
    return StoredRun(run).plan()


class RunFolder(StoredRun):
    def __init__(self, path: Path, mask: Mask | None = None) -> None:
        self.path = Path(os.path.abspath(path))
        super().__init__(FolderStore(self.path))
        self._mask = mask
        self._jobs: dict[str, JobFolder] = {}

    def job(self, job: str) -> JobFolder:
        return self._jobs.setdefault(job, JobFolder(self.path / "jobs" / job, self._mask))

    def write_plan(self, plan: Plan) -> None:
        write_atomically(self.path / "plan.json", encode(plan))

    def write_durations(self, job: str, durations: dict[str, float]) -> None:
        self.store.put(f"jobs/{job}/durations.json", msgspec.json.encode(durations))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """One process at a time. The lock ends with the process, however it dies."""
        if self.path.exists() and not self.path.is_dir():
            raise ConfigError(f"{self.path} is a file: name a folder for the results")
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConfigError(f"another nightrig is using {self.path}: choose another folder") from None
            yield
        finally:
            os.close(descriptor)

    def make_room(self) -> None:
        """An earlier run in this folder moves to `earlier/`: it is neither lost nor mixed into this one."""
        entries = [name for name in _ENTRIES if (self.path / name).exists()]
        if not entries:
            return
        if "plan.json" not in entries:
            raise ConfigError(
                f"{self.path} has a {entries[0]} that is not part of a run: choose another folder"
            )
        aside = self.path / "earlier" / read_plan(self.store).id
        if aside.exists():
            aside = aside.with_name(f"{aside.name}-{secrets.token_hex(2)}")
        aside.mkdir(parents=True)
        for name in entries:
            (self.path / name).rename(aside / name)

    def withdraw_reports(self) -> None:
        """While results change, no report may speak for them."""
        for name in reversed(REPORTS):
            (self.path / name).unlink(missing_ok=True)
