"""Tables for the job's report, left as files among its artifacts."""

import json
from collections.abc import Iterable, Sequence

from nightrig.parity import settings


def write_table(file_stem: str, title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Replace the table in one step, so that a crash leaves the old one or the new one."""
    folder = settings.artifacts()
    draft = folder / f"{file_stem}.draft"
    draft.write_text(json.dumps({"title": title, "columns": columns, "rows": list(rows)}), encoding="utf-8")
    draft.replace(folder / f"{file_stem}.table.json")
