"""Decides when an attempt stops before its last test: at the end of its time, or at a failure."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence

from nightrig.agent.events import FAILING, Result
from nightrig.agent.matching import Patterns
from nightrig.agent.order import Pace
from nightrig.agent.ordering import likely_failures_first

_LAST_SHARE = 0.1
"""In this last share of the time, a test does not start unless it is expected to end."""
_HANG_FACTOR = 10
_HANG_SECONDS = 60


class AttemptPacer:
    """Applies an order's `Pace`. With the default one, it never reorders and never stops."""

    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._seconds = pace["forecast"]["seconds"]
        self._expected = Patterns(pace["expected_failures"])
        self._unexpected: set[str] = set()
        self._has_executed = False
        now, to_monotonic = time.monotonic(), time.monotonic() - time.time()
        self._end_of_budget = pace["stop_at"] + to_monotonic if pace["stop_at"] else math.inf
        self._end_of_share = pace["share_until"] + to_monotonic if pace["stop_at"] else math.inf
        self._share = self._end_of_share - now

    def in_order(self, tests: Sequence[str]) -> list[str]:
        seconds_left = max(0, self._end_of_share - time.monotonic())
        return likely_failures_first(tests, self._pace["forecast"], seconds_left, self._is_expected)

    def _is_expected(self, test: str) -> bool:
        return self._expected.match(test) is not None

    def note(self, result: Result) -> None:
        """Takes account of one try."""
        self._has_executed |= result.ran and result.outcome != "skipped"
        if not (result.outcome in FAILING or result.teardown):
            self._unexpected.discard(result.id)
        elif self._pace["pause_at_failure"] and not self._is_expected(result.id):
            self._unexpected.add(result.id)

    def deadline(self, *, is_retry: bool) -> float:
        """Returns when a running test is ended. The first test and retries may outlast the job's share."""
        return self._end_of_share if self._has_executed and not is_retry else self._end_of_budget

    def reason_to_stop(self, test: str, *, is_retry: bool) -> str:
        """Returns why this test must not start, as the reason of a `stopped` event, or else nothing."""
        if self._pace["collect_only"]:
            return "collect"
        if self._unexpected and not is_retry:
            return "failure"
        left = self.deadline(is_retry=is_retry) - time.monotonic()
        if left <= 0 or left < min(max(self._seconds.get(test, 0), 1), _LAST_SHARE * self._share):
            return "budget"
        return ""

    def hang_message(self, test: str, seconds: float) -> str:
        """Returns a message if a test that the budget ended had run far longer than history explains.

        Otherwise a change that makes a test hang would use up the budget, and pass.
        """
        usual = self._seconds.get(test, max(self._seconds.values(), default=math.inf))
        if seconds <= max(_HANG_FACTOR * usual, min(_HANG_SECONDS, max(2, self._share / 3))):
            return ""
        return f"stopped by --budget after {seconds:.0f} s; by history it needs at most about {usual:.2g} s"
