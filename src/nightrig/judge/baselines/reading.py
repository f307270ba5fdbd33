"""Reads a baseline, and says what it knows about the tests of one job."""

import datetime
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

import msgspec

from nightrig.agent.matching import Disabled, Patterns
from nightrig.config.yamlfile import Document
from nightrig.judge.baselines.disabled_tests import on_platform, parse_disabled
from nightrig.values.attempt import Skips
from nightrig.values.baseline import Baseline, Conditions, Entry
from nightrig.values.job import Axes
from nightrig.values.result import FAILING, TestResult

NO_REASON = "listed in the baseline"

_JSON_OBJECT = re.compile(rb'[\s\x80-\xff]*\{(?!\s*"?(?:format|known)\b)')


def is_disabled_list(data: bytes) -> bool:
    """Whether the file is one JSON object, and not our own format in braces."""
    return bool(_JSON_OBJECT.match(data[:4096].replace(b"\0", b"")))


def parse_baseline(data: bytes, origin: str) -> Baseline:
    """Reads our YAML, or a .pytorch-disabled-tests.json."""
    if origin.endswith(".json") or is_disabled_list(data):
        return parse_disabled(data, origin)
    document = Document(data, Baseline, origin)
    baseline = msgspec.convert(document.data, Baseline)
    for place, entry in enumerate(baseline.known):
        if fault := _fault(entry):
            raise document.error(fault[1], "known", place, fault[0])
    return baseline


def _fault(entry: Entry) -> tuple[str, str] | None:
    """The key that is wrong, and why."""
    if not entry.tests and not entry.disabled:
        return "tests", "this entry names no test: add `tests`"
    if entry.platforms and entry.tests:
        return "platforms", "`platforms` goes with `disabled`; for `tests`, use `when`"
    if entry.exact and (entry.skip or entry.disabled):
        return "exact", "`exact` is for tests that run: remove it from this entry"
    if not all(entry.when.values()):
        return "when", "an axis under `when` has no value"
    try:
        entry.expired(datetime.date.min)
    except ValueError:
        return "expires", f"{entry.expires!r} is not a day: write YYYY-MM-DD"
    return None


def holds(when: Conditions, settings: Axes) -> bool:
    return all(
        axis in settings and any(fits(settings[axis], wanted) for wanted in values)
        for axis, values in when.items()
    )


def fits(value: str, wanted: str) -> bool:
    """`nightly` also stands for each dated nightly."""
    return (
        value == wanted
        or fnmatchcase(value, wanted)
        or (wanted == "nightly" and value.startswith("nightly-"))
    )


def applies(entry: Entry, settings: Axes) -> bool:
    return holds(entry.when, settings) and on_platform(entry.platforms, settings)


def skips_for(baseline: Baseline, settings: Axes, today: datetime.date) -> Skips:
    entries = [entry for entry in baseline.known if applies(entry, settings) and not entry.expired(today)]
    return Skips(patterns=_patterns(entry for entry in entries if entry.skip), disabled=_disabled(entries))


def malformed_keys(baseline: Baseline) -> list[str]:
    return list(Disabled(_disabled(baseline.known)).malformed)


def _patterns(entries: Iterable[Entry]) -> dict[str, str]:
    return {test: entry.why or NO_REASON for entry in entries for test in entry.tests}


def _disabled(entries: Iterable[Entry]) -> dict[str, str]:
    return {key: entry.why or NO_REASON for entry in entries for key in entry.disabled}


class _Index:
    def __init__(self, entries: list[Entry], skips: Skips) -> None:
        patterns = skips.patterns | _patterns(entry for entry in entries if not entry.exact)
        self._exact = _patterns(entry for entry in entries if entry.exact)
        self._patterns = Patterns(patterns)
        self._disabled = Disabled(skips.disabled)
        self.reasons = skips.disabled | patterns | self._exact

    def find(self, test_id: str) -> tuple[str, str]:
        """The key that matches and its reason, or two empty strings."""
        key = (
            test_id
            if test_id in self._exact
            else self._patterns.match(test_id) or self._disabled.match(test_id)
        )
        return (key, self.reasons[key]) if key else ("", "")


class Known:
    """The failures that a baseline expects of one job."""

    def __init__(
        self, baseline: Baseline, settings: Axes, today: datetime.date, rerun_disabled: bool
    ) -> None:
        self.rerun_disabled = rerun_disabled
        fitting = [entry for entry in baseline.known if applies(entry, settings)]
        current = [entry for entry in fitting if not entry.expired(today)]
        running = [entry for entry in current if not entry.skip]
        # A test is often disabled because it crashes or hangs, so no outcome of its rerun is news.
        skips = skips_for(baseline, settings, today) if rerun_disabled else Skips()
        self._listed = _Index(running, skips)
        self._by_outcome = {
            "failed": self._listed,
            "error": self._listed,
            "crashed": _Index([entry for entry in running if "crashed" in entry.outcome], skips),
            "timeout": _Index([entry for entry in running if "timeout" in entry.outcome], skips),
        }
        self._not_run = _patterns(entry for entry in running if "not_run" in entry.outcome)
        self.notes = _notes(baseline, [entry for entry in fitting if entry.expired(today)])

    def __bool__(self) -> bool:
        return bool(self._listed.reasons)

    def listing(self, test_id: str) -> tuple[str, str]:
        """The id or glob under which the test is listed and its reason, or two empty strings."""
        return self._listed.find(test_id)

    def excuse(self, test: TestResult) -> str:
        """The baseline's reason if it knows every way in which the test's tries failed, else nothing."""
        if test.outcome == "not_run":
            return self._not_run.get(test.id, "")
        outcomes = [
            each for each in (test.outcome, *(one.outcome for one in test.earlier)) if each in FAILING
        ]
        reasons = [self._by_outcome[outcome].find(test.id)[1] for outcome in outcomes]
        return reasons[0] if reasons and all(reasons) else ""


def _notes(baseline: Baseline, expired: list[Entry]) -> list[str]:
    notes = [
        f"a baseline entry expired on {entry.expires}: {entry.why or (entry.tests + entry.disabled)[0]}"
        for entry in expired
    ]
    if len(notes) > 5:
        notes = [f"{len(notes)} baseline entries have expired: `nightrig baseline check` lists them"]
    if malformed := malformed_keys(baseline):
        shown = ", ".join(map(repr, malformed[:5]))
        notes.append(f"malformed keys in the baseline match no test ({len(malformed)}): {shown}")
    return notes
