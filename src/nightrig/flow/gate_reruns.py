"""Reruns the suspects of a gate's job, with the change and without it. `judge/gate.py` reads the results."""

import time
from collections.abc import Iterator, Sequence

from nightrig.flow.executor import Executor
from nightrig.flow.job_runner import AttemptChanges, JobRunner
from nightrig.flow.run_folder import RunFolder
from nightrig.judge.attempts import attempt_logs
from nightrig.judge.diff import was_cut_short
from nightrig.judge.gate import RerunSeries, Suspects
from nightrig.values.events import Event, Table

RERUNS = 5
"""The most reruns in a series. A test that fails half the time is blamed in about 1 of 2,000 gates."""
SERIES_SECONDS = 300
"""A series starts no further rerun after this time."""
_SERIES_WORDS = {
    RerunSeries.CHANGE_ALONE: "with the change",
    RerunSeries.REFERENCE_ALONE: "without the change",
    RerunSeries.CHANGE_IN_ORDER: "with the change and after the earlier tests",
    RerunSeries.REFERENCE_IN_ORDER: "without the change and after the earlier tests",
}


class GateReruns:
    """Reruns the suspects of one job. What the job's folder already has is not run again."""

    def __init__(
        self,
        executor: Executor,
        folder: RunFolder,
        runner: JobRunner,
        run_id: str,
        previous_tables: Sequence[Table],
    ) -> None:
        """`runner` is the one that ran the job's suite."""
        self._executor = executor
        self._folder = folder
        self._suite_runner = runner
        self._run_id = run_id
        self._previous_tables = previous_tables
        self._runners: dict[RerunSeries, JobRunner] = {}
        self._settled: set[str] = set()

    def run(self, suspects: Suspects) -> None:
        """Reruns until each suspect is cleared or confirmed. A job with an error is not green anyway."""
        if was_cut_short(suspects.job):
            return
        self._suspects = suspects
        unsettled = [test for test in suspects.diff.worse if test not in self._settled]
        self._settled.update(unsettled)
        present = [
            test for test in unsettled if test in suspects.now and suspects.now[test].outcome != "not_run"
        ]

        def existed(test: str) -> bool:
            return test in suspects.before

        self._repeat(RerunSeries.CHANGE_ALONE, present, present)
        always_worse = [test for test in present if not suspects.was_good(RerunSeries.CHANGE_ALONE, test)]
        self._repeat(RerunSeries.REFERENCE_ALONE, present, list(filter(existed, always_worse)))
        doubtful = [
            test for test in present if not (suspects.excuse(test) or suspects.is_confirmed_alone(test))
        ]
        for order, own in _orders(self._suite_runner.events(), doubtful):
            self._repeat(RerunSeries.CHANGE_IN_ORDER, order, own)
            self._repeat(RerunSeries.REFERENCE_IN_ORDER, order, list(filter(existed, own)))
        gone = [test for test in unsettled if test not in suspects.now]
        self._repeat(RerunSeries.REFERENCE_IN_ORDER, gone, gone, most=1)

    def _repeat(
        self, series: RerunSeries, tests: Sequence[str], watched: Sequence[str], most: int = RERUNS
    ) -> None:
        """Runs `tests` again and again, while one of the `watched` suspects is not cleared.

        Every rerun has the same tests, so that a different result cannot come from the other tests.
        """
        suspects, job = self._suspects, self._suite_runner.lock.job
        is_in_order = series in (RerunSeries.CHANGE_IN_ORDER, RerunSeries.REFERENCE_IN_ORDER)
        spent = 0.0
        while spent < SERIES_SECONDS and not self._executor.cancel.is_set():
            counts = {test: suspects.count(series, test) for test in watched if not suspects.excuse(test)}
            watched = [test for test, count in counts.items() if count < most]
            if not watched:
                return
            runner = self._prepared_runner(series)
            if runner is None:
                return
            self._executor.step(job, f"rerunning {len(watched)} that got worse, {_SERIES_WORDS[series]}")
            started = time.monotonic()
            runner.start_try()
            runner.run_tests(tests, retries=False, changes=AttemptChanges(collect_all=is_in_order))
            spent += time.monotonic() - started
            suspects.read_reruns(series, self._folder.reruns(job, series).events())
            watched = [test for test in watched if suspects.count(series, test) > counts[test]]

    def _prepared_runner(self, series: RerunSeries) -> JobRunner | None:
        """Returns the runner of a series, or None if its side cannot be built here."""
        if series not in self._runners:
            own = self._suite_runner
            is_change = series in (RerunSeries.CHANGE_ALONE, RerunSeries.CHANGE_IN_ORDER)
            lock = own.lock if is_change else self._suspects.reference.job.lock
            assert lock
            self._runners[series] = runner = JobRunner(
                self._executor,
                lock,
                self._folder.reruns(lock.job, series),
                self._run_id,
                previous_tables=self._previous_tables,
                keep_cores=False,
                recorded_events=own.events(),
            )
            runner.recover()
            runner.prepare()
        return self._runners[series] if self._runners[series].prepared else None


def _orders(events: Sequence[Event], suspects: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yields two lists for each attempt with suspects: its tests up to the last suspect, and its suspects."""
    wanted = set(suspects)
    for attempt in attempt_logs(events):
        if attempt.begin.purpose != "tests":
            continue
        ran = (
            each.id
            for each in attempt.results
            if each.id in wanted or (each.ran and each.outcome != "not_run")
        )
        order = list(dict.fromkeys(ran))
        if own := [test for test in order if test in wanted]:
            yield order[: order.index(own[-1]) + 1], own
