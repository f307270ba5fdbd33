"""Brings a baseline in line with a run.

An update has three steps. It removes the tests that no longer fail as recorded. It tightens the entries
that do not say how their tests fail. Then it adds the failures that no entry covers.
"""

import datetime
import functools
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from nightrig.judge.baselines.failures import FailureText, covers, distinct, failures_of
from nightrig.judge.baselines.reading import KnownFailures, applies, fits, has_teardown_error, holds
from nightrig.judge.baselines.review import ReviewedJob
from nightrig.judge.baselines.rewrite import CommentedBaseline, CommentedEntry
from nightrig.values.baseline import ANY_FAILURE, Baseline, Conditions, Entry, Failure
from nightrig.values.result import FAILING, PASSING, TestResult

_SEVERE: tuple[Failure, ...] = ("crashed", "timeout")
_FAILED = FAILING - {"not_run"}
_MOST_AXES = 3

_FailuresByJob = dict[int, list[FailureText]]


class UpdateCounts(NamedTuple):
    """How many ids and globs an update changed."""

    added: int
    removed: int
    tightened: int
    relabelled: int = 0


def update(
    file: CommentedBaseline,
    jobs: Sequence[ReviewedJob],
    today: datetime.date,
    reason: str = "",
    link: str = "",
    *,
    chosen: Container[str] | None = None,
    flaky: bool = False,
) -> UpdateCounts:
    """Changes the baseline in place. `reason`, `link` and `flaky` are for the new entries.

    With `chosen`, only those tests change. The three then also apply to the ones that are already listed.
    """
    run, model = _Run(jobs, chosen), Entry(reason=reason, link=link, flaky=flaky)
    removed = 0 if flaky else _remove_outdated(file, run)
    tightened = _tighten(file, run, today)
    relabelled = _relabel(file, run, model) if chosen is not None else 0
    baseline = Baseline(known=tuple(commented.entry for commented in file.entries))
    added = merge(file, map(CommentedEntry, _new_entries(baseline, run, model)))
    return UpdateCounts(added, removed, tightened, relabelled)


def merge(file: CommentedBaseline, entries: Iterable[CommentedEntry]) -> int:
    """Adds entries, joining those that differ only in their tests. Returns how many tests were added."""
    alike = {_terms(commented.entry): commented for commented in reversed(file.entries)}
    additions: dict[bytes, list[CommentedEntry]] = {}
    for commented in entries:
        additions.setdefault(_terms(commented.entry), []).append(commented)
    count = 0
    for terms, parts in additions.items():
        if (target := alike.get(terms)) is None:
            file.entries.append(target := CommentedEntry(replace(parts[0].entry, tests=(), disabled=())))
        count -= len({*target.entry.tests, *target.entry.disabled})
        target.entry = replace(
            target.entry,
            tests=tuple(sorted({test for each in (target, *parts) for test in each.entry.tests})),
            disabled=tuple(sorted({key for each in (target, *parts) for key in each.entry.disabled})),
        )
        count += len({*target.entry.tests, *target.entry.disabled})
        target.above += [comment for part in parts for comment in part.above]
        target.comments.update(pair for part in parts for pair in part.comments.items())
    return count


def _terms(entry: Entry) -> bytes:
    """Returns everything that the entry says about its tests, as a key for a dictionary."""
    return json.encode(replace(entry, tests=(), disabled=()), order="sorted")


class _Run:
    """The jobs that share one baseline. A job is referred to by its number in the list."""

    def __init__(self, jobs: Sequence[ReviewedJob], chosen: Container[str] | None) -> None:
        self.jobs = jobs
        self._chosen = chosen
        self.outcomes = [{test.id: test.outcome for test in each.job.tests} for each in jobs]
        self.crashes = [{crash.name: crash for crash in each.job.crashes} for each in jobs]
        self.conditions = functools.cache(self._conditions)

    def is_chosen(self, key: str) -> bool:
        return self._chosen is None or key in self._chosen

    def shows_all_of(self, key: str, numbers: Sequence[int]) -> bool:
        """Says whether these jobs ran all that the key covers. One that left tests out must have that id."""
        return all(key in self.outcomes[number] for number in numbers if self.jobs[number].job.coverage)

    def jobs_of(self, entry: Entry) -> list[int]:
        """Returns the jobs to which the entry applies. Returns none if it names a value that no job has."""
        numbers = [number for number, each in enumerate(self.jobs) if applies(entry, each.settings)]
        for axis, values in entry.when.items():
            for value in values:
                if not any(fits(self.jobs[number].settings[axis], value) for number in numbers):
                    return []
        return numbers

    def covered(self, entry: Entry, number: int, test: TestResult) -> list[FailureText]:
        """Returns those of a test's failures in one job that the entry covers."""
        return [failure for failure in failures_of(test, self.crashes[number]) if covers(entry, failure)]

    def exact_entries(
        self, model: Entry, test: str, failures: _FailuresByJob, is_new: bool
    ) -> Iterator[Entry]:
        """Yields an entry like `model` for each way in which the test fails, with the jobs where it does."""
        groups: list[list[int]] = []
        for number in failures:
            group = next((each for each in groups if _alike(failures[each[0]], failures[number])), None)
            if group is None:
                groups.append([number])
            else:
                group.append(number)
        decided = [
            number
            for number, outcomes in enumerate(self.outcomes)
            if outcomes.get(test) in PASSING | _FAILED and applies(model, self.jobs[number].settings)
        ]
        for group in groups:
            # A pass in another job does not show that a flaky test is sound there.
            others = () if model.flaky else tuple(number for number in decided if number not in group)
            entry = replace(_recording(model, failures[group[0]]), exact=True, tests=(test,))
            if "not_run" in model.outcome and test in model.tests:
                entry = replace(entry, outcome=(*entry.outcome, "not_run"))
            if others or is_new:
                for when in self.conditions(tuple(group), others):
                    yield replace(entry, when=model.when | when)
            else:
                yield entry

    def _conditions(self, failing: tuple[int, ...], excluded: tuple[int, ...]) -> list[Conditions]:
        """Returns conditions, on the fewest axes, that hold for the failing jobs and not for the others.

        The device is always among them: a run sees one host, and says nothing about other devices.
        """
        bad = [self.jobs[number] for number in failing]
        shared = [axis for axis in bad[0].job.axes if all(axis in each.settings for each in bad)]
        several_suites = len({each.settings.get("suite") for each in self.jobs}) > 1
        always = [axis for axis in shared if axis == "device" or (axis == "suite" and several_suites)]
        others = [axis for axis in shared if axis not in always]
        for size in range(_MOST_AXES + 1):
            for more in combinations(others, size):
                when = {
                    axis: tuple(sorted({each.settings[axis] for each in bad})) for axis in (*always, *more)
                }
                if not any(holds(when, self.jobs[number].settings) for number in excluded):
                    return [when]
        return [{axis: (value,) for axis, value in each.job.axes.items()} for each in bad]


def _alike(some: list[FailureText], others: list[FailureText]) -> bool:
    return len(some) == len(others) and all(map(FailureText.is_like, some, others))


def _recording(entry: Entry, failures: list[FailureText]) -> Entry:
    """Returns the entry, changed to excuse these failures and no others."""
    outcomes = {failure.outcome for failure in failures}
    return replace(
        entry,
        outcome=tuple(outcome for outcome in _SEVERE if outcome in outcomes),
        fails_with=tuple(dict.fromkeys(failure.words for failure in failures)),
    )


def _is_glob(entry: Entry, key: str) -> bool:
    return not entry.exact and ("*" in key or "?" in key)


def _remove_outdated(file: CommentedBaseline, run: _Run) -> int:
    """Removes the keys that excuse nothing any more. One that some jobs still need is limited to them."""
    hits = [each.hits(commented.entry for commented in file.entries) for each in run.jobs]
    removed, narrowed = 0, []
    for commented in file.entries:
        entry, numbers = commented.entry, run.jobs_of(commented.entry)
        replacements: dict[str, list[Entry]] = {}
        for key in entry.tests + entry.disabled:
            seen = {number: tests for number in numbers if (tests := hits[number].get((key, entry.exact)))}
            outdated = tuple(
                number
                for number, tests in seen.items()
                if all(_is_outdated(entry, test, run, number) for test in tests)
            )
            if (
                not outdated
                or _is_glob(entry, key)
                or not run.is_chosen(key)
                or not run.shows_all_of(key, numbers)
            ):
                continue
            needed = tuple(number for number in seen if number not in outdated)
            if needed:
                alone = _only(entry, key)
                conditions = run.conditions(needed, outdated)
                replacements[key] = [replace(alone, when=entry.when | when) for when in conditions]
            else:
                replacements[key] = []
                removed += 1
        narrowed += _replace_keys(commented, replacements)
    _merge_and_prune(file, narrowed)
    return removed


def _is_outdated(entry: Entry, test: TestResult, run: _Run, number: int) -> bool:
    """Says whether the test passes, or fails only in ways that the entry does not cover."""
    if entry.flaky:
        return False
    if test.outcome in PASSING:
        return True
    if entry.skip or entry.disabled or ANY_FAILURE in entry.fails_with or has_teardown_error(test):
        return False
    return test.outcome in _FAILED and not run.covered(entry, number, test)


def _tighten(file: CommentedBaseline, run: _Run, today: datetime.date) -> int:
    """Records how the tests fail in each entry that does not say so. Returns how many keys it changed."""
    loose = [each for each in file.entries if _is_loose(each.entry) and not each.entry.expired(today)]
    hits = [each.hits(commented.entry for commented in loose) for each in run.jobs]
    count, tightened = 0, []
    for commented in loose:
        entry, numbers = commented.entry, run.jobs_of(commented.entry)
        # A job that ran only some tests does not show everything that a key covers.
        if any(run.jobs[number].job.partial for number in numbers):
            continue
        replacements: dict[str, list[Entry]] = {}
        for key in filter(run.is_chosen, entry.tests):
            failures: dict[str, _FailuresByJob] = {}
            for number in numbers:
                for test in hits[number].get((key, entry.exact), ()):
                    if not has_teardown_error(test) and (covered := run.covered(entry, number, test)):
                        failures.setdefault(test.id, {})[number] = covered
            if failures:
                replacements[key] = _tight_entries(_only(entry, key), failures, run)
        count += len(replacements)
        tightened += _replace_keys(commented, replacements)
    _merge_and_prune(file, tightened)
    return count


def _relabel(file: CommentedBaseline, run: _Run, model: Entry) -> int:
    """Gives the model's reason, link and `flaky` to the chosen tests that are listed by their own ids."""
    moved = []
    for commented in file.entries:
        entry = commented.entry
        flaky = entry.flaky or (
            model.flaky and bool(entry.fails_with) and ANY_FAILURE not in entry.fails_with
        )
        changed = replace(
            entry, reason=model.reason or entry.reason, link=model.link or entry.link, flaky=flaky
        )
        if changed != entry and any(applies(entry, each.settings) for each in run.jobs):
            keys = filter(run.is_chosen, entry.tests)
            moved += _replace_keys(commented, {key: [_only(changed, key)] for key in keys})
    _merge_and_prune(file, moved)
    return len(moved)


def _is_loose(entry: Entry) -> bool:
    return not (entry.fails_with or entry.skip or entry.disabled)


def _tight_entries(entry: Entry, failures: dict[str, _FailuresByJob], run: _Run) -> list[Entry]:
    """Returns what replaces an entry with one key. A glob stays, and any other key becomes exact ids."""
    if _is_glob(entry, entry.tests[0]):
        lists = (each for by_job in failures.values() for each in by_job.values())
        return [_recording(entry, distinct(failure for each in lists for failure in each))]
    return [
        exact
        for test, by_job in failures.items()
        for exact in run.exact_entries(entry, test, by_job, is_new=False)
    ]


def _only(entry: Entry, key: str) -> Entry:
    """Returns the entry with this key and no other."""
    if key in entry.disabled:
        return replace(entry, tests=(), disabled=(key,))
    return replace(entry, tests=(key,), disabled=())


def _replace_keys(commented: CommentedEntry, replacements: dict[str, list[Entry]]) -> list[CommentedEntry]:
    """Takes these keys out of the entry. Returns the entries that replace them, with the keys' comments."""
    tests = tuple(key for key in commented.entry.tests if key not in replacements)
    disabled = tuple(key for key in commented.entry.disabled if key not in replacements)
    commented.entry = replace(commented.entry, tests=tests, disabled=disabled)
    successors: list[CommentedEntry] = []
    for key, entries in replacements.items():
        added = [CommentedEntry(entry) for entry in entries]
        for name in ("tests", "disabled"):
            if added and (attached := commented.comments.pop((name, key), None)):
                added[0].comments[name, (*entries[0].tests, *entries[0].disabled)[0]] = attached
        successors += added
    if successors and not (tests or disabled):
        successors[0].above = commented.above
        successors[0].comments |= {at: each for at, each in commented.comments.items() if not at[1]}
    return successors


def _merge_and_prune(file: CommentedBaseline, entries: list[CommentedEntry]) -> None:
    file.entries = [each for each in file.entries if each.entry.tests or each.entry.disabled]
    merge(file, entries)


def _new_entries(baseline: Baseline, run: _Run, model: Entry) -> Iterator[Entry]:
    """Yields entries for unknown failures. Expired entries count here, so an update never renews one."""
    failures: dict[str, _FailuresByJob] = {}
    for number, each in enumerate(run.jobs):
        known = KnownFailures(baseline, each.settings, datetime.date.min, rerun_disabled=True)
        for test in each.job.tests:
            has_failed = test.outcome in _FAILED or (model.flaky and test.outcome == "flaky")
            recordable = has_failed and run.is_chosen(test.id) and not has_teardown_error(test)
            if recordable and (unknown := known.unknown_failures(test, run.crashes[number])):
                failures.setdefault(test.id, {})[number] = unknown
    for test_id, by_job in failures.items():
        yield from run.exact_entries(model, test_id, by_job, is_new=True)
