"""Keeps the site at a store's root up to date: `index.html` and `latest.json`.

Each run writes only its own entry, `site/runs/<folder>.json`. The two files are then made from all entries,
and made again if an entry has changed meanwhile. Whoever writes them last has therefore seen every entry.
So runs that end together lose nothing, and this needs no lock and no conditional write.
"""

import contextlib
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from nightrig.concurrency import in_parallel
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow.named_runs import names, run_folders
from nightrig.flow.stored_run import StoredRun
from nightrig.judge.nights import listed_run, nights_among, shown_runs
from nightrig.judge.overview import entry_of, overview_of
from nightrig.report import site_page
from nightrig.store import Store
from nightrig.values.base import FORMAT, Value, decode
from nightrig.values.causes import NightSummary
from nightrig.values.site import ListedRun, Overview, SiteEntry

REQUESTS_AT_ONCE = 8

_ENTRIES = "site/runs"
_LIST = "site/list.json"
_MOST_PASSES = 50


class _RunList(Value, frozen=True, kw_only=True):
    """Saves reading the entries of old runs. A row counts only while its entry has that version."""

    format: int = FORMAT
    rows: tuple[tuple[str, ListedRun], ...] = ()


def save_entry(store: Store, entry: SiteEntry) -> None:
    store.put(entry_key(entry.run.folder), msgspec.json.encode(entry))


def entry_key(folder: str) -> str:
    return f"{_ENTRIES}/{folder}.json"


def entry_versions(store: Store) -> dict[str, str]:
    """Returns the version of each stored entry, by its run's folder."""
    objects = store.at(_ENTRIES).objects().items()
    return {key.removesuffix(".json"): each.version for key, each in objects if key.endswith(".json")}


def update_site(store: Store) -> Overview:
    """Writes the site. A run that has no entry, such as one of an earlier nightrig, gets one."""
    for name, mark in site_page.MARKS.items():
        if mark not in (store.get(name) or mark):
            raise ConfigError(f"{store.url}/{name} is not nightrig's: move it, or give the store a prefix")
    versions = entry_versions(store)
    for _ in range(_MOST_PASSES):
        reader = _EntryReader(store, versions, run_folders(store))
        overview = reader.overview()
        in_parallel(lambda entry: save_entry(store, entry), reader.made.values(), REQUESTS_AT_ONCE)
        store.put(_LIST, msgspec.json.encode(reader.run_list()))
        for name, content in site_page.site_files(overview).items():
            store.put(name, content)
        before, versions = versions, entry_versions(store)
        if versions == before:
            return overview
    raise InfrastructureError(f"{store.url}/{_ENTRIES} changed each time that the site was written")


def read_overview(store: Store) -> Overview:
    """Returns what the site would show now. It writes nothing, so it also works where there is no site."""
    return _EntryReader(store, entry_versions(store), run_folders(store)).overview()


def earlier_nights(store: Store, before: str) -> list[NightSummary]:
    """Returns the last nights before the run with this id, oldest first, each as its last try left it."""
    versions = entry_versions(store)
    folders = [folder for folder in {*versions, *run_folders(store)} if folder < before]
    reader = _EntryReader(store, versions, folders)
    entries = {entry.run.folder: entry for entry in reader.shown_entries()}
    shown = shown_runs(reader.runs.values())
    return [summary for run in shown if (summary := entries[run.folder].summary)]


def counts_as_night(store: Store, run: ListedRun) -> bool:
    """Returns whether the run is a night of this store. A selection is one only if there is no other."""
    if run.kind != "selection":
        return run.kind == "night"
    versions = entry_versions(store)
    others = _EntryReader(store, versions, {*versions, *run_folders(store)}).runs.values()
    return run.id in {night.id for night in nights_among([*others, run])}


class _EntryReader:
    """Reads the entries of the runs in some folders. It reads whole entries only for the last nights."""

    def __init__(self, store: Store, versions: dict[str, str], folders: Iterable[str]) -> None:
        self._store = store
        self._versions = versions
        self._entries: dict[str, SiteEntry] = {}
        self.made: dict[str, SiteEntry] = {}
        """The entries that the store lacks, and that were made from the runs themselves."""
        listed = {
            run.folder: run for version, run in self._stored_rows() if versions.get(run.folder) == version
        }
        self.runs = {folder: listed[folder] for folder in folders if folder in listed}
        """Each run that has ended, by its folder."""
        self._read_entries([folder for folder in folders if folder not in listed])

    def overview(self) -> Overview:
        entries, named = self.shown_entries(), {}
        with contextlib.suppress(ConfigError):  # `nightrig name` reports a damaged name.
            named = names(self._store)
        return overview_of(list(self.runs.values()), entries, named)

    def run_list(self) -> _RunList:
        stored = (
            run for run in self.runs.values() if run.folder in self._versions and run.kind != "unreadable"
        )
        return _RunList(rows=tuple((self._versions[run.folder], run) for run in stored))

    def shown_entries(self) -> list[SiteEntry]:
        """Returns the whole entry of each try of the last nights, oldest first.

        A run can turn out not to be a night when its result is read. An older one then takes its place.
        """
        while True:
            ids = {run.id for run in shown_runs(self.runs.values())}
            tries = sorted((run for run in self.runs.values() if run.id in ids), key=lambda run: run.order)
            if unread := [run.folder for run in tries if run.folder not in self._entries]:
                self._read_entries(unread)
            elif unjudged := [run for run in tries if run.verdict is None and run.kind != "unreadable"]:
                for run in unjudged:  # One at a time, because a run's result can be large.
                    self._add(run.folder, self._make_entry(run.folder, with_result=True))
            else:
                return [self._entries[run.folder] for run in tries]

    def _stored_rows(self) -> Sequence[tuple[str, ListedRun]]:
        with contextlib.suppress(ConfigError):
            return decode(self._store.get(_LIST) or b"", _RunList, _LIST).rows
        return ()

    def _read_entries(self, folders: Sequence[str]) -> None:
        for folder, entry in zip(folders, in_parallel(self._entry, folders, REQUESTS_AT_ONCE), strict=True):
            self._add(folder, entry)

    def _add(self, folder: str, entry: SiteEntry | None) -> None:
        if entry:
            self._entries[folder], self.runs[folder] = entry, entry.run
        else:
            self.runs.pop(folder, None)

    def _entry(self, folder: str) -> SiteEntry | None:
        if folder in self._versions:
            with contextlib.suppress(ConfigError):
                entry = decode(self._store.get(entry_key(folder)) or b"", SiteEntry, folder)
                if entry.run.folder == folder:
                    return entry
        return self._make_entry(folder, with_result=False)

    def _make_entry(self, folder: str, *, with_result: bool) -> SiteEntry | None:
        """Makes an entry from the run's own files. Returns None if the run has not ended."""
        run = StoredRun(self._store.at(folder))
        if not run.store.exists("run.json"):
            return None
        page = "report.html" if run.store.exists("report.html") else "run.json"
        try:
            plan, result = run.plan(), run.result() if with_result else None
        except ConfigError:
            return SiteEntry(
                run=ListedRun(folder=folder, id=folder, started="", kind="unreadable", page=page)
            )
        entry = entry_of(folder, plan, result) if result else SiteEntry(run=listed_run(folder, plan, None))
        self.made[folder] = entry = replace(entry, run=replace(entry.run, page=page))
        return entry
