"""Tells whether a lock is good or bad, and searches a sequence for the place where good turns to bad."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.judge.attempts import preceding
from nightrig.report.text import counted, headline
from nightrig.repro.lock_changes import with_own_base_image
from nightrig.repro.recorded import RecordedJob
from nightrig.repro.tries import TryMatch, TryRunner, failures, match_failures
from nightrig.values.base import FORMAT, Value, decode, digest, encode, write_atomically
from nightrig.values.events import Table
from nightrig.values.lock import Lock

Answer = Literal["good", "bad", "skip"]

STEADY_TRIES = 4
"""A failure that comes this many times in a row counts as not flaky."""
RATE_TRIES = 20
"""How many tries measure the rate of a flaky failure."""
MISS_CHANCE = 0.01
"""The accepted chance that a bad lock is called good, when the failure is flaky."""
MAX_REPEATS = 60
SHARED_CULPRIT_TRIES = 2
"""How often a further test must pass before a culprit, and fail after it, to have the same culprit."""
_MANY_SKIPS = 3
"""From this many skipped places, the search assumes a long series of them, and looks beside it."""


class FlakyTest(ConfigError):
    """The test fails at random at both ends, so no change between them made it fail."""


class Boundary(NamedTuple):
    """The last good place and the first bad one. Every place between them was skipped."""

    good: int
    bad: int


def find_boundary(count: int, probe: Callable[[int], Answer]) -> Boundary:
    """Searches `count` places, of which the first is good and the last is bad. No place is probed twice."""
    good, bad, skipped = 0, count - 1, set[int]()
    while True:
        between = range(good + 1, bad)
        groups = itertools.groupby(between, skipped.__contains__)
        series = [list(group) for is_skipped, group in groups if not is_skipped]
        places = list(itertools.chain(*series))
        if not places:
            return Boundary(good, bad)
        if len(between) - len(places) >= _MANY_SKIPS:
            places = max(series[0], series[-1], key=len)
        place = places[len(places) // 2]
        match probe(place):
            case "skip":
                skipped.add(place)
            case "good":
                good = place
            case "bad":
                bad = place


def repeats_for(failed: int, tries: int) -> int:
    """Returns how many passes in a row make a lock good, for a failure that came this often."""
    if failed == tries:
        return 1
    rate = failed / (tries + 2 * math.sqrt(tries))  # The true rate may be lower than the measured one.
    return min(MAX_REPEATS, math.ceil(math.log(MISS_CHANCE) / math.log(1 - rate)))


def answer_for(match: TryMatch) -> Answer:
    """Returns what a try means for a search. Another failure, or a test that did not run, tells nothing."""
    if match.kind == "same":
        return "bad"
    return "good" if match.kind == "passed" else "skip"


class Probe(Value, frozen=True):
    """The answer for one lock."""

    name: str
    answer: Answer
    reason: str = ""
    """Why the lock was skipped."""
    tries: int = 0


class _State(Value, frozen=True, kw_only=True):
    """The content of `state.json`."""

    format: int = FORMAT
    tries: dict[str, list[TryMatch]] = {}


class Prober:
    """Runs one test on many locks. Each try is saved as it ends, so that a bisection can be continued."""

    def __init__(
        self, executor: Executor, recorded: RecordedJob, test: str, folder: Path, tables: Sequence[Table]
    ) -> None:
        """`tables` are those of the night before the recorded one."""
        self.probes: dict[str, Probe] = {}
        """All probes so far, in the order in which they were asked for."""
        self.repeats = 1
        self.earlier_tests: tuple[str, ...] = ()
        """The tests that must run first for the test to fail."""
        self.bad_rate = ""
        """How often the test failed at the bad end, in words."""
        self._executor = executor
        self._recorded = recorded
        self._wanted = {test: failures(recorded.result).get(test, "")}
        self._test = test
        self._folder = folder
        self._tables = tables
        self._file = folder / "state.json"
        self._state = decode(self._file.read_bytes(), _State, self._file) if self._file.exists() else _State()

    def calibrate(self, name: str, lock: Lock, repeats: int) -> None:
        """Verifies the bad end, and learns whether the failure needs earlier tests or several tries."""
        tries = self._find_failure(name, lock, repeats or STEADY_TRIES)
        results = self._recorded.result.tests
        was_flaky = any(test.id == self._test and test.outcome == "flaky" for test in results)
        if not repeats and (was_flaky or _count_same(tries) < len(tries)):
            tries = self._sample(name, lock, RATE_TRIES)
        self.repeats = repeats or repeats_for(_count_same(tries), len(tries))
        self.bad_rate = _rate(tries)
        remark = f"the same failure in {self.bad_rate}"
        if self.earlier_tests:
            remark += f", after the {counted(len(self.earlier_tests), 'test')} that preceded it"
        if self.repeats > 1:
            remark += f"; a good probe must pass {self.repeats} times"
        self._record(_probe_key(lock), Probe(name, "bad", tries=len(tries)), remark)

    def probe(self, name: str, lock: Lock) -> Probe:
        """Returns the lock's answer. It is good only if it passes `repeats` times in a row."""
        key = _probe_key(lock)
        if key not in self.probes:
            for number, match in enumerate(self._tries(name, lock), 1):
                if match.kind != "passed" or number == self.repeats:
                    return self._record(key, Probe(name, answer_for(match), _reason(match), number))
        return self.probes[key]

    def require_steady(self, name: str, lock: Lock) -> None:
        """Raises FlakyTest if the failure, which was seen on this lock, does not come every time."""
        tries = self._sample(name, lock, 2 * STEADY_TRIES)
        if any(each.kind == "passed" for each in tries):
            raise FlakyTest(
                f"{self._test} is flaky, and no change between the ends made it fail: it fails in "
                f"{_rate(self._sample(name, lock, RATE_TRIES))} tries at the good end, {name}, "
                f"and in {self.bad_rate} at the bad end"
            )

    def stays_good(self, name: str, lock: Lock) -> bool:
        """Tries a good lock again, since a failure that seemed steady may come only in most tries.

        If it fails now, every good answer is forgotten, and a good probe must pass more often from here on.
        """
        if self.repeats >= STEADY_TRIES or not _count_same(self._sample(name, lock, STEADY_TRIES)):
            return True
        tries = self._sample(name, lock, RATE_TRIES)
        self.repeats = max(STEADY_TRIES, repeats_for(_count_same(tries), len(tries)))
        self.probes = {key: probe for key, probe in self.probes.items() if probe.answer != "good"}
        self._executor.progress.say(
            f"{name} fails too, in {_rate(tries)} tries; a good probe must now pass {self.repeats} times"
        )
        return False

    def with_same_boundary(self, good: Lock, bad: Lock, tests: Sequence[str]) -> list[str]:
        """Returns the other tests that pass on the good lock, and fail as recorded on the bad one."""
        recorded = failures(self._recorded.result)
        for lock, kind in ((good, "passed"), (bad, "same")):
            runner = self._runner(f"other tests, {kind}", lock, digest([_probe_key(lock), tests]))
            for _ in range(SHARED_CULPRIT_TRIES):
                if tests:
                    found = match_failures(runner.run_tests(tests), {test: recorded[test] for test in tests})
                    tests = [test for test in tests if found[test].kind == kind]
        return list(tests)

    def skip(self, name: str, reason: str) -> Probe:
        """Records a probe for which no lock could be made."""
        return self._record(name, Probe(name, "skip", headline(reason)))

    def _record(self, key: str, probe: Probe, remark: str = "") -> Probe:
        self.probes[key] = probe
        remark = remark or probe.reason
        self._executor.progress.say(f"{probe.answer:<5} {probe.name}" + (f": {remark}" if remark else ""))
        return probe

    def _find_failure(self, name: str, lock: Lock, size: int) -> list[TryMatch]:
        """Returns tries that show the failure: alone, after the earlier tests, or with more tries."""
        earlier = preceding(self._recorded.events, self._test)
        for count, earlier_tests in itertools.product((size, max(size, RATE_TRIES)), ((), earlier)):
            self.earlier_tests = earlier_tests
            tries = self._sample(name, lock, count)
            if _count_same(tries):
                return tries
            if tries[-1].kind == "absent":
                raise InfrastructureError(f"the test cannot run at the bad end, {name}: {tries[-1].text}")
            if tries[-1].kind == "other":
                break
        passed = f"it passed {len(tries)} times, so it is flaky or depends on the host"
        instead = _reason(tries[-1]) or passed
        raise ConfigError(
            f"the recorded failure does not come back at the bad end, {name}: {instead}. "
            "Compare this host with the recorded one by `nightrig repro`, or raise --repeat"
        )

    def _sample(self, name: str, lock: Lock, size: int) -> list[TryMatch]:
        """Returns `size` tries, or fewer if the test cannot run or keeps failing in another way."""
        tries: list[TryMatch] = []
        for match in itertools.islice(self._tries(name, lock), size):
            tries.append(match)
            if match.kind == "absent" or [each.kind for each in tries] == ["other"] * STEADY_TRIES:
                break
        return tries

    def _tries(self, name: str, lock: Lock) -> Iterator[TryMatch]:
        """Yields the saved tries, and then new ones for as long as the caller asks."""
        tests = (*self.earlier_tests, self._test)
        key = digest([_probe_key(lock), tests, self._wanted, self._executor.runtime.name])
        saved = self._state.tries.setdefault(key, [])
        yield from saved
        runner = self._runner(name, lock, key)
        while True:
            result = runner.run_tests(tests)
            if not result.interrupted:
                saved.append(match_failures(result, self._wanted)[self._test])
                write_atomically(self._file, encode(self._state))
                yield saved[-1]
            elif runner.job.prepared:
                raise InfrastructureError(f"{name}: {result.reasons[0]}")
            else:  # This is not saved, since a wheel that is missing now may be there next time.
                yield TryMatch("absent", result.reasons[0])

    def _runner(self, name: str, lock: Lock, key: str) -> TryRunner:
        path = self._folder / "probes" / f"{re.sub(r'[^A-Za-z0-9.+]+', '-', name)[:80]}-{key[:8]}"
        folder = JobFolder(path, self._executor.mask)
        lock = with_own_base_image(replace(lock, notes=()), self._executor.host)
        return TryRunner(self._executor, self._recorded, lock, folder, self._tables, keep_cores=False)


def _probe_key(lock: Lock) -> str:
    """Returns a hash that is equal for locks that give the same probe. No baseline applies to a probe."""
    return digest([replace(lock, baseline="").fingerprint(), lock.base_digest])


def _count_same(tries: Sequence[TryMatch]) -> int:
    return sum(each.kind == "same" for each in tries)


def _rate(tries: Sequence[TryMatch]) -> str:
    return f"{_count_same(tries)} of {len(tries)}"


def _reason(match: TryMatch) -> str:
    return headline(f"another failure: {match.text}" if match.kind == "other" else match.text, 400)
