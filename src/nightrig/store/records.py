"""Reads and writes history. Each job and run has its own key, so runs never overwrite each other."""

from typing import TYPE_CHECKING

import msgspec

from nightrig.errors import ConfigError
from nightrig.values.base import decode
from nightrig.values.history import Record

if TYPE_CHECKING:
    from nightrig.store import Store


def write_history(store: "Store", record: Record) -> None:
    store.put(f"history/{record.job}/{record.run}.json", msgspec.json.encode(record))


def read_history(store: "Store", job_id: str, before: str | None, limit: int) -> list[Record]:
    """Returns the job's last `limit` records of the runs before `before`, oldest first.

    A record that is damaged, or from a newer nightrig, is skipped, so that it does not stop every later run.
    """
    folder = f"history/{job_id}/"
    records: list[Record] = []
    for key in reversed(store.keys(folder)):
        if len(records) >= limit:
            break
        run = key.removeprefix(folder).removesuffix(".json")
        if key == f"{folder}{run}.json" and (before is None or run < before):
            try:
                records.append(decode(store.get(key) or b"", Record, key))
            except ConfigError:
                continue
    return records[::-1]


def recorded_jobs(store: "Store") -> list[str]:
    return sorted({key.split("/")[1] for key in store.keys("history/") if key.count("/") == 2})
