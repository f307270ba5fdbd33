"""The probes of one bisection. Each try is saved as it ends, so the same command goes on where it stopped."""

import re
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path

from msgspec.structs import replace

from nightrig.errors import Cancelled, ConfigError, InfrastructureError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.judge.attempts import preceding
from nightrig.report.text import counted, headline
from nightrig.repro.recorded import Recorded
from nightrig.repro.search import Answer, repeats_for
from nightrig.repro.sightings import ANSWERS, Sighting, failures, sight
from nightrig.repro.trials import Trials
from nightrig.values.base import FORMAT, Value, decode, digest, encode, write_atomically
from nightrig.values.events import Table
from nightrig.values.lock import Lock

STEADY = 4
"""A failure that comes this many times in a row is taken not to be flaky."""
SAMPLE = 20
"""Tries that measure the rate of one that is."""


class Probe(Value, frozen=True):
    name: str
    answer: Answer
    reason: str = ""
    """Why it was skipped."""
    tries: int = 0


class _State(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    tries: dict[str, list[Sighting]] = {}


def identity(lock: Lock) -> str:
    """Equal for locks that test the same thing, wherever their files come from."""
    wheels = sorted(wheel.sha256 for wheel in lock.wheels if not wheel.built and wheel.layer != "tools")
    system = lock.settings, lock.device, lock.template, lock.base_digest or lock.base_image
    return digest([wheels, system, lock.suite, lock.source, lock.installs_source, lock.backend_source])


class Prober:
    def __init__(
        self, executor: Executor, recorded: Recorded, test: str, folder: Path, previous: Sequence[Table]
    ) -> None:
        self.done: dict[str, Probe] = {}
        """In the order in which they were asked for."""
        self.repeats = 1
        self.before: tuple[str, ...] = ()
        """What must run first for the test to fail."""
        self._executor = executor
        self._recorded = recorded
        self._wanted = {test: failures(recorded.result).get(test, "")}
        self._test = test
        self._folder = folder
        self._previous = previous
        self._file = folder / "state.json"
        self._state = decode(self._file.read_bytes(), _State, self._file) if self._file.exists() else _State()

    def calibrate(self, name: str, lock: Lock, repeats: int) -> None:
        """Verifies the bad end, and learns whether the failure needs earlier tests, or several tries."""
        earlier = preceding(self._recorded.events, self._test)
        was_flaky = any(
            test.id == self._test and test.outcome == "flaky" for test in self._recorded.result.tests
        )
        enough = repeats or STEADY
        orders = [(), earlier] if earlier else [()]
        seen: list[Sighting] = []
        for size, self.before in [
            (size, order) for size in (enough, max(enough, SAMPLE)) for order in orders
        ]:
            seen = self._sample(name, lock, size)
            if _same(seen) or seen[-1].kind != "passed":
                break
        if not _same(seen):
            raise self._not_bad(name, seen)
        if not repeats and (was_flaky or _same(seen) < len(seen)):
            seen = self._sample(name, lock, SAMPLE)
        self.repeats = repeats or repeats_for(_same(seen), len(seen))
        order = f", after the {counted(len(self.before), 'test')} that preceded it" if self.before else ""
        rate = f"the same failure in {_same(seen)} of {len(seen)}"
        flaky = f"; a good probe must pass {self.repeats} times" if self.repeats > 1 else ""
        self._record(identity(lock), Probe(name, "bad", tries=len(seen)), f"{rate}{order}{flaky}")

    def probe(self, name: str, lock: Lock) -> Probe:
        key = identity(lock)
        if key not in self.done:
            seen: list[Sighting] = []
            for each in islice(self._tries(name, lock), self.repeats):
                seen.append(each)
                if each.kind != "passed":
                    break
            self._record(key, Probe(name, ANSWERS.get(seen[-1].kind, "skip"), _reason(seen[-1]), len(seen)))
        return self.done[key]

    def unusable(self, name: str, reason: str) -> Probe:
        """A probe for which no lock could be made."""
        return self._record(name, Probe(name, "skip", headline(reason)))

    def _record(self, key: str, probe: Probe, remark: str = "") -> Probe:
        self.done[key] = probe
        remark = remark or probe.reason
        self._executor.progress.say(f"{probe.answer:<5} {probe.name}" + (f": {remark}" if remark else ""))
        return probe

    def _sample(self, name: str, lock: Lock, size: int) -> list[Sighting]:
        """It ends early if the test cannot run, or keeps failing in another way."""
        seen: list[Sighting] = []
        for each in islice(self._tries(name, lock), size):
            seen.append(each)
            if each.kind == "absent" or [one.kind for one in seen] == ["other"] * STEADY:
                break
        return seen

    def _not_bad(self, name: str, seen: Sequence[Sighting]) -> Exception:
        if seen[-1].kind == "absent":
            return InfrastructureError(f"the test cannot run at the bad end, {name}: {seen[-1].text}")
        what = _reason(seen[-1]) or f"it passed {len(seen)} times"
        return ConfigError(
            f"the recorded failure does not come back at the bad end, {name}: {what}. "
            "Compare this host with the recorded one by `nightrig repro`, or raise --repeat"
        )

    def _tries(self, name: str, lock: Lock) -> Iterator[Sighting]:
        """The saved ones first. What the infrastructure could not supply is not saved: it may come back."""
        tests = (*self.before, self._test)
        key = digest([identity(lock), tests, self._wanted, self._executor.runtime.name])
        saved, trials = self._state.tries.setdefault(key, []), None
        for number in count():
            if number == len(saved):
                trials = trials or self._trials(name, key, lock)
                result = trials.prepare() or trials.of_tests(tests, retries=False)
                if self._executor.cancel.is_set():
                    raise Cancelled
                if result.interrupted and not trials.prepared:
                    yield Sighting("absent", result.reasons[0])
                    return
                if result.interrupted:
                    raise InfrastructureError(f"{name}: {result.reasons[0]}")
                saved.append(sight(result, self._wanted)[self._test])
                write_atomically(self._file, encode(self._state))
            yield saved[number]

    def _trials(self, name: str, key: str, lock: Lock) -> Trials:
        place = self._folder / "probes" / f"{re.sub(r'[^A-Za-z0-9.+]+', '-', name)[:80]}-{key[:8]}"
        folder = JobFolder(place, self._executor.mask)
        trials = Trials(self._executor, self._recorded, replace(lock, notes=()), folder, self._previous)
        trials.keeps_cores = False
        return trials


def _same(seen: Sequence[Sighting]) -> int:
    return sum(each.kind == "same" for each in seen)


def _reason(seen: Sighting) -> str:
    return headline(f"another failure: {seen.text}" if seen.kind == "other" else seen.text, 400)
