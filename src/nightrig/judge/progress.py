"""What a job's events say of how far it got, for resuming it and for reproducing one test."""

from collections.abc import Iterable

from nightrig.judge.attempts import transcripts
from nightrig.values.attempt import Shard
from nightrig.values.base import Value
from nightrig.values.events import Begin, Event, Process, Result
from nightrig.values.result import FAILING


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
