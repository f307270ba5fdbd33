"""Reads a baseline, and says what it knows about the tests of one job."""

import datetime
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

import msgspec

from nightrig.agent.matching import Disabled, Patterns
from nightrig.config.yamlfile import Document
from nightrig.judge.baselines.disabled_tests import on_platform, parse_disabled
from nightrig.judge.baselines.failures import FailureText, covers, failures_of, summary
from nightrig.values.attempt import Skips
from nightrig.values.baseline import ANY_FAILURE, Baseline, Conditions, Entry
from nightrig.values.events import Crash
from nightrig.values.job import Axes
from nightrig.values.result import TestResult

NO_REASON = "listed in the baseline"

_JSON_OBJECT = re.compile(rb'[\s\x80-\xff]*\{(?!\s*"?(?:format|known)\b)')
_NAMED_SECRET = re.compile(r"\*\*\*[\w.]+\*\*\*")


def is_disabled_list(data: bytes) -> bool:
    """Says whether the file is one JSON object, and not a YAML baseline that is written in braces."""
    return bool(_JSON_OBJECT.match(data[:4096].replace(b"\0", b"")))


def parse_baseline(data: bytes, origin: str) -> Baseline:
    """Reads a YAML baseline, or a .pytorch-disabled-tests.json."""
    if origin.endswith(".json") or is_disabled_list(data):
        return parse_disabled(data, origin)
    document = Document(data, Baseline, origin)
    baseline = msgspec.convert(document.data, Baseline)
    for index, entry in enumerate(baseline.known):
        for key, message in _mistakes(entry):
            raise document.error(message, "known", index, key)
    return baseline


def _mistakes(entry: Entry) -> Iterator[tuple[str, str]]:
    """Yields each key of the entry that is wrong, and why."""
    if not entry.tests and not entry.disabled:
        yield "tests", "this entry names no test: add `tests`"
    if entry.platforms and entry.tests:
        yield "platforms", "`platforms` goes with `disabled`; for `tests`, use `when`"
    if entry.exact and (entry.skip or entry.disabled):
        yield "exact", "`exact` is for tests that run: remove it from this entry"
    if entry.fails_with and (entry.skip or entry.disabled):
        yield "fails_with", "`fails_with` is for tests that run: remove it from this entry"
    if not all(words.strip() for words in entry.fails_with):
        yield "fails_with", "`fails_with` has an empty value: write the error, or `any`"
    if entry.flaky and (not entry.fails_with or ANY_FAILURE in entry.fails_with):
        yield "flaky", "`flaky` needs the error under `fails_with`, so that it excuses no other failure"
    if not all(entry.when.values()):
        yield "when", "an axis under `when` has no value"
    try:
        entry.expired(datetime.date.min)
    except ValueError:
        yield "expires", f"{entry.expires!r} is not a day: write YYYY-MM-DD"


def holds(when: Conditions, settings: Axes) -> bool:
    """Says whether a job with these settings meets every condition of a `when`."""
    return all(
        axis in settings and any(fits(settings[axis], wanted) for wanted in values)
        for axis, values in when.items()
    )


def fits(value: str, wanted: str) -> bool:
    """Says whether an axis has the wanted value or glob. `nightly` also stands for each dated nightly."""
    is_dated_nightly = wanted == "nightly" and value.startswith("nightly-")
    return value == wanted or fnmatchcase(value, wanted) or is_dated_nightly


def applies(entry: Entry, settings: Axes) -> bool:
    return holds(entry.when, settings) and on_platform(entry.platforms, settings)


def skips_for(baseline: Baseline, settings: Axes, today: datetime.date) -> Skips:
    """Returns the tests that this job must not run, with the reasons."""
    entries = [entry for entry in baseline.known if applies(entry, settings) and not entry.expired(today)]
    return Skips(
        patterns=_reasons_by_test(entry for entry in entries if entry.skip), disabled=_reasons_by_key(entries)
    )


def listed_tests(baseline: Baseline, settings: Axes, today: datetime.date) -> list[str]:
    """Returns the ids and globs of the tests that this job is known to fail."""
    entries = (entry for entry in baseline.known if applies(entry, settings) and not entry.expired(today))
    return [test for entry in entries for test in entry.tests]


def malformed_keys(baseline: Baseline) -> list[str]:
    return list(Disabled(_reasons_by_key(baseline.known)).malformed)


def _reasons_by_test(entries: Iterable[Entry]) -> dict[str, str]:
    return {test: entry.why or NO_REASON for entry in entries for test in entry.tests}


def _reasons_by_key(entries: Iterable[Entry]) -> dict[str, str]:
    return {key: entry.why or NO_REASON for entry in entries for key in entry.disabled}


def spellings(test_id: str) -> tuple[str, ...]:
    """Returns the id, and also as the first release wrote it if it has a secret: `test_login[***]`."""
    return (test_id, _NAMED_SECRET.sub("***", test_id)) if "***" in test_id else (test_id,)


class _Index:
    """Finds the entries that list a test."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_id: dict[str, list[Entry]] = {}
        # A matcher gives one key for a test, so entries that excuse different failures need one each.
        by_failure: dict[object, dict[str, Entry]] = {}
        for entry in entries:
            for key in entry.tests:
                if entry.exact:
                    self._by_id.setdefault(key, []).append(entry)
                else:
                    by_failure.setdefault((entry.outcome, entry.fails_with), {})[key] = entry
        self._matchers = [(Patterns(by_key), by_key) for by_key in by_failure.values()]
        self._any_key = Patterns(key for by_key in by_failure.values() for key in by_key)

    def __bool__(self) -> bool:
        return bool(self._by_id or self._matchers)

    def find(self, test_id: str) -> list[tuple[str, Entry]]:
        """Returns each key that matches with its entry. The closest key comes first."""
        found = [(test_id, entry) for key in spellings(test_id) for entry in self._by_id.get(key, ())]
        if self._any_key.match(test_id):
            wider = [(key, by_key[key]) for keys, by_key in self._matchers if (key := keys.match(test_id))]
            found += sorted(wider, key=lambda match: (match[0] != test_id, -len(match[0])))
        return found


class KnownFailures:
    """The failures that a baseline expects of one job."""

    def __init__(
        self, baseline: Baseline, settings: Axes, today: datetime.date, rerun_disabled: bool
    ) -> None:
        self.rerun_disabled = rerun_disabled
        fitting = [entry for entry in baseline.known if applies(entry, settings)]
        running = [entry for entry in fitting if not entry.expired(today) and not entry.skip]
        self._index = _Index(running)
        self._not_run = _reasons_by_test(entry for entry in running if "not_run" in entry.outcome)
        skips = skips_for(baseline, settings, today) if rerun_disabled else Skips()
        self._skip_reasons = skips.disabled | skips.patterns
        self._skipped, self._disabled = Patterns(skips.patterns), Disabled(skips.disabled)
        self.notes = _notes(baseline, [entry for entry in fitting if entry.expired(today)])

    def __bool__(self) -> bool:
        return bool(self._index or self._skip_reasons)

    def listing(self, test_id: str) -> tuple[str, str]:
        """Returns the id or glob under which the test is listed and its reason, or two empty strings."""
        for key, entry in self._index.find(test_id):
            return key, entry.why or NO_REASON
        key = self._skip_key(test_id)
        return key, self._skip_reasons.get(key, "")

    def is_flaky(self, test_id: str) -> bool:
        """Says whether every entry that lists the test calls it flaky."""
        entries = [entry for _, entry in self._index.find(test_id)]
        return bool(entries) and all(entry.flaky for entry in entries)

    def excuse(self, test: TestResult, crashes: Mapping[str, Crash]) -> str:
        """Returns the baseline's reason if it knows every way in which the test failed, or else nothing."""
        if test.outcome == "not_run":
            return self._not_run.get(test.id, "")
        # A test is often disabled because it crashes or hangs, so any failure of its rerun is expected.
        if key := self._skip_key(test.id):
            return self._skip_reasons[key]
        entries = [entry for _, entry in self._index.find(test.id)]
        if not entries or has_teardown_error(test):
            return ""
        excusing = [_first_covering(entries, failure) for failure in failures_of(test, crashes)]
        if excusing and excusing[0] and all(excusing):
            return excusing[0].why or NO_REASON
        return ""

    def unknown_failures(self, test: TestResult, crashes: Mapping[str, Crash]) -> list[FailureText]:
        """Returns the test's failures that no entry covers."""
        if self._skip_key(test.id):
            return []
        entries = [entry for _, entry in self._index.find(test.id)]
        return [failure for failure in failures_of(test, crashes) if not _first_covering(entries, failure)]

    def was(self, test: TestResult, crashes: Mapping[str, Crash]) -> str:
        """Returns the recorded failure of a test that now fails in another way, or has gained parameters."""
        found = self._index.find(test.id) or self._index.find(test.id.partition("[")[0])
        if found and (unknown := self.unknown_failures(test, crashes)):
            return summary(found[0][1], unknown[0])
        return ""

    def _skip_key(self, test_id: str) -> str:
        return self._skipped.match(test_id) or self._disabled.match(test_id) or ""


def has_teardown_error(test: TestResult) -> bool:
    """Says whether the teardown of any try raised an error. No entry excuses that."""
    return bool(test.teardown) or any(each.teardown for each in test.earlier)


def _first_covering(entries: list[Entry], failure: FailureText) -> Entry | None:
    return next((entry for entry in entries if covers(entry, failure)), None)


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
