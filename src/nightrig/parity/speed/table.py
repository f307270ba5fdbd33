"""The relative-speed table, which is also what the next run is compared with."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from nightrig.parity.exits import UsageError, printable
from nightrig.parity.speed.estimates import Estimate, Relative

COLUMNS = ["workload", "ms", "spread", "against", "its ms", "relative speed", "range", "verdict"]


@dataclass(frozen=True)
class Row:
    name: str
    own: Estimate
    against: str
    reference: Estimate | None

    @property
    def relative(self) -> Relative | None:
        return Relative.of(self.own, self.reference) if self.reference else None

    def exceeds(self, slowdown: float | None) -> bool:
        return slowdown is not None and self.relative is not None and self.relative.exceeds(slowdown)

    def cells(self) -> list[str]:
        start = [self.name, f"{self.own.seconds * 1000:.4g}", f"{self.own.spread:.1%}", self.against]
        if self.reference is None or (relative := self.relative) is None:
            return [*start, "", "", "", "no earlier run"]
        figures = f"{relative.speed:.2f}x", f"{relative.low:.2f} to {relative.high:.2f}"
        return [*start, f"{self.reference.seconds * 1000:.4g}", *figures, relative.verdict]


def title(device: str) -> str:
    return f"Speed on {device}"


def rows_in(folder: Path, device: str) -> dict[str, list[str]]:
    """The device's rows among a folder's tables, by name."""
    rows: dict[str, list[str]] = {}
    for path in sorted(folder.glob("*.table.json")):
        try:
            table = json.loads(path.read_bytes())
            if table["title"] == title(device):
                rows |= {
                    row[0]: [row[table["columns"].index(each)] for each in COLUMNS] for row in table["rows"]
                }
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise UsageError(f"{path} is not a table that nightrig wrote: {error!r}") from None
    return rows


def earlier(folder: Path, device: str, name: str) -> Estimate | None:
    if (cells := rows_in(folder, device).get(name)) is None:
        return None
    try:
        found = Estimate(float(cells[1]) / 1000, float(cells[2].removesuffix("%")) / 100)
    except (ValueError, TypeError, AttributeError):
        found = None
    if found is None or not (0 < found.seconds < math.inf and 0 <= found.spread < 100):
        raise UsageError(f"{folder}: the row {name!r} holds no time and spread")
    return found


def as_text(rows: list[list[str]]) -> str:
    lines = [COLUMNS, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
