"""Matches a baseline's keys with the results of a run, and finds the keys that are out of date."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from nightrig.agent.matching import Disabled, Patterns
from nightrig.judge.baselines.reading import applies, holds, malformed_keys, spellings
from nightrig.values.baseline import Baseline, Entry
from nightrig.values.job import Axes
from nightrig.values.result import PASSING, JobResult, TestResult

Hits = dict[tuple[str, bool], list[TestResult]]
"""The tests that each id, glob or disabled key matches. A key is paired with its entry's `exact`."""


@dataclass(frozen=True)
class ReviewedJob:
    """One job of a run, with the settings that conditions are matched against."""

    job: JobResult
    settings: Axes

    def hits(self, entries: Iterable[Entry]) -> Hits:
        """Returns the tests of this job that each key matches."""
        own = [entry for entry in entries if applies(entry, self.settings)]
        wide = self._hits(Patterns, (key for entry in own if not entry.exact for key in entry.tests))
        wide |= self._hits(Disabled, (key for entry in own for key in entry.disabled))
        found: Hits = {(key, False): tests for key, tests in wide.items()}
        if exact := {key for entry in own if entry.exact for key in entry.tests}:
            for test in self.job.tests:
                for key in exact.intersection(spellings(test.id)):
                    found.setdefault((key, True), []).append(test)
            # A file that now imports, and a function that has gained parameters, no longer fail as one test.
            for test in self.job.tests:
                for owner in exact.intersection((test.id.partition("::")[0], test.id.partition("[")[0])):
                    found.setdefault((owner, True), [TestResult(owner, "passed", "")])
        return found

    def _hits(
        self, matcher: Callable[[dict[str, str]], Patterns | Disabled], keys: Iterable[str]
    ) -> dict[str, list[TestResult]]:
        """Matches in rounds, because a matcher gives one key for a test and so may hide the others."""
        left, tests = dict.fromkeys(keys, ""), self.job.tests
        found: dict[str, list[TestResult]] = {}
        while left and tests:
            match = matcher(left).match
            matched = [(test, key) for test in tests if (key := match(test.id)) is not None]
            for test, key in matched:
                found.setdefault(key, []).append(test)
            left = {key: "" for key in left if key not in found}
            tests = tuple(test for test, _ in matched)
        return found


def findings(
    baseline: Baseline, jobs: Sequence[ReviewedJob], today: datetime.date
) -> Iterator[tuple[str, str]]:
    """Yields each key that needs attention, and why. Entries for jobs outside the run are not judged."""
    malformed = dict.fromkeys(malformed_keys(baseline))
    yield from ((key, "is malformed: write `test_name (__main__.ClassName)`") for key in malformed)
    hits = [(each, each.hits(baseline.known)) for each in jobs]
    for entry in baseline.known:
        keys = [key for key in entry.tests + entry.disabled if key not in malformed]
        own = [found for each, found in hits if applies(entry, each.settings)]
        if entry.expired(today):
            yield from ((key, f"expired on {entry.expires}") for key in keys)
        elif axis := _unknown_axis(entry, jobs):
            yield from ((key, f"depends on the axis `{axis}`, which no job of the run has") for key in keys)
        elif own:
            for key in keys:
                outcomes = {test.outcome for found in own for test in found.get((key, entry.exact), ())}
                if outcomes <= PASSING and not (outcomes and entry.flaky):
                    yield key, "matches only tests that pass" if outcomes else "matches nothing"


def _unknown_axis(entry: Entry, jobs: Sequence[ReviewedJob]) -> str:
    """Returns an axis of `when` that no job has, if the entry would apply without it."""
    unknown = [axis for axis in entry.when if not any(axis in each.settings for each in jobs)]
    rest = {axis: values for axis, values in entry.when.items() if axis not in unknown}
    return unknown[0] if unknown and any(holds(rest, each.settings) for each in jobs) else ""
