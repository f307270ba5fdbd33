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
from nightrig.errors import InfrastructureError
from nightrig.paths import remove_tree
from nightrig.prepare import variables
from nightrig.prepare.steps import StepResult
from nightrig.prepare.wheel_builds import OnWheel
from nightrig.runtime import launch, owner
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.runtime.local.environments import Environments, run_process
from nightrig.values.attempt import Attempt, AttemptExit, Prepared
from nightrig.values.base import Say
from nightrig.values.host import Host
from nightrig.values.lock import Lock

_PYTEST_FILES = (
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

    def build_wheels(self, lock: Lock, on_wheel: OnWheel, say: Say, cancel: threading.Event) -> None:
        self.environments.build_wheels(lock, on_wheel, say, cancel)

    def run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        inbox: Path,
        outbox: Path,
        say: Say,
        cancel: threading.Event,
    ) -> AttemptExit:
        def run_agent() -> StepResult:
            with _work_folder(_choose_parent()) as work, _short_tmpdir(work) as tmpdir:
                if source := prepared.lock.source:
                    cancellable(lambda: self.cache.checkout(source, work / "source"), cancel)
                with self.environments.use(prepared, cancel) as copy:
                    paths = launch.JobPaths(
                        root=str(copy.root),
                        work=str(work),
                        inbox=str(inbox.absolute()),
                        outbox=str(outbox.absolute()),
                        models=str(launch.model_cache(self.host, self.cache.folder)),
                        ca_bundle=variables.ca_bundle(self.host),
                        wheelhouses=tuple(str(path.absolute()) for path in self.cache.wheels.wheelhouses()),
                        claims=attempt.claims,
                    )
                    env = {
                        **variables.of_this_machine(),
                        "TMPDIR": str(tmpdir),
                        **launch.environment(attempt, paths, self.host, variables.inherited(self.host)),
                        **launch.chip_selection(attempt, renumbered=False),
                    }
                    terminal = bool(attempt.order.interactive)
                    command = launch.command(attempt, paths)
                    return run_process(command, env, cancel, locks=[copy.descriptor], terminal=terminal)

        return launch.run_on_this_host(attempt, outbox, self.host, run_agent, cancel)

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
                        _remove_work_folder(work)

    def prune(self, older_than_seconds: float, say: Say) -> None:
        self.environments.prune(older_than_seconds, say)


def _temporary_folders() -> list[Path]:
    """Returns this host's writable temporary folders, with the one that TMPDIR names first."""
    folders = dict.fromkeys(Path(name).resolve() for name in (tempfile.gettempdir(), "/tmp", "/var/tmp"))
    return [folder for folder in folders if os.access(folder, os.W_OK)]


def _is_short(folder: Path) -> bool:
    """Says whether a job's TMPDIR in this folder has at most 32 bytes. A socket's path may have only 107."""
    return len(os.fsencode(folder / "nightrig-12345678/tmp")) <= 32


def _choose_parent() -> Path:
    """Returns the first temporary folder with no pytest configuration in it or above it.

    If its path is long, a short one on the same disk is taken instead.
    """
    usable, configurations = [], []
    for folder in _temporary_folders():
        paths = (above / name for above in (folder, *folder.parents) for name in _PYTEST_FILES)
        found = [str(path) for path in paths if path.exists()]
        configurations += found
        if not found:
            usable.append(folder)
    if not usable:
        raise InfrastructureError(
            f"no temporary folder is writable and free of pytest's files ({', '.join(configurations)}): "
            "set TMPDIR to one that is"
        )
    same_disk = [folder for folder in usable if folder.stat().st_dev == usable[0].stat().st_dev]
    return next(filter(_is_short, same_disk), usable[0])


@contextlib.contextmanager
def _short_tmpdir(work: Path) -> Iterator[Path]:
    """Yields the job's TMPDIR: `work/tmp`, or a short link to it, which keeps the files on their disk."""
    tmpdir = work / "tmp"
    tmpdir.mkdir()
    short_parent = next(filter(_is_short, _temporary_folders()), None)
    if _is_short(work.parent) or not short_parent:
        yield tmpdir
        return
    with _work_folder(short_parent) as other:
        (other / "tmp").symlink_to(tmpdir)
        yield other / "tmp"


@contextlib.contextmanager
def _work_folder(parent: Path) -> Iterator[Path]:
    """Yields a new folder that names its owner, so that `sweep` can remove it if the owner is killed."""
    work = Path(tempfile.mkdtemp(prefix="nightrig-", dir=parent))
    try:
        (work / "owner").write_text(owner.me())
        yield work
    finally:
        _remove_work_folder(work)


def _remove_work_folder(work: Path) -> None:
    """Removes the folder, and kills the processes that outlived its agent. Their variables name it."""
    mark = b"\0NIGHTRIG_SOURCE=" + os.fsencode(work / "source") + b"\0"
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if mark in b"\0" + Path("/proc", pid, "environ").read_bytes():
                os.kill(int(pid), signal.SIGKILL)
    remove_tree(work)
