"""Sorts a job's events into its attempts, and merges the facts, tables and times that they report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from nightrig.values.attempt import Shard
from nightrig.values.base import Value
from nightrig.values.events import (
    Begin,
    Check,
    Collected,
    Crash,
    End,
    Event,
    Exit,
    Facts,
    Infrastructure,
    Met,
    Problem,
    Result,
    RunnerStarted,
    Start,
    Stopped,
    Table,
    Taken,
)
from nightrig.values.result import FAILING

BUDGET_ENDED = "the budget ended"
"""Starts the reason of each job that has no answer because of `--budget`."""

E = TypeVar("E", bound=Event)


@dataclass(eq=False)
class AttemptLog:
    """The events of one attempt."""

    begin: Begin
    results: list[Result] = field(default_factory=list)
    others: list[Event] = field(default_factory=list)
    end: End | None = None
    exit: Exit | None = None
    lacks_begin: bool = False
    """The attempt's `Begin` event is lost, so its purpose and shard are unknown."""
    running: str = ""
    """The test that had started and had no result when the attempt ended."""

    @property
    def path(self) -> tuple[Shard, ...]:
        return self.begin.shards

    @property
    def finished(self) -> bool:
        """Whether the attempt reached its end or was stopped on purpose, with no infrastructure error."""
        return (self.end is not None or self.stopped_from_outside) and not self.errors

    @property
    def stopped_from_outside(self) -> bool:
        return self.end is None and bool(self.exit and self.exit.stopped)

    @property
    def stop_reason(self) -> str:
        """Says why a finished attempt left tests out, or is empty if it did not."""
        if not self.finished:
            return ""
        if self.exit and self.stopped_from_outside:
            return self.exit.stopped
        return next((event.reason for event in self.all(Stopped)), "")

    @property
    def errors(self) -> list[str]:
        """Says why the attempt did not finish its tests. A failed set-up check is not among the reasons."""
        found = [event.message or "the infrastructure failed" for event in self.all(Infrastructure)]
        if self.exit and self.exit.error:
            found.append(self.exit.error)
        if self.lacks_begin:
            found.append("events.jsonl has events that belong to no attempt")
        if self.end and len(self.all(Check)) + len(self.all(Problem)) < self.end.faults:
            found.append("events.jsonl is damaged: it has lost a failed check or a fault of the job")
        if found:
            return found
        if self.exit is None:
            return ["nightrig was stopped before it recorded how the attempt ended"]
        if self.end:
            return []
        if self.exit.stopped == "budget" and self.running:
            # The agent ends a slow test by itself, and earlier. It may have been examining a crash.
            return [f"{BUDGET_ENDED} before {self.running} had a result, and it may have crashed"]
        if self.exit.stopped:
            return []
        if self.exit.cancelled:
            return ["cancelled"]
        if self.exit.out_of_memory:
            return ["the job ran out of memory and was killed as a whole"]
        return [] if self.all(Check) else ["the job stopped before its end: see its output.log"]

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.others if isinstance(event, kind)]

    def collected(self) -> Iterator[str]:
        """Yields the tests that the attempt is responsible for, including those of other shards it took."""
        for event in self.all(Collected):
            yield from event.tests
        yield from (event.id for event in self.all(Taken))

    def met(self) -> list[Met | End]:
        """Returns the events that tell of device use and `expect`, even if the attempt did not finish."""
        return [*self.all(Met), self.end] if self.end else [*self.all(Met)]

    def refers_to(self, crash: Crash) -> bool:
        owners = (self.results, self.all(Problem), self.all(Check))
        return any(event.crash == crash.name for events in owners for event in events)

    def extends(self, other: "AttemptLog") -> bool:
        """Says whether this log is a copy of the other, taken at the same time or later."""
        return (
            self.results[: len(other.results)] == other.results
            and self.others[: len(other.others)] == other.others
            and other.end in (None, self.end)
            and other.exit in (None, self.exit)
        )


def attempt_logs(events: Iterable[Event]) -> list[AttemptLog]:
    """Returns the attempts in order. One that occurs twice, as when a folder is merged twice, counts once."""
    kept: list[AttemptLog] = []
    indexes_by_name: dict[str, list[int]] = {}
    for attempt in _split(events):
        same_name = indexes_by_name.setdefault(attempt.begin.attempt, [])
        copies = [index for index in same_name if kept[index].begin == attempt.begin]
        if any(kept[index].extends(attempt) for index in copies):
            continue
        shorter = next((index for index in copies if attempt.extends(kept[index])), None)
        if shorter is None:
            same_name.append(len(kept))
            kept.append(attempt)
        else:
            kept[shorter] = attempt
    return kept


def _split(events: Iterable[Event]) -> list[AttemptLog]:
    found: list[AttemptLog] = []
    ids: dict[str, str] = {}
    for event in events:
        if type(event) is Start:
            if found:
                found[-1].running = event.id
            continue
        if type(event) is Begin:
            found.append(AttemptLog(event))
            continue
        if not found or found[-1].exit:
            found.append(AttemptLog(Begin(attempt=""), lacks_begin=True))
        if type(event) is Result:
            # Sharing each id with the list of collected tests saves a fifth of a large job's memory.
            found[-1].results.append(replace(event, id=ids.get(event.id, event.id)))
            if event.id == found[-1].running:
                found[-1].running = ""
        elif type(event) is End:
            found[-1].end = event
        elif type(event) is Exit:
            found[-1].exit = event
        else:
            found[-1].others.append(event)
            if type(event) is Stopped:
                found[-1].running = ""
            if type(event) is Infrastructure and (doubted := set(event.tests)):
                kept = (
                    each for each in found[-1].results if each.id not in doubted or each.outcome in FAILING
                )
                found[-1].results = list(kept)
            if type(event) is Collected:
                ids = dict(zip(event.tests, event.tests, strict=True))
    return found


class ShardProgress(Value, frozen=True):
    done: tuple[str, ...]
    """The tests that have a result other than `not_run`."""
    finished: bool
    """The shard's last attempt reached its end without an infrastructure error, and left no test out."""
    stop_reason: str = ""


def progress_of(events: Iterable[Event]) -> dict[tuple[Shard, ...], ShardProgress]:
    """Returns how far each shard got, so that a resume runs only what is left."""
    done: dict[tuple[Shard, ...], dict[str, None]] = {}
    last: dict[tuple[Shard, ...], AttemptLog] = {}
    for attempt in attempt_logs(events):
        if attempt.begin.purpose == "tests" and not attempt.lacks_begin:
            real = (result.id for result in attempt.results if result.outcome != "not_run")
            done.setdefault(attempt.path, {}).update(dict.fromkeys(real))
            last[attempt.path] = attempt
    return {
        path: ShardProgress(tuple(done[path]), each.finished and not each.stop_reason, each.stop_reason)
        for path, each in last.items()
    }


def preceding(events: Iterable[Event], test_id: str) -> tuple[str, ...]:
    """Returns the tests that ran before this one in the process where it first failed, if it did fail."""
    before: dict[str, None] = {}
    control = False
    for event in events:
        if isinstance(event, Begin):
            control = event.purpose == "control"
        if isinstance(event, Begin | RunnerStarted):
            before = {}
        elif isinstance(event, Result) and not control and event.outcome != "not_run":
            if event.id != test_id:
                before[event.id] = None
            elif event.outcome in FAILING:
                return tuple(before)
    return ()


def merge_facts(attempts: Sequence[AttemptLog]) -> dict[str, str]:
    """Returns the facts of all attempts. Where they differ, as their chips may, every value is listed."""
    values: dict[str, set[str]] = {}
    for attempt in attempts:
        for facts in (attempt.begin.facts, *(event.facts for event in attempt.all(Facts))):
            for name, value in facts.items():
                if value:
                    values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(each)) for name, each in values.items()}


def merge_tables(attempts: Sequence[AttemptLog]) -> tuple[Table, ...]:
    """Returns one table for each title."""
    titled: dict[str, list[Table]] = {}
    for attempt in attempts:
        for table in attempt.all(Table):
            titled.setdefault(table.title, []).append(table)
    return tuple(parts[0] if len(parts) == 1 else _merged(parts) for parts in titled.values())


def _merged(parts: list[Table]) -> Table:
    """Joins tables by their first column. A cell that is filled in replaces an earlier one."""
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
    """Returns the seconds during which at least one attempt ran. The wait for a resume does not count."""
    total = reached = 0.0
    spans = [(each.begin.time, each.exit.time) for each in attempts if each.begin.time and each.exit]
    for start, stop in sorted(spans):
        total += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return total or sum(result.duration for attempt in attempts for result in attempt.results)
