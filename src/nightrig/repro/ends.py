"""Where a bisection starts: a lock with which the test passed, and one with which it fails."""

from typing import NamedTuple

from nightrig.errors import ConfigError
from nightrig.flow.stores import open_run
from nightrig.judge.outcomes import stands_in
from nightrig.repro.archive import Archive
from nightrig.repro.nights import Nights, torch_named
from nightrig.repro.recorded import Recorded, read_lock
from nightrig.values.base import Say
from nightrig.values.events import Table
from nightrig.values.history import Record
from nightrig.values.lock import Lock
from nightrig.values.result import FAILING, PASSING

NIGHTS = 120
"""How many of the job's records are read."""


class End(NamedTuple):
    name: str
    lock: Lock


class Ends:
    def __init__(self, recorded: Recorded, archive: Archive, test: str, say: Say) -> None:
        self._recorded = recorded
        self._archive = archive
        self._test = test
        self._records = archive.history(recorded.lock.job, recorded.plan.id, NIGHTS)
        locks = [record.lock for record in self._records if record.lock]
        self.nights = Nights([*locks, recorded.lock], archive.cache, say)

    def check(self, good: str) -> None:
        """Fails before anything is installed if there will be no good end."""
        if not good:
            self.last_good()

    def previous_tables(self) -> tuple[Table, ...]:
        return self._records[-1].tables if self._records else ()

    def recorded(self) -> End:
        return _end(self._recorded.plan.id, self._recorded.lock)

    def last_good(self) -> End:
        record = self._last_pass()
        if not (record and record.lock):
            raise ConfigError(
                f"history has no earlier run in which {self._test} passed ({len(self._records)} were read): "
                "give one with --good, such as --good nightly-YYYYMMDD, or name the store with --store"
            )
        return _end(record.run, record.lock)

    def first_bad(self) -> End | None:
        """The first failure since the last pass, if that is earlier than the recorded run."""
        good = self._last_pass()
        for record in self._records:
            if good and record.run > good.run and record.lock and record.outcome(self._test) in FAILING:
                return _end(record.run, record.lock)
        return None

    def named(self, text: str, base: Lock) -> End:
        """A torch, with all else as in `base`; or a run, by its id in history or by its location."""
        for record in self._records:
            if record.run == text and record.lock:
                return _end(text, record.lock)
        if torch := torch_named(text):
            if not base.torch:
                raise ConfigError(f"the job has no torch to move to {text}: give a run instead")
            lock = self.nights.moved(base, torch)
            return End(f"torch {lock.torch}", lock)
        run = open_run(text, self._archive.cache.host)
        if not (found := read_lock(run, base.job)):
            raise ConfigError(f"{run.url} has no lock of {base.job}")
        self._archive.include(run)
        return _end(text, found)

    def outside_the_lock(self) -> str:
        record, now = self._last_pass(), self._recorded.result.facts.get("driver", "")
        if record and record.driver and now and record.driver != now:
            return f"the driver went from {record.driver} to {now}"
        return "the driver, the host, or data that the test downloads"

    def _last_pass(self) -> Record | None:
        return next(
            (record for record in reversed(self._records) if record.lock and self._passed(record)), None
        )

    def _passed(self, record: Record) -> bool:
        """A check, or a file that could not be collected, is listed only when it fails."""
        outcome = record.outcome(self._test)
        return outcome in PASSING or (outcome is None and record.complete and stands_in(self._test))


def _end(run: str, lock: Lock) -> End:
    return End(f"run {run}" + (f" (torch {lock.torch})" if lock.torch else ""), lock)
