"""The tables of what a device supports: for each check and mode, operators by dtypes."""

import uuid
from collections import defaultdict
from collections.abc import Iterable

from nightrig.parity.rule import dtype_name
from nightrig.parity.sweep.selection import Cell, Selection
from nightrig.parity.tables import write_table


class SupportTables:
    """One process's share. A cell belongs to one test, so the shares of shards and restarts merge."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._process = uuid.uuid4().hex[:8]
        self._rows: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
        self._fallbacks: dict[str, str] = {}

    def set(self, cell: Cell, text: str) -> None:
        name, dtypes = cell.operator.name, self._selection.dtypes(cell.mode)
        rows = self._rows[cell.check, cell.mode]
        rows.setdefault(name, [name, *[""] * len(dtypes)])[1 + dtypes.index(dtype_name(cell.dtype))] = text
        write_table(
            f"parity-{cell.check}-{cell.mode.replace(':', '-')}-{self._process}",
            f"Operator support: {cell.check}, {cell.mode}",
            ["operator", *dtypes],
            rows.values(),
        )

    def note_fallbacks(self, cell: Cell, warnings: Iterable[str]) -> None:
        self._fallbacks.setdefault(cell.operator.name, "; ".join(warnings))
        columns = ["operator", "what the backend said"]
        write_table(f"parity-fallbacks-{self._process}", "CPU fallbacks", columns, self._fallbacks.items())
