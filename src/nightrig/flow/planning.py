"""Resolve: a plan's jobs get their locks, and the run folder gets all that those locks need."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from nightrig import paths
from nightrig.cache import Cache
from nightrig.config.project import Project
from nightrig.errors import ConfigError, NightrigError, SetupError
from nightrig.flow.executor import effective_suite
from nightrig.flow.publishing import HISTORY_NIGHTS
from nightrig.flow.run_folder import RunFolder, new_run
from nightrig.flow.stores import history_store
from nightrig.judge.baselines.reading import parse_baseline
from nightrig.judge.history import durations
from nightrig.runtime import open_runtime
from nightrig.store import Store
from nightrig.store.records import read_history
from nightrig.values.base import Say
from nightrig.values.history import Record
from nightrig.values.host import Host
from nightrig.values.job import Job
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice, Plan, Planned


def open_cache(host: Host, *stores: Store | None) -> Cache:
    """The host's cache, which can also take blobs from these run folders and stores."""

    def elsewhere(sha256: str, destination: Path) -> bool:
        return any(store.download(f"blobs/{sha256}", destination) for store in stores if store)

    return Cache(paths.cache_folder(), host, elsewhere)


def new_plan(project: Project, jobs: Sequence[Job], choice: Choice) -> Plan:
    run, started = new_run()
    planned = tuple(Planned(job.id, job.axes) for job in jobs)
    return Plan(
        id=run, started=started, jobs=planned, choice=choice, matrix=str(project.matrix_file.absolute())
    )


def lock_jobs(
    plan: Plan,
    jobs: Sequence[Job],
    cache: Cache,
    pin: Callable[[Lock], Lock],
    say: Say,
    refresh: bool = False,
) -> tuple[Plan, list[Lock]]:
    """A job that does not resolve stays in the plan with its error, and does not stop the others."""
    from nightrig.resolve import resolve

    resolved = resolve(jobs, cache, say, refresh=refresh)
    locks, planned = [], {entry.id: entry for entry in plan.jobs}
    for job in jobs:
        try:
            if isinstance(lock := resolved[job.id], NightrigError):
                raise lock
            if lock.baseline:
                parse_baseline(cache.blob(lock.baseline).read_bytes(), effective_suite(lock).baseline)
            locks.append(pin(replace(lock, notes=(*lock.notes, *job.notes))))
            planned[job.id] = Planned(job.id, job.axes)
        except SetupError as error:
            planned[job.id] = Planned(job.id, job.axes, f"{error}\n{error.log[-20_000:]}", check=error.check)
        except NightrigError as error:
            planned[job.id] = Planned(job.id, job.axes, str(error), isinstance(error, ConfigError))
    return replace(plan, jobs=tuple(planned.values())), locks


def save_locks(
    folder: RunFolder,
    plan: Plan,
    locks: Sequence[Lock],
    cache: Cache,
    records: Callable[[str], list[Record]],
    *,
    saved: bool,
) -> None:
    """`saved`: the plan may later be split with `--shard`, so every job needs its durations."""
    for lock in locks:
        for blob in lock.blobs:
            if not folder.store.exists(f"blobs/{blob}"):
                folder.store.upload(f"blobs/{blob}", cache.blob(blob))
        # Machines that plan for themselves could see different histories, and so split differently.
        if saved or (lock.suite.shards != 1 and not plan.shard):
            folder.write_durations(lock.job, durations(records(lock.job)))
        folder.job(lock.job).write_lock(lock)
    folder.write_plan(plan)


def adopt(source: Store, folder: RunFolder, plan: Plan) -> None:
    """Copy a saved plan's locks into the folder where its jobs will run."""
    for job in plan.jobs:
        for name in ("durations.json", "lock.json"):
            source.download(f"jobs/{job.id}/{name}", folder.job(job.id).path / name)
        lock = folder.job(job.id).lock()
        if lock is None and not job.error:
            raise ConfigError(f"{source.url} has no lock for {job.id}: save the plan again with `plan --out`")
        copy_blobs(lock, source, folder)
    folder.write_plan(plan)


def copy_blobs(lock: Lock | None, source: Store, folder: RunFolder) -> None:
    for blob in lock.blobs if lock else ():
        if not folder.store.exists(f"blobs/{blob}"):
            source.download(f"blobs/{blob}", folder.path / "blobs" / blob)


def resolve_plan(
    project: Project,
    jobs: Sequence[Job],
    choice: Choice,
    out: Path | None,
    store: str,
    refresh: bool,
    say: Say,
) -> tuple[Plan, dict[str, Lock]]:
    host = project.host()
    cache = open_cache(host)
    pin = open_runtime("auto", host, cache).pin if out else lambda lock: lock
    plan, locks = lock_jobs(new_plan(project, jobs, choice), jobs, cache, pin, say, refresh)
    if out:
        folder, history = RunFolder(out), history_store(project, store)
        with folder.held():
            folder.make_room()
            folder.write_plan(plan)
            save_locks(
                folder,
                plan,
                locks,
                cache,
                lambda job: read_history(history, job, None, HISTORY_NIGHTS),
                saved=True,
            )
        say(f"saved the plan {plan.id}; run it with: nightrig run --plan {shlex.quote(str(out))}")
    return plan, {lock.job: lock for lock in locks}
