"""Brings a baseline in line with a run: what passes again goes, and what fails comes in."""

import datetime
import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from msgspec import json
from msgspec.structs import replace

from nightrig.judge.baselines.reading import Known, applies, fits, holds
from nightrig.judge.baselines.review import Observed
from nightrig.judge.baselines.rewrite import Draft, Sheet
from nightrig.values.baseline import Baseline, Conditions, Entry, Failure
from nightrig.values.result import PASSING, TestResult

_SEVERE: tuple[Failure, ...] = ("crashed", "timeout")
_MOST_AXES = 3


def update(sheet: Sheet, jobs: Sequence[Observed], reason: str = "", link: str = "") -> tuple[int, int]:
    """Changes the sheet, and says how many tests were added and removed."""
    run = _Run(jobs)
    removed = _remove_fixed(sheet, run)
    added = _new_entries(Baseline(known=tuple(draft.entry for draft in sheet.drafts)), run, reason, link)
    return merge(sheet, map(Draft, added)), removed


def merge(sheet: Sheet, drafts: Iterable[Draft]) -> int:
    """Adds tests to an entry that says the same of them, or else as a new one. Says how many were new."""
    alike = {_terms(draft.entry): draft for draft in reversed(sheet.drafts)}
    additions: dict[bytes, list[Draft]] = {}
    for draft in drafts:
        additions.setdefault(_terms(draft.entry), []).append(draft)
    count = 0
    for terms, parts in additions.items():
        if (target := alike.get(terms)) is None:
            sheet.drafts.append(target := Draft(replace(parts[0].entry, tests=(), disabled=())))
        count -= len({*target.entry.tests, *target.entry.disabled})
        target.entry = replace(
            target.entry,
            tests=tuple(sorted({test for each in (target, *parts) for test in each.entry.tests})),
            disabled=tuple(sorted({key for each in (target, *parts) for key in each.entry.disabled})),
        )
        count += len({*target.entry.tests, *target.entry.disabled})
        target.remarks.update(remark for part in parts for remark in part.remarks.items())
    return count


def _terms(entry: Entry) -> bytes:
    return json.encode(replace(entry, tests=(), disabled=()), order="sorted")


class _Run:
    """The jobs that share one baseline. They are referred to by their place."""

    def __init__(self, jobs: Sequence[Observed]) -> None:
        self.jobs = jobs
        self.outcomes = [{test.id: test.outcome for test in each.job.tests} for each in jobs]
        self.conditions = functools.cache(self._conditions)

    def passing(self, test: str) -> tuple[int, ...]:
        return tuple(place for place, outcomes in enumerate(self.outcomes) if outcomes.get(test) in PASSING)

    def _conditions(self, failing: tuple[int, ...], passing: tuple[int, ...]) -> list[Conditions]:
        """The fewest axes that tell the failing jobs from the passing ones.

        The device is always among them: a run sees one host, and says nothing about other devices.
        """
        bad = [self.jobs[place] for place in failing]
        shared = [axis for axis in bad[0].job.axes if all(axis in each.settings for each in bad)]
        several_suites = len({each.settings.get("suite") for each in self.jobs}) > 1
        always = [axis for axis in shared if axis == "device" or (axis == "suite" and several_suites)]
        others = [axis for axis in shared if axis not in always]
        for size in range(_MOST_AXES + 1):
            for more in combinations(others, size):
                when = {
                    axis: tuple(sorted({each.settings[axis] for each in bad})) for axis in (*always, *more)
                }
                if not any(holds(when, self.jobs[place].settings) for place in passing):
                    return [when]
        return [{axis: (value,) for axis, value in each.job.axes.items()} for each in bad]


def _remove_fixed(sheet: Sheet, run: _Run) -> int:
    """Globs stay as they are. A test that still fails in some of its entry's jobs gets narrower terms."""
    hits = [each.hits(draft.entry for draft in sheet.drafts) for each in run.jobs]
    removed, narrowed = 0, []
    for draft in sheet.drafts:
        entry, gone = draft.entry, set()
        own = [place for place, each in enumerate(run.jobs) if applies(entry, each.settings)]
        if not _all_observed(entry.when, [run.jobs[place] for place in own]):
            continue
        for key in (key for key in entry.tests + entry.disabled if entry.exact or not _is_glob(key)):
            seen = {place: outcomes for place in own if (outcomes := hits[place].get((key, entry.exact)))}
            passing = tuple(place for place in seen if seen[place] <= PASSING)
            failing = tuple(place for place in seen if place not in passing)
            if passing:
                gone.add(key)
                removed += not failing
            if passing and failing:
                narrowed += [_narrowed(draft, key, when) for when in run.conditions(failing, passing)]
        draft.entry = _keeping(entry, {*entry.tests, *entry.disabled} - gone)
    merge(sheet, narrowed)
    sheet.drafts = [draft for draft in sheet.drafts if draft.entry.tests or draft.entry.disabled]
    return removed


def _is_glob(key: str) -> bool:
    return "*" in key or "?" in key


def _all_observed(when: Conditions, jobs: list[Observed]) -> bool:
    """Whether the run has a job for every value that the entry names."""
    wanted = ((axis, value) for axis, values in when.items() for value in values)
    return bool(jobs) and all(
        any(fits(each.settings[axis], value) for each in jobs) for axis, value in wanted
    )


def _keeping(entry: Entry, keys: set[str]) -> Entry:
    tests, disabled = (
        tuple(key for key in listed if key in keys) for listed in (entry.tests, entry.disabled)
    )
    return replace(entry, tests=tests, disabled=disabled)


def _narrowed(draft: Draft, key: str, when: Conditions) -> Draft:
    tests, disabled = ((), (key,)) if key in draft.entry.disabled else ((key,), ())
    entry = replace(draft.entry, when=draft.entry.when | when, tests=tests, disabled=disabled)
    return Draft(entry, remarks={place: remark for place, remark in draft.remarks.items() if place[1] == key})


def _new_entries(baseline: Baseline, run: _Run, reason: str, link: str) -> Iterator[Entry]:
    """An entry that has expired or skips still counts as listing its tests: an update does not renew it."""
    failures: dict[tuple[str, str, tuple[Failure, ...]], list[int]] = {}
    for place, each in enumerate(run.jobs):
        known = Known(baseline, each.settings, datetime.date.min, rerun_disabled=True)
        signatures = {test: group.signature for group in each.job.groups for test in group.tests}
        for test in each.job.tests:
            if test.id in signatures and test.outcome != "not_run" and not known.excuse(test):
                failures.setdefault((test.id, reason or signatures[test.id], _severe(test)), []).append(place)
    for (test_id, cause, outcome), places in failures.items():
        exact = _is_glob(test_id) or "::" not in test_id
        for when in run.conditions(tuple(places), run.passing(test_id)):
            yield Entry(reason=cause, link=link, when=when, outcome=outcome, exact=exact, tests=(test_id,))


def _severe(test: TestResult) -> tuple[Failure, ...]:
    tries = {test.outcome, *(each.outcome for each in test.earlier)}
    return tuple(outcome for outcome in _SEVERE if outcome in tries)
