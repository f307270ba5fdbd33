"""Applies a retention period to a store, for `clean --store`. It removes only files that nightrig wrote.

The steps are ordered so that an interrupted command leaves no run that looks whole, and the next one
finishes the work.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from nightrig.cache.builds import BuildRecord
from nightrig.concurrency import in_parallel
from nightrig.errors import ConfigError, short_list
from nightrig.flow.named_runs import RUN_ID, latest_night, names, run_folders
from nightrig.flow.site import REQUESTS_AT_ONCE, entry_key, entry_versions, read_overview, update_site
from nightrig.flow.stored_run import StoredRun
from nightrig.judge.nights import SHOWN_NIGHTS
from nightrig.report import REPORT_FILES
from nightrig.report.text import counted
from nightrig.store import Store
from nightrig.values.base import Say, decode
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice

_UNKNOWN_AGE = -1
"""The age of a folder that no plan shows to be a run. It never expires."""
_UNENDED_SECONDS = 2 * 86400
"""A run with no report may still be running for this long."""

_PART = r"(parts/[^/]+/)?"
_OWN_FILE = re.compile(
    rf"{_PART}(plan\.json|{'|'.join(map(re.escape, REPORT_FILES))}|(jobs|blobs)/.+)", re.DOTALL
)
_PLAN = re.compile(rf"{_PART}plan\.json")
_RESULT = re.compile(r"run\.json")
_CORE = re.compile(rf"{_PART}jobs/[^/]+/(reruns/[^/]+/)?crashes/.+\.zst")
_LOCK = re.compile(rf"{_PART}jobs/[^/]+/(against/)?lock\.json")
_OF_A_RUN = re.compile(r"(?:history/[^/]+|notified)/(?P<id>\d{8}-\d{6}-[0-9a-f]+)[\w.-]*\.json")
_BUILD = re.compile(r"builds/[0-9a-f]+\.json")

Sizes = dict[str, int]
"""The bytes of some objects, by their keys in the store."""


@dataclass(frozen=True)
class _Run:
    folder: str
    id: str
    age: float
    """Seconds since it began."""
    files: Sizes
    """By their keys in the run's folder."""

    def matching(self, pattern: re.Pattern[str]) -> Sizes:
        return {f"{self.folder}/{key}": size for key, size in self.files.items() if pattern.fullmatch(key)}


def apply_retention(store: Store, run_age: float, core_age: float, say: Say, *, dry_run: bool) -> None:
    """Removes the cores and the runs that are older than these seconds, and what only those runs need."""
    folders = run_folders(store)
    if not folders:
        raise ConfigError(f"{store.url} holds no run, so nothing was removed: check the store's address")
    runs = in_parallel(lambda folder: _read_run(store, folder), folders, REQUESTS_AT_ONCE)
    if unknown := [run.folder for run in runs if run.age == _UNKNOWN_AGE]:
        say(f"keeping what has no readable plan.json: {short_list(unknown, 3)}")
    reasons = _reasons_to_keep(store, runs)
    for run in runs:
        if run.folder in reasons and run.age > run_age:
            say(f"keeping {run.folder}: {reasons[run.folder]}")
    free = [run for run in runs if run.folder not in reasons]
    expired = [run for run in free if run.age > run_age]
    kept = [run for run in runs if run.folder in reasons or run.age <= run_age]
    removal = _Removal(store, say, dry_run)

    removal.remove("core", _joined(run.matching(_CORE) for run in free if run.age > min(core_age, run_age)))
    _remove_from_site(removal, expired)
    _remove_wheels(removal, expired, kept, run_age)
    for run in expired:
        plans = run.matching(_PLAN)
        removal.delete({key: size for key, size in run.matching(_OWN_FILE).items() if key not in plans})
        removal.delete(plans)
        say(f"{removal.verb} the run {run.folder}")
    removal.remove("old history record", _old_records(store, {run.id for run in kept}, run_age))
    total = f"{len(expired):,} of {counted(len(runs), 'run')}, and {_megabytes(removal.deleted)} in all"
    say(f"{removal.verb} {total}, from {store.url}")


class _Removal:
    """Deletes objects, or in a dry run only counts them."""

    def __init__(self, store: Store, say: Say, dry_run: bool) -> None:
        self.store = store
        self.say = say
        self.verb = "would remove" if dry_run else "removed"
        self.deleted: Sizes = {}
        self.dry_run = dry_run

    def delete(self, objects: Sizes) -> None:
        if not self.dry_run:
            in_parallel(self.store.delete, objects.keys() - self.deleted.keys(), REQUESTS_AT_ONCE)
        self.deleted |= objects

    def remove(self, noun: str, objects: Sizes) -> None:
        """Deletes the objects, and says so."""
        self.delete(objects)
        if objects:
            self.say(f"{self.verb} {counted(len(objects), noun)}, {_megabytes(objects)}")


def _megabytes(objects: Sizes) -> str:
    return f"{sum(objects.values()) / 1e6:,.1f} MB"


def _joined(parts: Iterable[Sizes]) -> Sizes:
    return {key: size for part in parts for key, size in part.items()}


def _age(time: datetime) -> float:
    return (datetime.now(UTC) - time.astimezone(UTC)).total_seconds()


def _read_run(store: Store, folder: str) -> _Run:
    """Reads a run's age from its plan. Before `report` has merged them, only its parts have a plan."""
    files = {key: each.size for key, each in store.at(folder).objects().items()}
    for key in sorted(filter(_PLAN.fullmatch, files), key=len):
        with contextlib.suppress(ConfigError):
            plan = StoredRun(store.at(folder).at(key.removesuffix("plan.json"))).plan()
            return _Run(folder, plan.id, _age(datetime.fromisoformat(plan.started)), files)
    return _Run(folder, folder, _UNKNOWN_AGE, files)


def _reasons_to_keep(store: Store, runs: Iterable[_Run]) -> dict[str, str]:
    """Returns the folders of the runs that stay whole however old they are, each with the reason."""
    unended = (run for run in runs if "run.json" not in run.files and run.age < _UNENDED_SECONDS)
    reasons = {run.folder: "it may still be running" for run in unended}
    current = read_overview(store).current.values()
    for device in {"", *(night.job.axes.get("device", "") for night in current)}:
        with contextlib.suppress(ConfigError):
            run = latest_night(store, lambda _: None, Choice(devices=(device,) if device else ()))
            reasons[run.url.rpartition("/")[2]] = "it is the `latest` with which gates are compared"
    reasons |= {night.run.folder: "it is the newest night of its jobs" for night in current}
    return reasons | {folder: f"it has the name {name}" for name, folder in names(store).items()}


def _remove_from_site(removal: _Removal, expired: Collection[_Run]) -> None:
    """Takes the runs off the site, and also those that something else has removed from the store."""
    store = removal.store
    removal.delete(_joined(run.matching(_RESULT) for run in expired))
    listed = set(filter(RUN_ID.fullmatch, entry_versions(store)))
    remaining = set(store.folders()) - {run.folder for run in expired}
    removal.delete(dict.fromkeys(map(entry_key, listed - remaining), 0))
    if not removal.dry_run:
        try:
            update_site(store)
        except ConfigError as error:
            removal.say(f"the site was not updated: {error}")


def _remove_wheels(removal: _Removal, expired: Iterable[_Run], kept: Iterable[_Run], age: float) -> None:
    """Removes the wheels of expired runs and of old builds, unless a kept run or a newer build has them."""
    store = removal.store
    if not (blobs := store.objects("blobs")):
        return
    unused: set[str] = set()
    for run in expired:
        with contextlib.suppress(ConfigError):
            unused |= _wheels_of(store, run)
    try:
        needed = {wheel for run in kept for wheel in _wheels_of(store, run)}
        builds = {key: each for key, each in store.objects("builds").items() if _BUILD.fullmatch(key)}
        built = {
            key: f"blobs/{decode(store.get(key) or b'', BuildRecord, key).wheel.sha256}" for key in builds
        }
    except ConfigError as error:
        removal.say(f"keeping all wheels, because it is not known which are needed: {error}")
        return
    needed |= {
        built[key] for key, each in builds.items() if _age(datetime.fromtimestamp(each.modified, UTC)) <= age
    }
    removal.delete({key: builds[key].size for key, wheel in built.items() if wheel not in needed})
    unused = (unused | set(built.values())) - needed
    removal.remove("wheel", {key: each.size for key, each in blobs.items() if key in unused})


def _wheels_of(store: Store, run: _Run) -> set[str]:
    """Returns the keys at which the store may keep the wheels of the run's locks."""
    keys = list(run.matching(_LOCK))
    contents = in_parallel(store.get, keys, REQUESTS_AT_ONCE)
    locks = (decode(data or b"", Lock, key) for key, data in zip(keys, contents, strict=True))
    return {f"blobs/{wheel.sha256}" for lock in locks for wheel in lock.wheels}


def _old_records(store: Store, kept: Collection[str], age: float) -> Sizes:
    """Returns the history records of expired runs, and their marks of a sent message.

    Each job keeps its last records, because the next night is judged by them.
    """
    by_folder: dict[str, dict[str, Sizes]] = defaultdict(lambda: defaultdict(dict))
    for key, each in (store.objects("history") | store.objects("notified")).items():
        if name := _OF_A_RUN.fullmatch(key):
            by_folder[key.rpartition("/")[0]][name["id"]][key] = each.size
    return _joined(files for runs in by_folder.values() for files in _expired(runs, kept, age))


def _expired(runs: Mapping[str, Sizes], kept: Collection[str], age: float) -> Iterator[Sizes]:
    start = datetime.fromtimestamp(max(0, datetime.now(UTC).timestamp() - age), UTC)
    for run in sorted(runs)[:-SHOWN_NIGHTS]:
        if run not in kept and run < f"{start:%Y%m%d-%H%M%S}":
            yield runs[run]
