"""Merges what the attempts of one job report beside their results."""

from collections.abc import Iterable, Sequence

from nightrig.judge.attempts import AttemptLog
from nightrig.values.events import Facts, Table


def merge_facts(attempts: Sequence[AttemptLog]) -> dict[str, str]:
    """Where attempts differ, as in their chips, every value is given."""
    values: dict[str, set[str]] = {}
    for attempt in attempts:
        for facts in (attempt.begin.facts, *(event.facts for event in attempt.all(Facts))):
            for name, value in facts.items():
                if value:
                    values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(each)) for name, each in values.items()}


def merge_tables(tables: Iterable[Table]) -> tuple[Table, ...]:
    titled: dict[str, list[Table]] = {}
    for table in tables:
        titled.setdefault(table.title, []).append(table)
    return tuple(parts[0] if len(parts) == 1 else _merged(parts) for parts in titled.values())


def _merged(parts: list[Table]) -> Table:
    """The first column identifies a row, and a cell that is filled in replaces an earlier one."""
    key = next((part.columns[:1] for part in parts if part.columns), ())
    columns = tuple(dict.fromkeys(column for part in parts for column in part.columns[1:]))
    rows: dict[str, dict[str, str]] = {}
    for part in parts:
        for row in filter(None, part.rows):
            cells = zip(part.columns[1:], row[1:], strict=False)
            rows.setdefault(row[0], {}).update((column, cell) for column, cell in cells if cell)
    merged = tuple((name, *(cells.get(column, "") for column in columns)) for name, cells in rows.items())
    return Table(parts[0].title, key + columns, merged)


def wall_time(attempts: Sequence[AttemptLog]) -> float:
    """Seconds during which some attempt ran: shards overlap, and the wait for a resume does not count."""
    total = reached = 0.0
    spans = [(each.begin.time, each.exit.time) for each in attempts if each.begin.time and each.exit]
    for start, stop in sorted(spans):
        total += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return total or sum(result.duration for attempt in attempts for result in attempt.results)
