"""Finds the keys of a baseline that name no failing test any more: follows renames, and prunes the rest.

A key is called dead only if the run would have shown its tests. So the run must be whole, and the key's file
must have been collected.
"""

import datetime
import re
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nightrig.agent.matching import owners
from nightrig.judge.baselines.failures import covers, failures_of
from nightrig.judge.baselines.reading import KnownFailures, applies, has_teardown_error, malformed_keys
from nightrig.judge.baselines.review import ReviewedJob
from nightrig.judge.baselines.rewrite import CommentedBaseline, CommentedEntry
from nightrig.values.baseline import ANY_FAILURE, Baseline, Entry
from nightrig.values.job import Axes
from nightrig.values.result import FAILING, PASSING

_NEIGHBOURS = 100
"""A new id is compared with this many old ids on each side of its place, so that large renames are quick."""


class Rename(NamedTuple):
    old: str
    new: str


class _Evidence:
    """What a run shows about each key of a baseline."""

    def __init__(self, file: CommentedBaseline, jobs: Sequence[ReviewedJob]) -> None:
        self._jobs = jobs
        self._hits = [each.hits(commented.entry for commented in file.entries) for each in jobs]
        self._not_passed = [{t.id for t in each.job.tests if t.outcome not in PASSING} for each in jobs]
        self._unloaded = [[test for test in tests if "::" not in test] for tests in self._not_passed]

    def outcomes(self, entry: Entry, key: str) -> set[str] | None:
        """Returns the outcomes of the key's tests, or None if the run may not show them all."""
        numbers = [number for number, each in enumerate(self._jobs) if applies(entry, each.settings)]
        if not numbers or any(self._jobs[n].job.partial or self._may_hide(n, entry, key) for n in numbers):
            return None
        return {test.outcome for number in numbers for test in self._hits[number].get((key, entry.exact), ())}

    def _may_hide(self, number: int, entry: Entry, key: str) -> bool:
        """Says whether the key's tests may be in a file, class or command that failed or was skipped."""
        if key in entry.disabled:
            return bool(self._unloaded[number])
        start = key if entry.exact else re.split(r"[*?]", key)[0]
        if start == key:
            return any(owner in self._not_passed[number] for owner in owners(key))
        return any(name.startswith(start) or start.startswith(name) for name in self._unloaded[number])


def prune(file: CommentedBaseline, jobs: Sequence[ReviewedJob], absent: Sequence[Axes]) -> list[str]:
    """Removes the keys that match nothing or only tests that pass, and returns them.

    `absent` has the settings of the matrix's other jobs that use this baseline. Their entries stay.
    """
    evidence, pruned = _Evidence(file, jobs), []
    malformed = set(malformed_keys(Baseline(known=tuple(each.entry for each in file.entries))))
    for commented in file.entries:
        entry = commented.entry
        if any(applies(entry, settings) for settings in absent):
            continue
        harmless = frozenset() if entry.flaky else PASSING
        outcomes = {key: evidence.outcomes(entry, key) for key in entry.tests + entry.disabled}
        dead = {key for key, found in outcomes.items() if found is not None and found <= harmless} - malformed
        commented.entry = replace(
            entry,
            tests=tuple(key for key in entry.tests if key not in dead),
            disabled=tuple(key for key in entry.disabled if key not in dead),
        )
        pruned += sorted(dead)
    file.entries = [each for each in file.entries if each.entry.tests or each.entry.disabled]
    return pruned


def follow_renames(
    file: CommentedBaseline,
    jobs: Sequence[ReviewedJob],
    absent: Sequence[Axes],
    chosen: Container[str] | None,
) -> list[Rename]:
    """Gives the key of a test that is gone to an unlisted test that fails as its entry records.

    Each key goes to one test at most. Where several fit, the names that share most words are paired first.
    """
    suites = {each.settings.get("suite") for each in jobs}
    other_suites = [settings for settings in absent if settings.get("suite") not in suites]
    evidence = _Evidence(file, jobs)
    unlisted = _unlisted_failures(file, jobs, chosen)
    pairs: list[tuple[float, int, Rename]] = []
    for number, commented in enumerate(file.entries):
        entry = commented.entry
        is_specific = entry.fails_with and ANY_FAILURE not in entry.fails_with
        if is_specific and not any(applies(entry, settings) for settings in other_suites):
            ids = (key for key in entry.tests if entry.exact or not re.search(r"[*?]", key))
            if gone := sorted(key for key in ids if evidence.outcomes(entry, key) == set()):
                fitting = _failing_as_recorded(entry, jobs, unlisted)
                pairs += [(-score, number, pair) for score, pair in _candidates(entry, gone, fitting)]
    renames = []
    used_old: set[tuple[int, str]] = set()
    new_to_old: dict[str, str] = {}
    for _, number, pair in sorted(pairs):
        # One test may be listed in several entries, for several jobs. It has the same new name in each.
        if (number, pair.old) not in used_old and new_to_old.setdefault(pair.new, pair.old) == pair.old:
            used_old.add((number, pair.old))
            _rename(file.entries[number], pair)
            renames.append(pair)
    return sorted(set(renames))


def _unlisted_failures(
    file: CommentedBaseline, jobs: Sequence[ReviewedJob], chosen: Container[str] | None
) -> list[set[str]]:
    baseline, found = Baseline(known=tuple(each.entry for each in file.entries)), []
    for each in jobs:
        known = KnownFailures(baseline, each.settings, datetime.date.min, rerun_disabled=True)
        failed = (t.id for t in each.job.tests if t.outcome in FAILING and not has_teardown_error(t))
        found.append({t for t in failed if (chosen is None or t in chosen) and not known.listing(t)[0]})
    return found


def _failing_as_recorded(entry: Entry, jobs: Sequence[ReviewedJob], unlisted: list[set[str]]) -> list[str]:
    found = set()
    for each, ids in zip(jobs, unlisted, strict=True):
        if ids and applies(entry, each.settings):
            crashes = {crash.name: crash for crash in each.job.crashes}
            for test in each.job.tests:
                failures = failures_of(test, crashes) if test.id in ids else []
                if failures and all(covers(entry, failure) for failure in failures):
                    found.add(test.id)
    return sorted(found)


def _candidates(entry: Entry, gone: list[str], tests: list[str]) -> Iterator[tuple[float, Rename]]:
    """Yields possible renames, each with the share of words that its two names have in common."""
    words = {key: _words(key) for key in gone}
    for place, test in enumerate(tests):
        middle, own = place * len(gone) // len(tests), _words(test)
        for old in gone[max(0, middle - _NEIGHBOURS) : middle + _NEIGHBOURS]:
            new = test if entry.exact else _at_level_of(old, test)
            yield len(own & words[old]) / (len(own | words[old]) or 1), Rename(old, new)


def _words(test: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", test))


def _at_level_of(key: str, test: str) -> str:
    """Returns the test's file, class or function if the old key names one, and else the test itself."""
    level = key.count("::"), "[" in key
    return next((owner for owner in owners(test) if (owner.count("::"), "[" in owner) == level), test)


def _rename(commented: CommentedEntry, pair: Rename) -> None:
    tests = tuple(pair.new if key == pair.old else key for key in commented.entry.tests)
    commented.entry = replace(commented.entry, tests=tests)
    if attached := commented.comments.pop(("tests", pair.old), None):
        commented.comments["tests", pair.new] = attached
