"""Runs attempts as processes of this host, in a cached environment."""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.cache import Cache
from nightrig.concurrency import cancellable
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.paths import make_accessible, remove_tree
from nightrig.prepare import owner, process, variables
from nightrig.prepare.environments import Environments
from nightrig.runtime import launch
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.values.attempt import Attempt, AttemptExit, Prepared
from nightrig.values.base import Say
from nightrig.values.host import Host
from nightrig.values.lock import Lock

PYTEST_FILES = (
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("pyproject.toml", "tox.ini", "setup.cfg", "setup.py", "conftest.py"),
)
"""pytest looks for these in every folder above the tests."""


class LocalRuntime(Runtime):
    name = "local"
    contained = False

    def __init__(self, host: Host, cache: Cache) -> None:
        super().__init__(host, cache)
        self.environments = Environments(host, cache)
        self.notes = ("the local runtime isolates packages, not the machine", *self.notes)

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        try:
            return self.environments.prepare(lock, say, cancel)
        except OSError as error:
            raise InfrastructureError(f"could not make the job's environment: {error}") from None

    def run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        inbox: Path,
        outbox: Path,
        say: Say,
        cancel: threading.Event,
    ) -> AttemptExit:
        try:
            with _work_folder(_neutral_folder()) as work, _temporary_folder(work) as temporary:
                return self._run(
                    attempt, prepared, inbox.absolute(), outbox.absolute(), work, temporary, cancel
                )
        except Cancelled:
            return AttemptExit()
        except (InfrastructureError, OSError) as error:
            return AttemptExit(error=str(error))
        finally:
            make_accessible(outbox)

    def _run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        inbox: Path,
        outbox: Path,
        work: Path,
        temporary: Path,
        cancel: threading.Event,
    ) -> AttemptExit:
        outbox.mkdir(parents=True, exist_ok=True)
        launch.save_device_status(attempt, outbox)
        if source := prepared.lock.source:
            cancellable(lambda: self.cache.checkout(source, work / "source"), cancel)
        with self.environments.use(prepared, cancel) as (root, descriptor):
            places = launch.Places(
                root=str(root),
                work=str(work),
                inbox=str(inbox),
                outbox=str(outbox),
                models=str(launch.model_cache(self.host, self.cache.folder)),
                ca_bundle=variables.ca_bundle(self.host),
                wheelhouses=tuple(str(folder.absolute()) for folder in self.cache.wheels.wheelhouses()),
            )
            settings = {
                **variables.of_this_machine(),
                "TMPDIR": str(temporary),
                **launch.environment(attempt, places, self.host, variables.inherited(self.host)),
                **launch.chip_selection(attempt, renumbered=False),
            }
            terminal = bool(attempt.order.interactive)
            command = launch.command(attempt, places, lifeline=not terminal)
            outcome = process.run(command, settings, cancel, holding=[descriptor], terminal=terminal)
        return launch.ending(attempt, outcome, self.host)

    def examine(self, base_images: Sequence[tuple[str, str]]) -> Iterator[Diagnosis]:
        yield Diagnosis("engine", "ok", "the local runtime needs none; it isolates packages, not the machine")
        if not shutil.which("bash"):
            yield Diagnosis("programs", "problem", "the local runtime needs bash", "Install bash.")

    def sweep(self) -> None:
        for parent in _temporary_folders():
            for record in parent.glob("nightrig-*/owner"):
                work = record.parent
                with contextlib.suppress(OSError, ValueError):
                    if work.lstat().st_uid == os.getuid() and owner.is_dead(record.read_text()):
                        _kill_leftovers(work)
                        remove_tree(work)

    def prune(self, older_than_seconds: float, say: Say) -> None:
        self.environments.prune(older_than_seconds, say)


@contextlib.contextmanager
def _work_folder(parent: Path) -> Iterator[Path]:
    work = Path(tempfile.mkdtemp(prefix="nightrig-", dir=parent))
    try:
        (work / "owner").write_text(owner.me())
        yield work
    finally:
        _kill_leftovers(work)
        remove_tree(work)


@contextlib.contextmanager
def _temporary_folder(work: Path) -> Iterator[Path]:
    folder = work / "tmp"
    folder.mkdir()
    short = [path for path in _temporary_folders() if _is_short(path) and os.access(path, os.W_OK)]
    if _is_short(work.parent) or not short:
        yield folder
        return
    with _work_folder(short[0]) as other:
        (other / "tmp").symlink_to(folder)
        yield other / "tmp"


def _is_short(folder: Path) -> bool:
    return len(os.fsencode(folder)) <= 10


def _temporary_folders() -> list[Path]:
    return list(dict.fromkeys(Path(name).resolve() for name in (tempfile.gettempdir(), "/tmp", "/var/tmp")))


def _neutral_folder() -> Path:
    """A temporary folder with no pytest configuration in it or above it."""
    strays, usable = [], []
    for folder in _temporary_folders():
        paths = (above / name for above in (folder, *folder.parents) for name in PYTEST_FILES)
        found = [path for path in paths if path.exists()]
        if not found and os.access(folder, os.W_OK):
            usable.append(folder)
        strays += found
    if usable:
        same_disk = [folder for folder in usable if folder.stat().st_dev == usable[0].stat().st_dev]
        return next(filter(_is_short, same_disk), usable[0])
    raise InfrastructureError(
        f"no temporary folder is writable and free of pytest's files ({', '.join(map(str, strays))}): "
        "set TMPDIR to one that is"
    )


def _kill_leftovers(work: Path) -> None:
    """Processes that outlived a killed agent. They are known by their attempt's own folder."""
    mark = b"\0NIGHTRIG_SOURCE=" + os.fsencode(work / "source") + b"\0"
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if mark in b"\0" + Path("/proc", pid, "environ").read_bytes():
                os.kill(int(pid), signal.SIGKILL)
