"""From timings to a relative speed, and whether it is more than noise."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

NOISE = 2.0
"""Spreads that a difference must exceed. They are not divided by the root of the number of samples,
because clocks, heat and neighbours move all of a run's samples together."""

_QUARTILES_TO_DEVIATION = 1.349


@dataclass(frozen=True)
class Estimate:
    seconds: float
    """The median."""
    spread: float
    """The relative standard deviation, from the quartiles, so that a few interrupted samples do not count."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        first, _, third = statistics.quantiles(map(math.log, samples), method="inclusive")
        return cls(statistics.median(samples), (third - first) / _QUARTILES_TO_DEVIATION)


@dataclass(frozen=True)
class Relative:
    """Speed as a multiple of the reference's, and the range that noise leaves open."""

    speed: float
    low: float
    high: float

    @classmethod
    def of(cls, own: Estimate, reference: Estimate) -> "Relative":
        speed = reference.seconds / own.seconds
        noise = math.exp(NOISE * math.hypot(own.spread, reference.spread))
        return cls(speed, speed / noise, speed * noise)

    @property
    def verdict(self) -> str:
        return "faster" if self.low > 1 else "slower" if self.high < 1 else "within noise"

    def exceeds(self, slowdown: float) -> bool:
        """Whether it takes over `1 + slowdown` times as long, even at the kind end of the range."""
        return self.high * (1 + slowdown) < 1
