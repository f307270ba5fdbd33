"""Groups failures by signature, and names each group's cause by rules."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from nightrig.config.yamlfile import Document
from nightrig.judge.signatures import (
    POISONED_DEVICE,
    error_lines,
    error_signature,
    is_parity_failure,
    normalise,
    own_error,
    raised_errors,
)
from nightrig.judge.wrapped_errors import is_wrapper
from nightrig.values.events import Crash
from nightrig.values.result import Group, TestResult
from nightrig.values.rules import Rule, Rules

_MESSAGE_LIMIT = 2000
_UNKNOWN = Rule("", "unknown", hint="No rule knows this failure. A rule in triage.yaml can name it.")
_NUMBER = re.compile(r"\b\d+\b")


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


def cause_id(signature: str) -> str:
    """Returns the id of the cause that has this signature. Links hold it, so it must never change."""
    return hashlib.sha256(signature.encode(errors="replace")).hexdigest()[:10]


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
    return error_signature(test) or test.outcome


def group_failures(tests: Iterable[TestResult], crashes: Sequence[Crash], rules: Rules) -> tuple[Group, ...]:
    """Groups the failures that have one signature and one cause.

    Groups with new failures come first, and then the larger ones.
    """
    named = {crash.name: crash for crash in crashes}
    causes: dict[tuple[str, ...], tuple[Rule, str]] = {}
    alike: dict[tuple[str, Rule, str], list[TestResult]] = {}
    for test in tests:
        if test.status in ("new", "known"):
            key, texts = _signature(test, named), tuple(_texts(test, named.get(test.crash)))
            outcome = _outcome_for_rules(test, named)
            # Trying every rule is slow, so it is done once for failures that differ only in numbers.
            wording = (key, outcome, *(_NUMBER.sub("0", text) for text in texts))
            if wording not in causes:
                causes[wording] = _first_match(outcome, texts, rules)
            alike.setdefault((key, *causes[wording]), []).append(test)
    groups = []
    for (key, rule, hint), members in alike.items():
        members.sort(key=lambda test: test.status != "new")
        new = sum(test.status == "new" for test in members)
        ids = tuple(test.id for test in members)
        groups.append(Group(rule.category, ids, key, rule.name, hint, new, id=cause_id(key)))
    return tuple(sorted(groups, key=lambda group: (-group.new, -len(group.tests), group.signature)))


def classify(test: TestResult, crashes: Mapping[str, Crash], rules: Rules) -> tuple[Rule, str]:
    """Returns the first rule that matches, and its hint with the fields filled in."""
    return _first_match(_outcome_for_rules(test, crashes), _texts(test, crashes.get(test.crash)), rules)


def _outcome_for_rules(test: TestResult, crashes: Mapping[str, Crash]) -> str:
    return "crashed" if _crash_of(test, crashes) and test.outcome != "timeout" else test.outcome


def _first_match(outcome: str, texts: Iterable[str], rules: Rules) -> tuple[Rule, str]:
    fitting = [rule for rule in rules.rules if outcome in rule.outcome]
    for text in texts:
        for rule in fitting:
            for pattern in rule.match:
                if found := re.search(pattern, text):
                    return rule, _fill(rule.hint, found)
    return _UNKNOWN, _UNKNOWN.hint


def _texts(test: TestResult, crash: Crash | None) -> Iterator[str]:
    """Yields the texts that rules search: first the test's own error, and then what it printed."""
    error, message = own_error(test), test.message
    if is_parity_failure(message) or (is_wrapper(message) and not message.startswith(error)):
        # The message quotes the call's inputs or a traceback's source lines, which could match a rule.
        context = [message.partition("\n")[0], *raised_errors(message)]
    else:
        context = [message, error_lines(test.detail)]
    parts = [test.outcome, error[:_MESSAGE_LIMIT], context[0][:_MESSAGE_LIMIT], *context[1:]]
    if crash:
        parts += [crash.cause, crash.native_stack[:_MESSAGE_LIMIT]]
    yield "\n".join(dict.fromkeys(parts))
    yield error_lines(test.output)


def _fill(hint: str, found: re.Match[str]) -> str:
    groups = found.groupdict("")
    return re.sub(r"\{(\w+)\}", lambda field: groups.get(field[1], field[0]), hint)
