"""`debug`: a crash's core in gdb, beside the very libraries that it was made with."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import zstandard

from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import ConfigError, ExitCode
from nightrig.flow.stores import open_run
from nightrig.report.progress import Progress
from nightrig.repro import preview
from nightrig.repro.archive import Archive
from nightrig.repro.interactive import hand_over
from nightrig.repro.recorded import Recorded, listing, open_job
from nightrig.repro.trials import open_executor
from nightrig.values.events import Crash


def debug(project: Project, location: str, name: str, job: str, runtime: str, store: str) -> ExitCode:
    """`name` is a crash's folder or its test. It may be empty where the job kept one core."""
    run, progress = open_run(location, project.host()), Progress(())
    recorded = open_job(run, job, lambda each: bool(_named(each.crashes, name)))
    crash = _with_core(recorded, name, progress)
    cache = Archive(project, run, recorded.plan, store, progress.say).cache
    with on_signals() as cancel, tempfile.TemporaryDirectory(prefix="nightrig-core-") as scratch:
        executor = open_executor(project, cache, recorded, runtime, progress, cancel)
        preview.announce(executor, recorded, recorded.lock, on_device=False)
        progress.say(f"fetching the core of {_described(crash)}")
        core = unless_cancelled(lambda: _fetch(recorded, crash, Path(scratch)), cancel, grace=0)
        return hand_over(executor, recorded.plan.id, recorded.lock, "core", inputs=[core])


def _named(crashes: Sequence[Crash], name: str) -> list[Crash]:
    if not name:
        return [crash for crash in crashes if crash.core]
    return [crash for crash in crashes if name == crash.test or Path(name).name == crash.name]


def _with_core(recorded: Recorded, name: str, progress: Progress) -> Crash:
    """By default one core is kept for each signature, and stands for the other crashes too."""
    crashes = recorded.result.crashes
    if not crashes:
        raise ConfigError(f"{recorded.lock.job} had no crash")
    named = _named(crashes, name)
    if not named or (not name and len(named) > 1):
        problem = f"has no crash {name!r}" if name else f"kept {len(named)} cores"
        raise ConfigError(
            f"{recorded.lock.job} {problem}. Its crashes are:{listing(list(map(_described, crashes)))}"
        )
    signatures = {crash.signature for crash in named}
    for crash in (*named, *(each for each in crashes if each.signature in signatures)):
        if crash.core:
            if crash not in named:
                progress.say(f"{named[0].name} has no core, but {crash.name} has the same signature")
            return crash
    raise ConfigError(
        f"{named[0].name} has no core. {named[0].note}\n`nightrig repro --gdb` runs the test under gdb"
    )


def _described(crash: Crash) -> str:
    return f"{crash.name}: {crash.cause}" + (f" in {crash.test}" if crash.test else "")


def _fetch(recorded: Recorded, crash: Crash, folder: Path) -> Path:
    key = f"jobs/{recorded.lock.job}/crashes/{crash.name}/{crash.core}"
    packed, core = folder / "core.zst", folder / "core"
    if not recorded.store.download(key, packed):
        raise ConfigError(
            f"{recorded.store.url} lacks {key}. If this copy has no cores, give the run's URL in the store"
        )
    try:
        with packed.open("rb") as source, core.open("wb") as target:
            zstandard.ZstdDecompressor().copy_stream(source, target)
    except zstandard.ZstdError as error:
        raise ConfigError(f"{recorded.store.url}/{key} is damaged: {error}") from None
    packed.unlink()
    return core
