"""Tables for the job's report, left as files among its artifacts."""

import json
import os
from collections.abc import Iterable, Sequence

from nightrig.parity import settings


def write_table(file_stem: str, title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Replace the table with one write, so that a crash leaves the old one or the new one.

    The sweep does this twice a test. Renaming over the file, or emptying it, makes ext4 wait for the disk.
    """
    data = json.dumps({"title": title, "columns": columns, "rows": list(rows)}).encode()
    path = settings.artifacts() / f"{file_stem}.table.json"
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.write(data.ljust(os.fstat(file.fileno()).st_size))
