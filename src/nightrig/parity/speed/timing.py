"""Times work on a device that may run it after the call has returned."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

WARM_UPS = 3
SAMPLE_SECONDS = 0.005
"""Calls are batched until a sample takes this long, so that waiting for the device is a small part of it."""

MOST_BATCHED = 32
ROUNDS = range(7, 26)
SECONDS = 2.0
"""Sampling stops after this long, within the bounds of ROUNDS."""


@dataclass(frozen=True)
class Work:
    batch: Callable[[int], Callable[[], object]]
    """Does what must not be timed, such as the forward passes, and returns that many calls to time."""
    synchronize: Callable[[], object]


def take_samples(works: Sequence[Work], clock: Callable[[], float] = time.perf_counter) -> list[list[float]]:
    """Seconds per call of each work. They take turns, so that a busy moment hurts all alike."""

    def sample(work: Work, count: int) -> float:
        run = work.batch(count)
        work.synchronize()
        start = clock()
        run()
        work.synchronize()
        return (clock() - start) / count

    warm = [min(sample(work, 1) for _ in range(WARM_UPS)) for work in works]
    counts = [min(MOST_BATCHED, math.ceil(SAMPLE_SECONDS / seconds)) for seconds in warm]
    rounds: list[list[float]] = []
    end = clock() + SECONDS
    while len(rounds) < ROUNDS[0] or (len(rounds) < ROUNDS[-1] and clock() < end):
        rounds.append([sample(work, count) for work, count in zip(works, counts, strict=True)])
    return [list(own) for own in zip(*rounds, strict=True)]
