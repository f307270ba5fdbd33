"""Estimates from a job's history how likely each of its tests is to fail, for `--budget`."""

import math
from collections import defaultdict
from collections.abc import Sequence

from nightrig.judge.history import durations, join_tries
from nightrig.values.attempt import Forecast
from nightrig.values.history import Record
from nightrig.values.result import FAILING

FORECAST_NIGHTS = 30

_DECAY = 0.95
"""A night counts this much of the night after it."""
_BASE_CHANCE = 0.001
_STILL_FAILING_CHANCE = 0.8
_FILE_WEIGHT = 0.1
"""A test gets this share of the chance that some test of its file breaks."""


def forecast_from(records: Sequence[Record]) -> Forecast:
    """Returns each test's chance and seconds. The records start with the oldest.

    It counts the nights on which a test began to fail, so one long failure counts once. A night on which
    many tests broke says less about each of them. A pass on a retry does not count as a failure.
    """
    nights = [night for night in join_tries(records) if night.executed]
    weights = [_DECAY**age for age in reversed(range(len(nights)))]
    own: dict[str, float] = defaultdict(float)
    of_file: dict[str, float] = defaultdict(float)
    failing: set[str] = set()
    executed: set[str] = set()
    for night, weight in zip(nights, weights, strict=True):
        ran = {test for outcome, tests in night.tests.items() if outcome != "skipped" for test in tests}
        failed = {test for outcome, tests in night.tests.items() if outcome in FAILING for test in tests}
        broken = failed - failing
        files = set(map(_file, broken))
        share = weight / sum(weights) / math.sqrt(len(files) or 1)
        for test in broken:
            own[test] += share
        for file in files:
            of_file[file] += share
        failing = (failing - ran) | failed
        executed |= ran

    def chance(test: str) -> float:
        if test in failing:
            return _STILL_FAILING_CHANCE
        if test not in executed:
            return 0
        return round(_BASE_CHANCE + own.get(test, 0) + _FILE_WEIGHT * of_file.get(_file(test), 0), 5)

    seconds = durations(nights)
    return Forecast(chances={test: chance(test) for test in seconds}, seconds=seconds)


def _file(test: str) -> str:
    return test.partition("::")[0]
