"""Shares a run's `--budget` among its jobs, and stops the run for `--fail-fast`.

The agent stops by itself a little before the budget ends, so that it can finish its reports. At the end of
the budget, whatever still runs is stopped from outside, as by Ctrl-C.

Only the judge knows whether a failure is new. So the agent pauses at a failure that the baseline does not
list, and the job goes on in a further attempt if the judge finds no new failure.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable

from nightrig.concurrency import Stop
from nightrig.values.attempt import Forecast, Pace
from nightrig.values.plan import Limits
from nightrig.values.result import JobResult


def _reserve(budget: float, share: float, least: float, most: float) -> float:
    return min(max(budget * share, least), most)


class RunPacer:
    """Holds the time and the stop signals that the jobs of one command share."""

    def __init__(self, limits: Limits, started: float, jobs: int, cancel: threading.Event) -> None:
        """`started` is the `time.time()` from which the budget counts."""
        self.limits = limits
        end = started + limits.budget if limits.budget else math.inf
        self.out_of_time = Stop(
            cancel, "budget", at=end - _reserve(limits.budget, 0.03, min(1.5, limits.budget / 4), 30)
        )
        """Is set by a cancel, and when only the time to write and upload the reports is left."""
        self.stop = Stop(self.out_of_time, "fail-fast")
        """Is also set by a failure, with `--fail-fast`."""
        self.tests_end = end - _reserve(limits.budget, 0.06, min(3.5, limits.budget / 2), 60)
        self.jobs_at_once = 1
        self._jobs_left = jobs

    def end_of_share(self) -> float:
        """Returns until when a job that starts its tests now may run, so that later jobs get equal time."""
        now = time.time()
        return now + (self.tests_end - now) / max(1, math.ceil(self._jobs_left / self.jobs_at_once))

    def job_ended(self, result: JobResult) -> None:
        self._jobs_left -= 1
        if self.limits.fail_fast and result.verdict == "fail":
            self.stop.set()


class JobPacer:
    """Tells the attempts of one job which tests come first, and when to stop."""

    def __init__(
        self,
        run: RunPacer,
        forecast: Forecast,
        expected_failures: Iterable[str],
        has_failed: Callable[[], bool],
        *,
        reruns_failures: bool,
    ) -> None:
        """`has_failed` judges the job so far. `expected_failures` are ids and globs that cause no pause.

        `reruns_failures` says that a failure may prove flaky. Under a budget it is then tried again at once,
        because no time may be left after the other tests.
        """
        self._run = run
        self._forecast = forecast
        self._expected_failures = tuple(expected_failures)
        self._has_failed = has_failed
        self._pauses = run.limits.fail_fast or bool(run.limits.budget and reruns_failures)
        self._share_until = 0.0
        self.keywords = run.limits.keywords
        self.has_budget = bool(run.limits.budget)
        self.stop = Stop(run.stop, "fail-fast")
        """Stops all shards of the job."""

    def pace(self) -> Pace:
        """Returns the pace of the next attempt. The first call takes the job's share of the time."""
        if self.has_budget:
            self._share_until = self._share_until or self._run.end_of_share()
        return Pace(
            stop_at=self._run.tests_end if self.has_budget else 0,
            share_until=self._share_until,
            pause_at_failure=self._pauses,
            expected_failures=self._expected_failures if self._pauses or self.has_budget else (),
            forecast=self._forecast,
        )

    def seconds_left(self) -> float:
        """Returns what is left of the job's share of the budget."""
        return max(0, self._share_until - time.time()) if self.has_budget else math.inf

    def stop_if_failed(self) -> None:
        """Stops the job's shards if it has a new failure, so that `goes_on` can decide."""
        if self._pauses and self._has_failed():
            self.stop.set()

    def goes_on(self, judge: Callable[[], JobResult]) -> bool:
        """Returns whether a job that was stopped at a failure should go on. If so, it allows that."""
        if not self.stop.is_set() or self._run.stop.is_set():
            return False
        if judge().verdict == "fail":
            if self._run.limits.fail_fast:
                return False
            self._pauses = False  # The job is red, so the rest of its time is better spent on first tries.
        self.stop.clear()
        return True
