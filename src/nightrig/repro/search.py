"""Finds where a sequence turns from good to bad, when some places cannot tell and failures may be rare."""

import itertools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

Answer = Literal["good", "bad", "skip"]

MISS = 0.01
"""The accepted chance that a probe of a flaky failure calls a bad place good."""
MOST_REPEATS = 60
_STRETCH = 3
"""This many skips between the ends suggest a stretch of them, whose middle is a poor place to look."""


class Turn(NamedTuple):
    good: int
    bad: int
    """Every place between the two was skipped."""


def find_turn(count: int, probe: Callable[[int], Answer]) -> Turn:
    """Place 0 is known to be good and place `count - 1` to be bad. No place is probed twice."""
    good, bad, skipped = 0, count - 1, set[int]()
    while (place := _next(good, bad, skipped)) is not None:
        answer = probe(place)
        if answer == "skip":
            skipped.add(place)
        elif answer == "good":
            good = place
        else:
            bad = place
    return Turn(good, bad)


def _next(good: int, bad: int, skipped: set[int]) -> int | None:
    between = range(good + 1, bad)
    runs = [list(run) for skip, run in itertools.groupby(between, skipped.__contains__) if not skip]
    places = list(itertools.chain(*runs))
    if not places:
        return None
    if len(between) - len(places) >= _STRETCH:
        places = max(runs[0], runs[-1], key=len)
    return places[len(places) // 2]


def repeats_for(failures: int, tries: int) -> int:
    """How many passes in a row make a place good, for a failure that was seen this often."""
    if failures == tries:
        return 1
    rate = failures / (tries + 2 * math.sqrt(tries))  # A sample can flatter the rate.
    return min(MOST_REPEATS, math.ceil(math.log(MISS) / math.log(1 - rate)))
