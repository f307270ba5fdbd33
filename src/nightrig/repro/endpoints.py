"""Finds the good and the bad end of a bisection, and the torch nightlies that lie between them."""

import re
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from nightrig import resolve
from nightrig.errors import ConfigError, NightrigError
from nightrig.flow.stored_run import StoredRun
from nightrig.judge.history import host_changes, join_tries
from nightrig.judge.outcomes import is_placeholder
from nightrig.repro.lock_changes import with_torch_of
from nightrig.repro.recorded import RecordedJob, RunSources
from nightrig.values.base import Say
from nightrig.values.history import Record
from nightrig.values.lock import Lock
from nightrig.values.result import FAILING, PASSING

MAX_RECORDS = 120
"""How many of the job's earlier runs are read from history."""


class Endpoint(NamedTuple):
    """One end of a bisection, with its name for the user."""

    name: str
    lock: Lock


class Endpoints:
    """Chooses the ends for one test, from the job's history or from what the user named."""

    def __init__(self, recorded: RecordedJob, sources: RunSources, test: str) -> None:
        records = join_tries(sources.history(recorded.lock.job, recorded.plan.id, MAX_RECORDS))
        self.previous_tables = records[-1].tables if records else ()
        self._recorded = recorded
        self._sources = sources
        self._test = test
        self._records = records
        self._locks = {record.run: record.lock for record in records if record.lock}
        self._by_torch = {lock.torch: lock for lock in (*self._locks.values(), recorded.lock) if lock.torch}
        passes = (record for record in reversed(records) if record.lock and _passed(test, record))
        self._last_pass = next(passes, None)

    def recorded(self) -> Endpoint:
        return _run_endpoint(self._recorded.plan.id, self._recorded.lock)

    def last_good(self) -> Endpoint:
        """Returns the last run in which the test passed. Raises ConfigError if history has none."""
        if not self._last_pass:
            raise ConfigError(
                f"history has no earlier run in which {self._test} passed ({len(self._records)} were read): "
                "give one with --good, such as --good nightly-YYYYMMDD, or name the store with --store"
            )
        return _run_endpoint(self._last_pass.run, self._locks[self._last_pass.run])

    def first_bad(self) -> Endpoint | None:
        """Returns the first failure after the last pass, if that came before the recorded run."""
        for record in self._records:
            is_later = self._last_pass and record.run > self._last_pass.run
            if is_later and record.lock and record.outcome(self._test) in FAILING:
                return _run_endpoint(record.run, record.lock)
        return None

    def named(self, text: str, base: Lock) -> Endpoint:
        """Returns the end for a run's id or location, or `base` with another torch or another package."""
        if text in self._locks:
            return _run_endpoint(text, self._locks[text])
        if pin := re.fullmatch(r"([A-Za-z0-9][\w.-]*)==(\d[\w.!+]*)", text):
            name = canonicalize_name(pin[1])
            if name == "torch":
                return self.named(pin[2], base)
            return Endpoint(f"{name} {pin[2]}", resolve.with_release(base, name, pin[2], self._sources.cache))
        if torch := torch_named(text):
            if not base.torch:
                raise ConfigError(f"the job has no torch, so {text} cannot be an end: give a run instead")
            lock = self.with_torch(base, torch)
            return Endpoint(f"torch {lock.torch}", lock)
        run = StoredRun.open(text, self._sources.cache.host)
        if not (found := run.lock(base.job)):
            raise ConfigError(f"{run.url} has no lock of {base.job}")
        self._sources.add_run(run)
        return _run_endpoint(text, found)

    def cause_outside_lock(self) -> str:
        """Returns what may have changed since the last pass, although no lock holds it."""
        facts = self._recorded.result.facts
        if changes := host_changes(self._last_pass, facts) if self._last_pass else []:
            return " and ".join(
                f"the {each.name} went from {each.before} to {each.after}" for each in changes
            )
        return "the driver, the host, or data that the test downloads"

    def with_torch(self, lock: Lock, torch: str) -> Lock:
        """Returns the lock with another torch. One from history needs no index, if its wheels were kept."""
        for version, other in self._by_torch.items():
            parsed = Version(version)
            if torch in (version, parsed.public, f"nightly-{parsed.dev}") and _same_platform(other, lock):
                return with_torch_of(lock, other, self._sources.cache)
        return resolve.with_torch(lock, torch, self._sources.cache)

    def nightlies_between(self, good: Lock, bad: Lock, say: Say) -> list[str]:
        """Returns the versions that the index or history has, oldest first, without the two ends."""
        try:
            listed = resolve.nightlies(bad, self._sources.cache)
        except NightrigError as error:
            say(f"only the nightlies in history can be probed: {error}")
            listed = []
        kept = [version for version, lock in self._by_torch.items() if _same_platform(lock, bad)]
        versions = {public_version(version): version for version in (*listed, *kept)}
        low, high = public_version(good.torch), public_version(bad.torch)
        return [versions[each] for each in sorted(versions) if low < each < high and each.is_devrelease]


def torch_named(text: str) -> str:
    """Returns `nightly-YYYYMMDD` or a version. Returns an empty string if the text names something else."""
    if day := re.fullmatch(r"(?:nightly-)?(20\d\d)-?(\d\d)-?(\d\d)", text):
        return f"nightly-{''.join(day.groups())}"
    try:
        return str(Version(text)) if "." in text else ""
    except InvalidVersion:
        return ""


def public_version(version: str) -> Version:
    """Returns the version without its variant, such as `+cpu`."""
    return Version(Version(version).public)


def _passed(test: str, record: Record) -> bool:
    """Tells whether the test passed. A set-up check, or a file's collection, is listed only if it fails."""
    outcome = record.outcome(test)
    return outcome in PASSING or (outcome is None and record.complete and is_placeholder(test))


def _run_endpoint(run: str, lock: Lock) -> Endpoint:
    return Endpoint(f"run {run} (torch {lock.torch})" if lock.torch else f"run {run}", lock)


def _same_platform(one: Lock, other: Lock) -> bool:
    same_python = all(one.settings[axis] == other.settings[axis] for axis in ("python", "arch"))
    return same_python and one.device.variant == other.device.variant
