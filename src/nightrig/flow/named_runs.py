"""Finds the run that `latest`, a name or a run id stands for, and gives names to runs.

Each may be written alone, or after a store's URL: `latest`, `s3://ci/nightly/latest`. A name is the file
`names/NAME.json` in the store. A project with no store uses its folder `runs/` as one.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from nightrig.config.jobs import select
from nightrig.errors import ConfigError, suggest
from nightrig.flow.run_folder import RUNS
from nightrig.flow.stored_run import RUN_MARKERS, StoredRun
from nightrig.judge.diff import was_cut_short
from nightrig.store import Store, open_store
from nightrig.values.base import FORMAT, Say, Value, decode, encode
from nightrig.values.host import Host
from nightrig.values.plan import Choice, Plan
from nightrig.values.result import JobResult
from nightrig.values.site import OLD_NIGHT, folder_order

LATEST = "latest"

RUN_ID = re.compile(r"\d{8}-\d{6}-[\w.-]+")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}")
_ALL_JOBS = Choice()


class _NameFile(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    run: str
    """The run's folder in the store."""


def store_of_runs(host: Host, option: str) -> Store:
    """Returns the store of `--store` or nightrig.yaml, or else the folder `runs/`."""
    return open_store(option or host.store or str(RUNS), host.s3)


def locate(text: str, host: Host, store_option: str, say: Say, wanted: Choice = _ALL_JOBS) -> str:
    """Returns the location of the run that `text` stands for. Any other text is returned as it is.

    A file or folder that exists comes before a name. `wanted` selects the jobs that `latest` must have.
    """
    parent, slash, word = text.rstrip("/").rpartition("/")
    is_bucket = parent.endswith(":/")
    if is_bucket or os.path.exists(os.path.expanduser(text)) or not _NAME.fullmatch(word):
        return text
    store = open_store(parent or "/", host.s3) if slash else store_of_runs(host, store_option)
    if _holds_run(store.at(word)):
        return store.at(word).url
    if word == LATEST:
        return latest_night(store, say, wanted).url
    folder = _named_folder(store, word)
    if folder and not _holds_run(store.at(folder)):
        raise ConfigError(f"{word} is the name of the run {folder}, which is no longer in {store.url}")
    return store.at(folder).url if folder else text


def run_folders(store: Store) -> list[str]:
    """Returns the store's folders that are named like a run."""
    return list(filter(RUN_ID.fullmatch, store.folders()))


def locate_for_job(text: str, host: Host, store_option: str, say: Say, job: str) -> str:
    """Locates a run for a command about one job. `latest` is then that job's last night, if it has one."""
    if job:
        with contextlib.suppress(ConfigError):
            return locate(text, host, store_option, say, Choice(only=(job,)))
    return locate(text, host, store_option, say)


def open_run(text: str, host: Host, store_option: str, say: Say, wanted: Choice = _ALL_JOBS) -> StoredRun:
    """Returns the run that `text` stands for. If there is none, the error suggests the nearest name."""
    location = locate(text, host, store_option, say, wanted)
    if _NAME.fullmatch(location) and not os.path.exists(location):
        store = store_of_runs(host, store_option)
        hint = suggest(text, [LATEST, *names(store)])
        raise ConfigError(f"{text} is not a folder, and {store.url} has no run of that name or id; {hint}")
    return StoredRun.open(location, host)


def latest_night(store: Store, say: Say, wanted: Choice = _ALL_JOBS) -> StoredRun:
    """Returns the store's newest night in which every wanted job ran all of its tests, red or green.

    It says which night that is, whether it is old, and whether a newer one was passed over.
    """
    passed_over = []
    for run, plan in _nights(store, wanted):
        if problem := incompleteness(run, plan, wanted):
            passed_over.append(f"{plan.id} is not complete: {problem}")
            continue
        say(f"{LATEST} is the run {plan.id}" + (f"; the newer run {passed_over[0]}" if passed_over else ""))
        if note := age_note(plan):
            say(note)
        return run
    raise ConfigError(
        f"{store.url} has no complete night{' of the selected jobs' if _selects(wanted) else ''}, so there "
        f"is no {LATEST}. "
        + (f"The run {passed_over[0]}. " if passed_over else "")
        + "Give the store with --store, or give a run's folder"
    )


def age_note(plan: Plan) -> str:
    """Returns a sentence that says how old the run is, or nothing if it is recent."""
    age = datetime.now(UTC) - datetime.fromisoformat(plan.started).astimezone(UTC)
    if age <= OLD_NIGHT:
        return ""
    length = f"{age.days} days" if age.days > 1 else f"{age // timedelta(hours=1)} hours"
    return f"the run {plan.id} is old: it began {length} ago"


def _nights(store: Store, wanted: Choice) -> Iterator[tuple[StoredRun, Plan]]:
    """Yields the runs of the matrix's own code that have the wanted jobs, newest first.

    Runs that chose other jobs than the matrix's, as `--suite` does, come after all the others.
    """
    trials = []
    for folder in sorted(run_folders(store), key=folder_order, reverse=True):
        run = StoredRun(store.at(folder))
        try:
            plan = run.plan()
            select(plan.jobs, wanted)
        except ConfigError:
            continue
        if plan.part or plan.rerun_disabled or plan.choice.is_experiment:
            continue
        if _is_trial(plan.choice, wanted):
            trials.append((run, plan))
        else:
            yield run, plan
    yield from trials


def _is_trial(chosen: Choice, wanted: Choice) -> bool:
    """Returns whether the run replaced or narrowed the matrix's jobs in a way that was not asked for now."""
    narrowed = chosen.only or (chosen.suites and not wanted.suites) or (chosen.torches and not wanted.torches)
    return bool(narrowed and not wanted.only)


def _selects(choice: Choice) -> bool:
    return bool(choice.devices or choice.only or choice.suites or choice.torches)


def incompleteness(run: StoredRun, plan: Plan, wanted: Choice) -> str:
    """Returns why the run is not a complete night, or nothing if it is one."""
    try:
        result = run.result()
    except ConfigError as error:
        return str(error)
    if result is None:
        return "it has not ended"
    if result.cancelled:
        return "it was cancelled"
    ids = {job.id for job in select(plan.jobs, wanted)}
    jobs = [job for job in result.jobs if job.id in ids]
    if unfinished := next((job for job in jobs if _lacks_results(job)), None):
        return f"{unfinished.id} did not run all of its tests"
    return "" if any(job.reproducible for job in jobs) else "it has only the results of other tools"


def _lacks_results(job: JobResult) -> bool:
    """Returns True also for a job that gave up, as after `max_crashes`: a gate could not judge the rest."""
    gave_up = any(test.outcome == "not_run" and test.status != "known" for test in job.tests)
    return gave_up or job.partial or was_cut_short(job)


def names(store: Store) -> dict[str, str]:
    """Returns the folder of each named run in the store, by name."""
    found = (key.removeprefix("names/").removesuffix(".json") for key in store.keys("names"))
    return {name: folder for name in found if (folder := _named_folder(store, name))}


def give_name(store: Store, run: StoredRun, name: str, *, move: bool) -> str:
    """Names a finished run of this store, and returns its folder there. `move` takes a name that is used."""
    if not _NAME.fullmatch(name) or name == LATEST or RUN_ID.fullmatch(name):
        raise ConfigError(
            f"{name!r} cannot be a name. Use up to 100 letters, digits and `._+-`, such as v2.1.0, "
            f"but not `{LATEST}` or a run id"
        )
    folder = _folder_in(store, run)
    key, data = f"names/{name}.json", encode(_NameFile(run=folder))
    if move:
        store.put(key, data)
    elif not store.create(key, data):
        raise ConfigError(f"{name} is the name of the run {_named_folder(store, name)}: --force moves it")
    return folder


def _folder_in(store: Store, run: StoredRun) -> str:
    """Returns the store's folder that holds this run, or its uploaded copy."""
    result = run.result()
    if result is None:
        raise ConfigError(f"{run.url} has not ended, so it cannot be given a name")
    for url in (run.url, result.location):
        parent, _, folder = url.rstrip("/").rpartition("/")
        if parent == store.url.rstrip("/") and _holds_run(store.at(folder)):
            return folder
    raise ConfigError(
        f"{run.url} is not in {store.url}. Put it there first, with `nightrig report RUN --store STORE`"
    )


def _named_folder(store: Store, name: str) -> str:
    key = f"names/{name}.json"
    data = store.get(key)
    return "" if data is None else decode(data, _NameFile, f"{store.url}/{key}").run


def _holds_run(store: Store) -> bool:
    return any(map(store.exists, RUN_MARKERS))
