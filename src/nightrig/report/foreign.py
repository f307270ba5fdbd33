"""Another tool's JUnit file as the events of one job. What cannot be read in full is never green."""

from pathlib import Path
from typing import cast

from nightrig.agent.junit import HiddenFailures, UnusableJUnit, read_cases
from nightrig.values.base import digest
from nightrig.values.events import Begin, Collected, End, Event, Exit, Problem, Result, TryOutcome


def read_junit(path: Path) -> list[Event]:
    results: list[Result] = []
    ending: list[Event] = [End(), Exit()]
    try:
        for case in read_cases(path):
            results.append(Result(case.id, cast(TryOutcome, case.outcome), *case[2:]))
    except HiddenFailures as error:
        ending.insert(0, Problem(f"{path.name} {error}"))
    except UnusableJUnit as error:
        ending = [Exit(error=f"{path.name} {error}")]
    tests = tuple(dict.fromkeys(result.id for result in results))
    return [Begin(attempt="junit"), Collected(tests, len(tests), digest(tests)), *results, *ending]
