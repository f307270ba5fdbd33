"""The `build` command: builds the wheels of a saved plan once, and puts them in the store for all hosts."""

import threading

from nightrig.cache import Cache
from nightrig.cache.builds import BuildRecord
from nightrig.concurrency import cancellable, on_signals
from nightrig.config.jobs import select
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, ExitCode, InfrastructureError, NightrigError, SetupError
from nightrig.flow.planning import open_cache
from nightrig.flow.stored_run import StoredRun
from nightrig.flow.stores import chosen_store
from nightrig.runtime import open_runtime
from nightrig.runtime.base import Runtime
from nightrig.store import open_store
from nightrig.values.base import FORMAT, Say, Value
from nightrig.values.lock import Lock, Wheel
from nightrig.values.plan import Choice, Planned


class JobWheels(Value, frozen=True):
    """The wheels that were built for one job, or why they could not be."""

    id: str
    wheels: tuple[Wheel, ...] = ()
    error: str = ""


class BuildResult(Value, frozen=True, kw_only=True):
    """What `build --json` prints."""

    format: int = FORMAT
    store: str
    jobs: tuple[JobWheels, ...]


def build_plan(
    project: Project, location: str, choice: Choice, runtime_name: str, store_option: str, say: Say
) -> tuple[BuildResult, ExitCode]:
    """Builds for each selected job in turn, since one build uses all cores. A failure stops no other job."""
    host = project.host()
    saved = StoredRun.open(location, host)
    jobs = select(saved.plan().jobs, choice)
    url = chosen_store(host, store_option)
    store = open_store(url, host.s3) if url else None
    if store:
        store.check()  # A store that does not work is found now, not after hours of compiling.
    else:
        say("there is no store, so the wheels stay on this host; --store shares them")
    cache = open_cache(host, saved.store, store=store)
    runtime = open_runtime(runtime_name, host, cache)
    results, codes = [], []
    with on_signals() as cancel:
        for job in jobs:
            try:
                wheels = _build_job(_lock_of(saved, job), runtime, cache, bool(store), say, cancel)
                results.append(JobWheels(job.id, wheels))
            except Cancelled:
                raise
            except NightrigError as error:
                results.append(JobWheels(job.id, error=str(error)))
                codes.append(error.exit_code)
    return BuildResult(store=url, jobs=tuple(results)), min(codes, default=ExitCode.PASS)


def _lock_of(saved: StoredRun, job: Planned) -> Lock:
    """Returns the job's lock, or raises the error that kept the job from being resolved."""
    if lock := saved.lock(job.id):
        return lock
    if job.check:
        raise SetupError(job.check, job.error)
    if job.error and not job.misconfigured:
        raise InfrastructureError(job.error)
    raise ConfigError(job.error or f"{saved.url} has no lock for it: save the plan again with `plan --out`")


def _build_job(
    lock: Lock, runtime: Runtime, cache: Cache, share: bool, say: Say, cancel: threading.Event
) -> tuple[Wheel, ...]:
    """Returns the job's wheels. Each one is shared as soon as it exists, in case a later one fails."""
    wheels: dict[str, Wheel] = {}

    def keep(record: BuildRecord) -> None:
        if record.key not in wheels:
            kept = cancellable(lambda: cache.builds.share(record), cancel) if share else record
            wheels[record.key] = kept.wheel

    runtime.build_wheels(lock, keep, lambda text: say(f"{lock.job}: {text}"), cancel)
    return tuple(wheels.values())
