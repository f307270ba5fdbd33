"""Turns each `artifacts/*.table.json` into a `Table` event."""

from __future__ import annotations

import json
from pathlib import Path

from nightrig.agent.job import Job

_LARGEST = 16 << 20


def write_tables(job: Job) -> None:
    for path in sorted(job.artifacts.glob("*.table.json")):
        try:
            table = _read(path)
        except (OSError, ValueError, RecursionError) as error:
            job.output.say(f"--- {path.name} is left out of the summary: {error}")
        else:
            job.events.write("table", **table)


def _read(path: Path) -> dict[str, object]:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST:
        raise ValueError(f"it must be a plain file of at most {_LARGEST >> 20} MiB")
    table = json.loads(path.read_bytes())
    if not isinstance(table, dict) or not isinstance(table.get("rows"), list):
        raise ValueError("it must be an object with `title`, `columns` and `rows`")
    title, columns, rows = table.get("title"), table.get("columns"), table["rows"]
    for cells in ([title], columns, *rows):
        if not isinstance(cells, list) or not all(isinstance(cell, str) for cell in cells):
            raise ValueError("its title and every cell must be strings")
    return {"title": title, "columns": columns, "rows": rows}
