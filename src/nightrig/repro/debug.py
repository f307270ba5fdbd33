"""Gives the user a terminal inside a recorded job: a shell, pdb, gdb, or gdb on a crash's core (`debug`)."""

import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import zstandard
from msgspec.structs import replace

from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, ExitCode, InfrastructureError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.job_runner import collected_parameters
from nightrig.report.progress import Progress
from nightrig.repro.lock_changes import with_own_base_image
from nightrig.repro.recorded import RecordedJob, listing
from nightrig.repro.session import RecordedRequest, Session
from nightrig.values.attempt import Selection
from nightrig.values.base import Say
from nightrig.values.events import Check, Crash, Infrastructure
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX

InteractiveMode = Literal["shell", "pdb", "gdb", "core"]

_SHARE_OF_FREE_SPACE = 0.8
"""An unpacked core may take this much of the disk's free space. No fixed size would fit every real core."""
_LONGEST_ZSTD_HEADER = 18


def debug(project: Project, request: RecordedRequest, name: str) -> ExitCode:
    """Opens a core in gdb. `name` is a crash's folder or its test, and may be empty if there is one core."""
    progress = Progress(())
    session = Session(project, request, lambda job: bool(_crashes_named(job.crashes, name)), progress.say)
    recorded = session.recorded
    crash = _crash_with_core(recorded, name, progress.say)
    lock = with_own_base_image(recorded.lock, project.host())
    session.open_runtime(lock, needs_device=False)
    with on_signals() as cancel, tempfile.TemporaryDirectory(prefix="nightrig-core-") as scratch:
        executor = session.executor(progress, cancel)
        progress.say(f"fetching the core of {_crash_text(crash)}")
        core = unless_cancelled(lambda: _fetch_core(recorded, crash, Path(scratch)), cancel, grace=0)
        return run_interactive(executor, recorded, lock, "core", inputs=[core])


def run_interactive(
    executor: Executor,
    recorded: RecordedJob,
    lock: Lock,
    mode: InteractiveMode,
    tests: Sequence[str] = (),
    inputs: Sequence[Path] = (),
) -> ExitCode:
    """Runs one attempt on the user's terminal. Nothing is judged or kept. Call it within `on_signals`."""
    prepared = unless_cancelled(lambda: executor.prepare(lock), executor.cancel)
    for note in prepared.notes:
        executor.progress.say(note)
    only = tuple(test for test in tests if not test.startswith(CHECK_PREFIX)) or None
    order = executor.order(
        prepared.lock,
        "1",
        Selection(only=only, parameters=collected_parameters(recorded.events_for(lock))),
        on_cpu=mode == "core",
    )
    signal.signal(signal.SIGINT, lambda *_: None)  # From here on, Ctrl-C is for the debugger.
    with tempfile.TemporaryDirectory(prefix="nightrig-out-") as name:
        folder = JobFolder(Path(name), executor.mask)
        order = replace(order, interactive=mode)
        ending = executor.run(prepared, order, folder, recorded.plan.id, inputs=inputs)
        setup_failed = any(isinstance(event, Check | Infrastructure) for event in folder.events())
    if executor.cancel.is_set():
        raise Cancelled
    if ending.error:
        raise InfrastructureError(ending.error)
    return ExitCode.INFRASTRUCTURE if setup_failed else ExitCode.PASS


def _crashes_named(crashes: Sequence[Crash], name: str) -> list[Crash]:
    """Returns the crashes with this folder or test. With no name, it returns those that have a core."""
    if not name:
        return [crash for crash in crashes if crash.core]
    return [crash for crash in crashes if name == crash.test or Path(name).name == crash.name]


def _crash_with_core(recorded: RecordedJob, name: str, say: Say) -> Crash:
    """Returns the named crash, or one with the same signature, since by default only one keeps its core."""
    job, crashes = recorded.lock.job, recorded.result.crashes
    if not crashes:
        raise ConfigError(f"{job} had no crash")
    named = _crashes_named(crashes, name)
    if not named or (not name and len(named) > 1):
        problem = f"has no crash {name!r}" if name else f"kept {len(named)} cores"
        raise ConfigError(f"{job} {problem}. Its crashes are:{listing(list(map(_crash_text, crashes)))}")
    signatures = {crash.signature for crash in named}
    for crash in (*named, *crashes):
        if crash.core and crash.signature in signatures:
            if crash not in named:
                say(f"{named[0].name} has no core, but {crash.name} has the same signature")
            return crash
    raise ConfigError(
        f"{named[0].name} has no core. {named[0].note}\n`nightrig repro --gdb` runs the test under gdb"
    )


def _crash_text(crash: Crash) -> str:
    return f"{crash.name}: {crash.cause}" + (f" in {crash.test}" if crash.test else "")


def _fetch_core(recorded: RecordedJob, crash: Crash, folder: Path) -> Path:
    """Downloads and unpacks the core into `folder`, and returns its path."""
    name, url = f"crashes/{crash.name}/{crash.core}", recorded.run.url
    packed, core = folder / "core.zst", folder / "core"
    if not recorded.run.download(recorded.lock.job, name, packed):
        raise ConfigError(
            f"{url} lacks {name}. If this copy has no cores, give the run's URL in the store. "
            "There, `clean --store` removes old cores"
        )
    try:
        with packed.open("rb") as source, core.open("wb") as target:
            room = shutil.disk_usage(folder).free * _SHARE_OF_FREE_SPACE
            declared = zstandard.frame_content_size(source.read(_LONGEST_ZSTD_HEADER))
            source.seek(0)
            for chunk in zstandard.ZstdDecompressor().read_to_iter(source):
                if max(declared, target.tell() + len(chunk)) > room:
                    raise ConfigError(
                        f"{name} unpacks to more than the {room / (1 << 30):.1f} GiB that {folder.parent} "
                        "can spare: set TMPDIR to a folder on a larger disk"
                    )
                target.write(chunk)
    except zstandard.ZstdError as error:
        raise ConfigError(f"{name} in {url} is damaged: {error}") from None
    packed.unlink()
    return core
