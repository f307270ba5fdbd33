"""Finds the first bad night of each cause of a job, and what changed on that night.

Each history record repeats the first bad nights of its causes. So a night is still known when its own record
is no longer read, or has been deleted.
"""

import datetime
from collections.abc import Sequence

from msgspec.structs import replace

from nightrig.values.history import HistorySummary, SeenCause
from nightrig.values.result import FirstBad, Group, TestResult

SOME_TESTS = "for "
"""Starts a culprit that was proved for only some of a group's new failures."""


def date_of(run: str) -> str:
    """Returns the date with which a run's id starts, as YYYY-MM-DD. It is empty for any other kind of id."""
    try:
        return datetime.date.fromisoformat(run[:8]).isoformat()
    except ValueError:
        return ""


def seen_causes(run: str, groups: Sequence[Group]) -> dict[str, SeenCause]:
    """Returns what a history record keeps of the job's causes."""
    causes: dict[str, SeenCause] = {}
    for group in sorted(groups, key=lambda group: bool(group.culprit)):
        first = group.first_bad.run if group.first_bad else run
        causes[group.id] = SeenCause(first, run, group.culprit, group.bisect_notes if group.culprit else ())
    return causes


def with_first_bad(
    groups: Sequence[Group], tests: Sequence[TestResult], history: HistorySummary, tonight: FirstBad
) -> tuple[Group, ...]:
    """Returns each group with its first bad night, and with the culprit that an earlier night found."""
    since = {test.id: test.since for test in tests if test.since} if groups else {}

    def night(run: str) -> FirstBad:
        return tonight if run == tonight.run else history.first_bad.get(run) or FirstBad(run, date_of(run))

    dated = []
    for group in groups:
        starts = [since.get(test, tonight.run) for test in group.tests]
        seen = _continued_cause(group.id, min(starts), history)
        group = replace(group, first_bad=night(seen.first if seen else tonight.run))
        if seen and 0 < group.new < len(starts) and (later := min(starts[: group.new])) > seen.first:
            group = replace(group, new_first_bad=night(later))
        if seen and seen.culprit and min(starts[: group.new], default=tonight.run) != tonight.run:
            has_grown = tonight.run in starts[: group.new] and not seen.culprit.startswith(SOME_TESTS)
            limit = f"{SOME_TESTS}the tests that failed before run {tonight.run}: " if has_grown else ""
            group = replace(group, culprit=limit + seen.culprit, bisect_notes=seen.bisect_notes)
        dated.append(group)
    return tuple(dated)


def _continued_cause(cause: str, failing_since: str, history: HistorySummary) -> SeenCause | None:
    """Returns the earlier series of the cause that tonight continues, or None if the cause begins tonight.

    A series goes on over nights that were not complete, and over nights on which its tests were skipped.
    """
    previous, seen = history.previous, history.causes.get(cause)
    if previous is None:
        return None
    if seen and (seen.last >= previous.run or failing_since <= seen.last):
        return seen
    if previous.causes is None and failing_since in history.since.values():
        # Records of the first release name no causes, so the first bad night of the tests is the best guess.
        return SeenCause(failing_since, previous.run)
    return None
