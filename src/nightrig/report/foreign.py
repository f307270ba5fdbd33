"""Turns another tool's JUnit file into the events of one job."""

from pathlib import Path

from nightrig.agent.junit import read_junit_file
from nightrig.values.base import digest
from nightrig.values.events import Begin, Collected, End, Event, Exit, Problem, Result


def read_junit(path: Path) -> list[Event]:
    """Returns the job's events. The job is an error if the file cannot be read to its end."""
    file = read_junit_file(path)
    results = [Result(**result._asdict()) for result in file.results]
    ending: list[Event] = [End(), Exit()]
    if not file.readable:
        ending = [Exit(error=f"{path.name} {file.problem}")]
    elif file.problem:
        ending.insert(0, Problem(f"{path.name} {file.problem}"))
    tests = tuple(dict.fromkeys(result.id for result in results))
    return [Begin(attempt="junit"), Collected(tests, len(tests), digest(tests)), *results, *ending]
