"""Times work on an asynchronous device, and decides whether a difference in speed is more than noise."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

WARM_UPS = 3
SAMPLE_SECONDS = 0.005
"""Calls are batched until a sample takes this long, so that waiting for the device is a small part of it."""

MAX_BATCH = 32
ROUNDS = range(7, 26)
SECONDS = 2.0
"""Sampling stops after this many seconds, provided that the number of rounds is within ROUNDS."""


@dataclass(frozen=True)
class TimedWork:
    """Work to time, and the function that waits for its device."""

    batch: Callable[[int], Callable[[], object]]
    """Takes a count, does the untimed preparation, and returns a function that makes that many calls.

    That function returns the last call's result.
    """
    synchronize: Callable[[], object]
    max_batch: int = MAX_BATCH


def take_samples(
    works: Sequence[TimedWork], clock: Callable[[], float] = time.perf_counter
) -> list[list[float]]:
    """Returns samples of each work's seconds per call. They take turns, so that load affects all alike."""

    def sample(work: TimedWork, count: int) -> float:
        run = work.batch(count)
        work.synchronize()
        start = clock()
        result = run()  # A lazy device computes only the tensors that still exist when it is synchronized.
        work.synchronize()
        seconds = clock() - start
        del result
        return seconds / count

    warm = [min(sample(work, 1) for _ in range(WARM_UPS)) for work in works]
    counts = [
        min(work.max_batch, math.ceil(SAMPLE_SECONDS / seconds))
        for work, seconds in zip(works, warm, strict=True)
    ]
    rounds: list[list[float]] = []
    end = clock() + SECONDS
    while len(rounds) < ROUNDS[0] or (len(rounds) < ROUNDS[-1] and clock() < end):
        rounds.append([sample(work, count) for work, count in zip(works, counts, strict=True)])
    return [list(own) for own in zip(*rounds, strict=True)]


NOISE = 2.0
"""A difference is real if it exceeds this many spreads.

The spread is not divided by the square root of the sample count, because clock speed, heat and other programs
move all of a run's samples together.
"""

_QUARTILES_TO_DEVIATION = 1.349


@dataclass(frozen=True)
class TimeEstimate:
    seconds: float
    """The median time of one call."""
    spread: float
    """The relative standard deviation, from the quartiles, so that a few interrupted samples do not count."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> "TimeEstimate":
        first, _, third = statistics.quantiles(map(math.log, samples), method="inclusive")
        return cls(statistics.median(samples), (third - first) / _QUARTILES_TO_DEVIATION)


@dataclass(frozen=True)
class RelativeSpeed:
    """Speed as a multiple of the reference's, with the lowest and highest values that noise allows."""

    speed: float
    low: float
    high: float

    @classmethod
    def of(cls, own: TimeEstimate, reference: TimeEstimate) -> "RelativeSpeed":
        speed = reference.seconds / own.seconds
        noise = math.exp(NOISE * math.hypot(own.spread, reference.spread))
        return cls(speed, speed / noise, speed * noise)

    @property
    def verdict(self) -> str:
        if self.low > 1:
            return "faster"
        return "slower" if self.high < 1 else "within noise"

    def exceeds(self, slowdown: float) -> bool:
        """Returns True if the work takes over `1 + slowdown` times as long, even at the range's fast end."""
        return self.high * (1 + slowdown) < 1
