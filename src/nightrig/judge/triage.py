"""Groups failures by signature, and names each group's cause by rules."""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from nightrig.config.yamlfile import Document
from nightrig.judge.signatures import POISONED_DEVICE, error_lines, headline, normalise
from nightrig.values.events import Crash
from nightrig.values.result import Group, TestResult
from nightrig.values.rules import Rule, Rules

_MESSAGE_LIMIT = 2000
_UNKNOWN = Rule("", "unknown", hint="No rule knows this failure. A rule in triage.yaml can name it.")
_NAN_DIFFERENCE = re.compile(r"difference: (?:nan|inf)\b")


def load_rules(root: Path | None) -> Rules:
    """Returns the rules of `triage.yaml` in the project's folder, followed by the built-in ones."""
    own = root / "triage.yaml" if root else None
    return Rules((_read(own) if own and own.exists() else ()) + _builtin())


@functools.cache
def _builtin() -> tuple[Rule, ...]:
    return _read(Path(__file__).with_name("rules.yaml"))


def _read(path: Path) -> tuple[Rule, ...]:
    document = Document.open(path, Rules)
    rules = msgspec.convert(document.data, Rules).rules
    for index, rule in enumerate(rules):
        for pattern in rule.match:
            try:
                re.compile(pattern)
            except (re.error, RecursionError, OverflowError) as error:
                message = f"{pattern!r} is not a regular expression: {error}"
                raise document.error(message, "rules", index, "match") from None
    return rules


def signature(test: TestResult, crashes: Iterable[Crash]) -> str:
    """Returns a text that is equal for two failures with one cause. No triage rule changes it."""
    return _signature(test, {crash.name: crash for crash in crashes if crash.name == test.crash})


def _crash_of(test: TestResult, crashes: Mapping[str, Crash]) -> Crash | None:
    """Returns the test's crash. A poisoned device does not count, as the test's own error says more."""
    crash = crashes.get(test.crash)
    return crash if crash and crash.cause != POISONED_DEVICE else None


def _signature(test: TestResult, crashes: Mapping[str, Crash]) -> str:
    if (crash := _crash_of(test, crashes)) and crash.signature:
        return crash.signature
    if test.outcome in ("crashed", "timeout", "not_run"):
        first_line = test.message.strip().partition("\n")[0]
        return f"{test.outcome}: {normalise(first_line)}"
    line = normalise(headline(test)) or test.outcome
    # torch.testing uses the same first line for a small error and for a NaN.
    return f"{line} (not finite)" if _NAN_DIFFERENCE.search(test.message, 0, _MESSAGE_LIMIT) else line


def group_failures(tests: Iterable[TestResult], crashes: Sequence[Crash], rules: Rules) -> tuple[Group, ...]:
    """Groups failures by signature. Groups with new failures come first, and then the larger ones."""
    named = {crash.name: crash for crash in crashes}
    alike: dict[str, list[TestResult]] = {}
    for test in tests:
        if test.status in ("new", "known"):
            alike.setdefault(_signature(test, named), []).append(test)
    groups = []
    for key, members in alike.items():
        members.sort(key=lambda test: test.status != "new")
        rule, hint = classify(members[0], named, rules)
        new = sum(test.status == "new" for test in members)
        groups.append(Group(rule.category, tuple(test.id for test in members), key, rule.name, hint, new))
    return tuple(sorted(groups, key=lambda group: (-group.new, -len(group.tests), group.signature)))


def classify(test: TestResult, crashes: Mapping[str, Crash], rules: Rules) -> tuple[Rule, str]:
    """Returns the first rule that matches, and its hint with the fields filled in."""
    crash = _crash_of(test, crashes)
    outcome = "crashed" if crash and test.outcome != "timeout" else test.outcome
    fitting = [rule for rule in rules.rules if outcome in rule.outcome]
    for text in _texts(test, crashes.get(test.crash)):
        for rule in fitting:
            for pattern in rule.match:
                if found := re.search(pattern, text):
                    return rule, _fill(rule.hint, found)
    return _UNKNOWN, _UNKNOWN.hint


def _texts(test: TestResult, crash: Crash | None) -> Iterator[str]:
    """Yields the texts that rules search: first the test's own error, and then what it printed."""
    error = f"{test.outcome}\n{headline(test)[:_MESSAGE_LIMIT]}\n{test.message[:_MESSAGE_LIMIT]}"
    if crash:
        error += f"\n{crash.cause}\n{crash.native_stack[:_MESSAGE_LIMIT]}"
    yield f"{error}\n{error_lines(test.detail)}"
    yield error_lines(test.output)


def _fill(hint: str, found: re.Match[str]) -> str:
    groups = found.groupdict("")
    return re.sub(r"\{(\w+)\}", lambda field: groups.get(field[1], field[0]), hint)
