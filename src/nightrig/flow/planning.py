"""Resolves a plan's jobs, and saves in the run folder all that running and judging them will need."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nightrig import paths
from nightrig.cache import Cache
from nightrig.config.project import Project
from nightrig.errors import ConfigError, NightrigError, SetupError
from nightrig.flow.gating import ReferenceRun
from nightrig.flow.judging import locked_baseline
from nightrig.flow.publishing import HISTORY_NIGHTS
from nightrig.flow.run_folder import RunFolder, new_run
from nightrig.flow.stored_run import StoredRun, job_key
from nightrig.flow.stores import chosen_store, history_store, remember_store
from nightrig.judge.forecast import FORECAST_NIGHTS, forecast_from
from nightrig.judge.history import durations, first_bad_nights, join_tries, summarise
from nightrig.runtime import AUTO, open_runtime
from nightrig.store import Store
from nightrig.store.records import read_history
from nightrig.values.base import Say
from nightrig.values.history import HistorySummary
from nightrig.values.host import Host
from nightrig.values.job import Job
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice, Plan, Planned

_OLD_NIGHTS = 30


def open_cache(host: Host, run: Store | None = None, store: Store | None = None) -> Cache:
    """Returns the host's cache. It looks for missing blobs in the run and the store, and for builds too."""

    def fetch_blob(sha256: str, destination: Path) -> bool:
        return any(place.download(f"blobs/{sha256}", destination) for place in (run, store) if place)

    return Cache(paths.cache_folder(), host, fetch_blob, store)


def new_plan(project: Project, jobs: Sequence[Job], choice: Choice) -> Plan:
    run_id, started = new_run()
    planned = tuple(Planned(job.id, job.axes) for job in jobs)
    matrix = str(project.matrix_file.absolute())
    return Plan(id=run_id, started=started, jobs=planned, choice=choice, matrix=matrix)


def resolve_plan(
    project: Project,
    jobs: Sequence[Job],
    choice: Choice,
    out: Path | None,
    store: str,
    refresh: bool,
    say: Say,
    reference: ReferenceRun | None = None,
) -> tuple[Plan, dict[str, Lock]]:
    """Resolves the jobs for the `plan` command. With `out`, it saves the plan there for `run --plan`."""
    host = project.host()
    if reference and out:
        reference.refuse_as_output(out)
    cache = open_cache(host, reference.files.store if reference else None)
    pin = open_runtime(AUTO, host, cache).pin if out else lambda lock: lock
    plan, locks = lock_jobs(new_plan(project, jobs, choice), jobs, cache, pin, say, refresh, reference)
    if out:
        plan = replace(plan, store=chosen_store(host, store))
        folder, history = RunFolder(out), history_store(project, store)
        with folder.held():
            folder.make_room()
            folder.write_plan(plan)
            if reference:
                reference.save(folder)
            for lock in locks:
                save_lock(folder, lock, cache)
            saved = (save_history(folder, plan, job, history, with_durations=True) for job in plan.jobs)
            plan = replace(plan, jobs=tuple(saved))
            for lock in locks:
                save_forecast(folder, plan, lock.job, history)
            folder.write_plan(plan)
        remember_store(plan.store)
        say(f"saved the plan {plan.id}; run it with: nightrig run --plan {shlex.quote(str(out))}")
    return plan, {lock.job: lock for lock in locks}


def lock_jobs(
    plan: Plan,
    jobs: Sequence[Job],
    cache: Cache,
    pin: Callable[[Lock], Lock],
    say: Say,
    refresh: bool = False,
    reference: ReferenceRun | None = None,
) -> tuple[Plan, list[Lock]]:
    """Resolves the jobs. One that fails stays in the plan with its error, and does not stop the others.

    A gate's jobs are not resolved: they take the locks of its `reference`, with the change in them.
    """
    from nightrig.resolve import resolve

    resolved = (reference.swap_code if reference else resolve)(jobs, cache, say, refresh)
    locks, planned = [], {entry.id: entry for entry in plan.jobs}
    for job in jobs:
        lock, entry = resolved[job.id], Planned(job.id, job.axes)
        try:
            if isinstance(lock, NightrigError):
                raise lock
            locked_baseline(lock, cache)  # A mistake in the baseline is found now, not after the tests.
            locks.append(pin(replace(lock, notes=(*lock.notes, *job.notes))))
        except SetupError as error:
            entry = replace(entry, error=f"{error}\n{error.log[-20_000:]}", check=error.check)
        except NightrigError as error:
            entry = replace(entry, error=str(error), misconfigured=isinstance(error, ConfigError))
        planned[job.id] = entry
    return replace(plan, jobs=tuple(planned.values())), locks


def save_lock(folder: RunFolder, lock: Lock, cache: Cache) -> None:
    """Writes a lock into the run folder, after the blobs that it names."""
    for blob in lock.blobs:
        if not folder.store.exists(f"blobs/{blob}"):
            folder.store.upload(f"blobs/{blob}", cache.blob(blob))
    folder.job(lock.job).write_lock(lock)


def save_history(
    folder: RunFolder, plan: Plan, job: Planned, store: Store, *, with_durations: bool = False
) -> Planned:
    """Saves what the judge needs of the job's earlier nights, and returns the job with where it came from.

    What is saved stays, with one exception: a store's history replaces that of a host's cache.
    `with_durations` also saves the seconds of each test, for a split into shards.
    """
    key = job_key(job.id, "history.json")
    saved = folder.store.exists(key)
    if (job.history and not plan.store) or (saved and job.history == "store"):
        return job
    lock = folder.readable_lock(job.id)
    if lock is None:
        return job
    records = read_history(store, job.id, plan.id, HISTORY_NIGHTS)
    if with_durations:
        folder.store.put(job_key(job.id, "durations.json"), msgspec.json.encode(durations(records)))
    if records or not saved:
        folder.store.put(key, msgspec.json.encode(_with_old_nights(summarise(records, lock), store)))
    return replace(job, history="store" if plan.store else "local")


def _with_old_nights(history: HistorySummary, store: Store) -> HistorySummary:
    """Reads the records of first bad nights that are older than the summary, after the first release.

    Later records repeat these nights, so they are read only once.
    """
    if history.previous is None or history.previous.causes is not None:
        return history
    found = dict(history.first_bad)
    undescribed = {run for run in history.since.values() if run not in found or not found[run].previous}
    for run in sorted(undescribed)[:_OLD_NIGHTS]:
        # "~" sorts after the run's own id, and before the id of the next run.
        found |= first_bad_nights(join_tries(read_history(store, history.previous.job, f"{run}~", 2)), {run})
    return replace(history, first_bad=found)


def save_history_or_say(
    folder: RunFolder, plan: Plan, job: Planned, store: Store, say: Say, *, with_durations: bool = False
) -> Planned:
    """Calls `save_history`. If that fails, the job is left with no history, so that it cannot pass."""
    try:
        return save_history(folder, plan, job, store, with_durations=with_durations)
    except NightrigError as error:
        say(f"{job.id}: its history could not be read: {error}")
        (folder.job(job.id).path / "history.json").unlink(missing_ok=True)
        return replace(job, history="store")


def save_forecast(folder: RunFolder, plan: Plan, job: str, store: Store) -> None:
    """Saves each test's chance of failing and its seconds, by which `--budget` orders the tests."""
    key = job_key(job, "forecast.json")
    if not folder.store.exists(key) and (records := read_history(store, job, plan.id, FORECAST_NIGHTS)):
        folder.store.put(key, msgspec.json.encode(forecast_from(records)))


def copy_plan(source: StoredRun, folder: RunFolder, plan: Plan) -> None:
    """Copies a saved plan's locks, history and blobs into the folder where its jobs will run."""
    for job in plan.jobs:
        for name in ("durations.json", "forecast.json", "history.json", "lock.json"):
            source.download(job.id, name, folder.job(job.id).path / name)
        if lock := folder.readable_lock(job.id):
            folder.copy_blobs(lock, source)
            folder.copy_reference(job.id, source)
        if not job.error and not folder.store.exists(job_key(job.id, "lock.json")):
            raise ConfigError(f"{source.url} has no lock for {job.id}: save the plan again with `plan --out`")
