"""One test's nights in one job, as `nightrig history --test` tells them."""

import statistics
from collections.abc import Sequence

from nightrig.judge.history import changes_since, failing_since
from nightrig.values.base import Value
from nightrig.values.history import Record
from nightrig.values.result import FAILING, Change, Outcome


class Sighting(Value, frozen=True):
    run: str
    torch: str
    outcome: Outcome
    duration: float


class Story(Value, frozen=True):
    job: str
    test: str
    first_bad: str
    """The run since which it has failed; empty if it does not fail now."""
    last_good: str
    """The last run before that in which it did not fail, if that is among the nights read."""
    changes: tuple[Change, ...]
    """From the last good run to the first bad one."""
    flake_rate: float
    """The share of its nights with a pass on a retry, or a failure between passes with nothing changed."""
    median_duration: float
    nights: tuple[Sighting, ...]


def story_of(test: str, records: Sequence[Record]) -> Story | None:
    seen = [(record, outcome) for record in records if (outcome := record.outcome(test))]
    if not seen:
        return None
    ran = [(record, outcome) for record, outcome in seen if outcome != "skipped"]
    first_bad = failing_since(records).get(test, "")
    good = next((each for each, outcome in reversed(ran) if first_bad and outcome not in FAILING), None)
    bad = next((record for record in records if record.run == first_bad), None)
    return Story(
        job=seen[0][0].job,
        test=test,
        first_bad=first_bad,
        last_good=good.run if good else "",
        changes=changes_since(good, bad.lock, bad.driver) if good and bad else (),
        flake_rate=_flakes(ran) / len(ran) if ran else 0,
        median_duration=statistics.median(each.tests[outcome][test] for each, outcome in ran or seen),
        nights=tuple(
            Sighting(each.run, each.torch, outcome, each.tests[outcome][test]) for each, outcome in seen
        ),
    )


def _flakes(ran: Sequence[tuple[Record, Outcome]]) -> int:
    count = sum(outcome == "flaky" for _, outcome in ran)
    for (before, first), (record, outcome), (after, last) in zip(ran, ran[1:], ran[2:], strict=False):
        if outcome in FAILING and first not in FAILING and last not in FAILING:
            count += not any(changes_since(other, record.lock, record.driver) for other in (before, after))
    return count
