"""Reads and writes history. Each job and run has its own key, so runs never overwrite each other."""

import itertools
import re
from collections.abc import Iterator

import msgspec

from nightrig.errors import ConfigError
from nightrig.store.base import Store
from nightrig.values.base import decode
from nightrig.values.history import Record


def try_names(name: str) -> Iterator[str]:
    """Yields the names for the tries of one plan: `name`, `name-try2`, `name-try3` and so on."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-try{number}"


def write_history(store: Store, record: Record) -> None:
    """Stores the record as a further try of its run, unless a stored try already has its results.

    It replaces only an incomplete record whose results it has too, as after a resume.
    """
    for run in try_names(record.run):
        key = f"history/{record.job}/{run}.json"
        data = msgspec.json.encode(msgspec.structs.replace(record, run=run))
        if store.create(key, data):
            return
        stored = _read(store, key)
        if stored and not stored.complete and _includes(record, stored):
            store.put(key, data)
            return
        if stored and _includes(stored, record) and (stored.verdict == record.verdict or not record.complete):
            return


def _includes(record: Record, other: Record) -> bool:
    """Returns whether `record` has each result of `other`, with the same outcome and duration."""
    return all(tests.items() <= record.tests.get(kind, {}).items() for kind, tests in other.tests.items())


def _read(store: Store, key: str) -> Record | None:
    try:
        return decode(store.get(key) or b"", Record, key)
    except ConfigError:
        return None


def read_history(store: Store, job_id: str, before: str | None, limit: int) -> list[Record]:
    """Returns the records of the job's last `limit` runs before `before`, with all their tries, oldest first.

    A record that is damaged, or from a newer nightrig, is skipped, so that it does not stop every later run.
    """
    folder = f"history/{job_id}/"
    tries: dict[str, dict[int, str]] = {}
    for key in store.keys(folder):
        name = re.fullmatch(r"(.+?)(?:-try(\d+))?\.json", key.removeprefix(folder))
        if name and (before is None or name[1] < before):
            tries.setdefault(name[1], {})[int(name[2] or 1)] = key
    runs: list[list[Record]] = []
    for run in sorted(tries, reverse=True):
        if len(runs) >= limit:
            break
        if records := [record for _, key in sorted(tries[run].items()) if (record := _read(store, key))]:
            runs.append(records)
    return [record for records in reversed(runs) for record in records]


def recorded_jobs(store: Store) -> list[str]:
    return sorted({key.split("/")[1] for key in store.keys("history/") if key.count("/") == 2})
