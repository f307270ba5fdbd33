"""Sorts a job's events into its attempts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import force_setattr

from nightrig.values.attempt import Shard
from nightrig.values.base import Value
from nightrig.values.events import (
    Begin,
    Check,
    Collected,
    End,
    Event,
    Exit,
    Infrastructure,
    Problem,
    Process,
    Result,
    Start,
)
from nightrig.values.result import FAILING

E = TypeVar("E", bound=Event)


@dataclass(eq=False)
class AttemptLog:
    """What one attempt reported."""

    begin: Begin
    results: list[Result] = field(default_factory=list)
    others: list[Event] = field(default_factory=list)
    end: End | None = None
    exit: Exit | None = None
    headless: bool = False
    """Its `Begin` is lost, and with it what the attempt was for."""

    @property
    def path(self) -> tuple[Shard, ...]:
        return self.begin.shards

    @property
    def finished(self) -> bool:
        return self.end is not None and not self.trouble

    @property
    def trouble(self) -> list[str]:
        """What kept the attempt from answering for its tests, other than a failed check."""
        found = [event.message or "the infrastructure failed" for event in self.all(Infrastructure)]
        if self.exit and self.exit.error:
            found.append(self.exit.error)
        if self.headless:
            found.append("events.jsonl has events that belong to no attempt")
        if self.end and len(self.all(Check)) + len(self.all(Problem)) < self.end.faults:
            found.append("events.jsonl is damaged: it has lost a failed check or a fault of the job")
        if found:
            return found
        if self.exit is None:
            return ["nightrig was stopped before it recorded how the attempt ended"]
        if self.end:
            return []
        if self.exit.cancelled:
            return ["cancelled"]
        if self.exit.out_of_memory:
            return ["the job ran out of memory and was killed as a whole"]
        return [] if self.all(Check) else ["the job stopped before its end: see its output.log"]

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.others if isinstance(event, kind)]

    def collected(self) -> Iterator[str]:
        for event in self.all(Collected):
            yield from event.tests

    def extends(self, other: "AttemptLog") -> bool:
        """Whether this is a copy of the other, taken at the same time or later."""
        return (
            self.results[: len(other.results)] == other.results
            and self.others[: len(other.others)] == other.others
            and other.end in (None, self.end)
            and other.exit in (None, self.exit)
        )


def transcripts(events: Iterable[Event]) -> list[AttemptLog]:
    """The attempts in order. One that is given twice, as when a folder is merged twice, counts once."""
    kept: list[AttemptLog] = []
    places: dict[str, list[int]] = {}
    for attempt in _split(events):
        namesakes = places.setdefault(attempt.begin.attempt, [])
        copies = [place for place in namesakes if kept[place].begin == attempt.begin]
        if any(kept[place].extends(attempt) for place in copies):
            continue
        shorter = next((place for place in copies if attempt.extends(kept[place])), None)
        if shorter is None:
            namesakes.append(len(kept))
            kept.append(attempt)
        else:
            kept[shorter] = attempt
    return kept


def _split(events: Iterable[Event]) -> list[AttemptLog]:
    found: list[AttemptLog] = []
    current: AttemptLog | None = None
    ids: dict[str, str] = {}
    for event in events:
        if type(event) is Start:
            continue
        if type(event) is Result and current:
            # One copy of each id saves a fifth of a large job's memory.
            force_setattr(event, "id", ids.get(event.id, event.id))
            current.results.append(event)
        elif isinstance(event, Begin):
            found.append(current := AttemptLog(event))
        else:
            if current is None:
                found.append(current := AttemptLog(Begin(attempt=""), headless=True))
            _add(current, event)
            if isinstance(event, Collected):
                ids = dict(zip(event.tests, event.tests, strict=True))
            if current.exit:
                current = None
    return found


def _add(attempt: AttemptLog, event: Event) -> None:
    match event:
        case Result():
            attempt.results.append(event)
        case End():
            attempt.end = event
        case Exit():
            attempt.exit = event
        case _:
            attempt.others.append(event)


class ShardProgress(Value, frozen=True):
    done: tuple[str, ...]
    """The tests with a real result."""
    finished: bool
    """Its last attempt got to its end, and the infrastructure held."""


def progress_of(events: Iterable[Event]) -> dict[tuple[Shard, ...], ShardProgress]:
    done: dict[tuple[Shard, ...], dict[str, None]] = {}
    finished: dict[tuple[Shard, ...], bool] = {}
    for attempt in transcripts(events):
        if attempt.begin.purpose == "tests" and not attempt.headless:
            real = (result.id for result in attempt.results if result.outcome != "not_run")
            done.setdefault(attempt.path, {}).update(dict.fromkeys(real))
            finished[attempt.path] = attempt.finished
    return {path: ShardProgress(tuple(tests), finished[path]) for path, tests in done.items()}


def preceding(events: Iterable[Event], test_id: str) -> tuple[str, ...]:
    """The tests that ran before this one in the process where it first failed; none if it never did."""
    before: dict[str, None] = {}
    control = False
    for event in events:
        if isinstance(event, Begin):
            control = event.purpose == "control"
        if isinstance(event, Begin | Process):
            before = {}
        elif isinstance(event, Result) and not control and event.outcome != "not_run":
            if event.id != test_id:
                before[event.id] = None
            elif event.outcome in FAILING:
                return tuple(before)
    return ()
