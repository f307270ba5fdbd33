"""Describes a failure in its own words for a baseline, and says whether two descriptions are one failure.

A baseline stores the words and never a signature. Both sides are reduced when they are compared, so a stored
baseline stays valid when the reduction changes. A description is one line that names the error. Further lines
give its cause, the statement that failed, and any NaN or infinity that the first line does not show.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from nightrig.judge.signatures import (
    POISONED_DEVICE,
    failed_assertion,
    names_error,
    plain_text,
    raised_errors,
    without_variation,
)
from nightrig.values.baseline import ANY_FAILURE, Entry
from nightrig.values.events import Crash, Result
from nightrig.values.result import FAILING, Outcome, TestResult

_LINE_LIMIT = 300
_CUT = " [...]"
_CAUSE = "caused by: "
_STATEMENT = "at: "

_CHAINED = re.compile(
    r"^(?:The above exception was the direct cause|During handling of the above)", re.MULTILINE
)
_ONLY_VALUES = re.compile(r"(?:AssertionError: )?assert |AssertionError(?::?$|: \w+ is not (?:true|false)$)")
# torch, NumPy and unittest use these words for every comparison, so they do not say which one failed.
_STANDARD_WORDS = re.compile(
    r"AssertionError: (?:(?:Tensor-likes|Scalars|Arrays|Items) are not |Not equal to tolerance"
    r"|[^:]* (?:!=|not less than|not greater than) [^:]*$)"
)
_COMPARISON = re.compile(r"^(>?) +([\w.]*assert\w*\(.*?)(?:  #.*)?$", re.MULTILINE)
_INDENTATION = re.compile(r"^[ |]+", re.MULTILINE)
_MEMBER_OF_GROUP = re.compile(r"^ +\| (\S.*)", re.MULTILINE)
_CUT_LINES = re.compile(r".*\n\[\.\.\. .* left out \.\.\.\]\n.*")
_IN_ALL = re.compile(r"^(\d+) failures in all\Z", re.MULTILINE)
_FAILED_CHECKS = re.compile(r"^Failed Checks: (\d{1,9})$", re.MULTILINE)
_FURTHER_FAILURES = re.compile(r"\(and (\d+) more\)$")
_RUNNERS_COUNT = re.compile(
    r"(?:[:=,] (?=\d+ (?:failed|errors?|FAILED)\b)|(?<!expected )\b(?:failures|errors)=)(\d+)"
)
_JUNIT_FILES = re.compile(r"in its (\d+) JUnit file")
_EXPLAINED_BY_CASES = re.compile(r"exit \d+, with failed cases")
# A relative difference is infinite whenever the expected value is zero.
_NOT_FINITE = re.compile(r"\bnan\b|(?<!relative difference: )(?<!violations: )\binf\b", re.IGNORECASE)

_ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{5,}\b")
_EXIT_STATUS = re.compile(r"\bexit (?=\d)")
# pytest and unittest cut long values at places that vary. The place of a NaN within a list varies too.
_ABBREVIATED_OR_LISTED = re.compile(r"[\w.+-]*(?:\.\.\.|\[\d+ chars\])\S*|(?<=[\[ ])-?(?:nan|inf)(?=[,\]])")
_NUMBERS = re.compile(r"[\s,\[(]*<n>(?:[\s,.\[\]()±]*<n>)*[\s,.\])]*")


class FailureText(NamedTuple):
    """One way in which a test failed. Each try has one, and so has each failed subtest."""

    outcome: Outcome
    words: str

    def is_like(self, other: "FailureText") -> bool:
        """Says whether a record of either failure would match the other."""
        return matches(self.words, other.words) and matches(other.words, self.words)


def failures_of(test: TestResult, crashes: Mapping[str, Crash]) -> list[FailureText]:
    """Returns each distinct way in which the test's tries failed, starting with the last try."""
    tries: tuple[TestResult | Result, ...] = (test, *reversed(test.earlier))
    failures = (
        FailureText(each.outcome, words)
        for each in tries
        if each.outcome in FAILING and each.outcome != "not_run"
        for words in _describe(each, crashes.get(each.crash))
    )
    return distinct(failures)


def distinct(failures: Iterable[FailureText]) -> list[FailureText]:
    """Returns the first example of each failure."""
    examples: dict[object, FailureText] = {}
    for failure in failures:
        lines = _compared_lines(failure.words)
        key = (failure.outcome, *map(_reduce, lines), _not_finite(failure.words), _extent(lines[0]))
        examples.setdefault(key, failure)
    return list(examples.values())


def covers(entry: Entry, failure: FailureText) -> bool:
    """Says whether the entry excuses this failure of a test that it lists."""
    if failure.outcome not in ("failed", "error", *entry.outcome):
        return False
    if not entry.fails_with or ANY_FAILURE in entry.fails_with:
        return True
    return failure.words in entry.fails_with or any(matches(each, failure.words) for each in entry.fails_with)


def matches(recorded: str, current: str) -> bool:
    """Says whether the current failure is the recorded one, apart from values that vary from run to run.

    The record may leave out the cause and the statement, as one that was written by hand does.
    """
    if _not_finite(recorded) != _not_finite(current):
        return False
    error, *details = _compared_lines(recorded)
    current_error, *current_details = _compared_lines(current)
    before, now = _extent(error), _extent(current_error)
    if not error.endswith(_CUT) and (now.failures > before.failures or now.files < before.files):
        return False
    return _same_line(error, current_error) and all(
        any(_same_line(detail, other) for other in current_details) for detail in details
    )


class _Extent(NamedTuple):
    """How much a failure covers. These are the only numbers in a description that are compared."""

    failures: int
    files: int


def _extent(error: str) -> _Extent:
    """Reads how many failures a runner counted, and how many JUnit files a command wrote."""
    counts = [*_IN_ALL.findall(error), *_FURTHER_FAILURES.findall(error)]
    files = []
    if _EXIT_STATUS.match(error):
        counts += _RUNNERS_COUNT.findall(error)
        files = _JUNIT_FILES.findall(error)
    return _Extent(*(sum(int(number[:18]) for number in numbers) for numbers in (counts, files)))


def summary(entry: Entry, now: FailureText) -> str:
    """Returns what the entry recorded as one line, for "was X, now Y"."""
    if not entry.fails_with or ANY_FAILURE in entry.fails_with:
        return " or ".join(dict.fromkeys(("failed", *entry.outcome)))
    words = entry.fails_with[0]
    line = "; ".join(words.strip().splitlines())
    if gained := _not_finite(now.words) - _not_finite(words):
        line += f" (without {' or '.join(sorted(gained))})"
    return line if line.startswith(("crashed: ", "timeout")) else f"failed: {line}"


def _describe(result: TestResult | Result, crash: Crash | None) -> Iterator[str]:
    message = plain_text(result.message).strip()
    if result.outcome == "timeout":
        yield "timeout"
    elif result.outcome == "crashed":
        yield f"crashed: {crash.cause if crash else _first_line(message)}"
    else:
        if total := _IN_ALL.search(message):
            # The middle of this long list is lost, so only the kinds of error and their number are compared.
            whole = _CUT_LINES.sub("", message[: total.start()]).strip()
            for each in _subtest_messages(whole) or [whole]:
                yield _words(each.removeprefix(_subtest_label(each)), [])
            yield total[0]
        elif subtests := _subtest_messages(message):
            yield from (_words(each, []) for each in subtests)
        else:
            yield _words(message, _details(_first_line(message), result))
        # pytest-check and doctest go on after a failure, and their message shows only the first.
        checks = _FAILED_CHECKS.search(plain_text(result.detail))
        if (count := int(checks[1]) if checks else message.count("\nFailed example:\n")) > 1:
            yield f"{count} failures in all"
        if crash and crash.cause != POISONED_DEVICE:
            yield f"a child process crashed: {crash.cause}"


def _subtest_messages(message: str) -> list[str]:
    """Splits a message where each failed subtest starts. Returns nothing if no subtest failed."""
    lines = message.split("\n")
    if not any(map(_subtest_label, lines)):
        return []
    messages = lines[:1]
    for line in lines[1:]:
        # A test can also fail outside its subtests. That error has no label.
        if _subtest_label(line) or names_error(line):
            messages.append(line)
        else:
            messages[-1] += f"\n{line}"
    return messages


def _subtest_label(line: str) -> str:
    """Returns the `[label] ` or `(label) ` that stands before a subtest's error, if the line has one."""
    if line.startswith(("[", "(")):
        for end in re.finditer(r"[\])] ", line[:_LINE_LIMIT]):
            if names_error(line[end.end() :]):
                return line[: end.end()]
    return ""


def _details(error: str, result: TestResult | Result) -> list[str]:
    """Returns the lines that say what an error's own message leaves open."""
    lines = []
    if not names_error(error) and not _EXPLAINED_BY_CASES.match(error):
        printed = raised_errors(result.detail or result.output)[-1:]
        lines += [_CAUSE + each for each in printed if each.strip() not in error]
    elif _CHAINED.search(result.detail):
        lines += [_CAUSE + each for each in raised_errors(result.detail)[:1]]
    lines += [_CAUSE + each for each in _inner_errors(error, result) if _CAUSE + each not in lines]
    if _ONLY_VALUES.match(error):
        lines += [_STATEMENT + statement] if (statement := failed_assertion(result.detail)) else []
    elif _STANDARD_WORDS.match(error):
        # The first call is the test's own, and later ones are the library's. pytest may mark it with `>`.
        calls = _COMPARISON.findall(plain_text(result.detail))
        lines += [_STATEMENT + call for _, call in ([each for each in calls if each[0]] or calls)[:1]]
    return lines


def _inner_errors(error: str, result: TestResult | Result) -> list[str]:
    """Returns the errors that this one only passes on: those of a group, a worker or a child process."""
    if "ExceptionGroup" in error:
        members = raised_errors("\n".join(_MEMBER_OF_GROUP.findall(plain_text(result.detail))))
        return list(dict.fromkeys(members))
    if "returned non-zero exit status" in result.message:
        return raised_errors(result.output)[-1:]
    quoted = _INDENTATION.sub("", plain_text(result.message).strip().partition("\n")[2])
    return [each for each in raised_errors(quoted)[-1:] if each.strip() not in error]


def _words(message: str, details: list[str]) -> str:
    error = _first_line(message)
    if error in ("", ANY_FAILURE):
        error = f"failed with the message '{error}'"
    lines = [error, *map(_shorten, details)]
    shown = set(_not_finite("\n".join(lines)))
    for found in _NOT_FINITE.finditer(message):
        if found[0].lower() not in shown:
            shown.add(found[0].lower())
            start = max(message.rfind("\n", 0, found.start()) + 1, found.start() - _LINE_LIMIT // 3)
            lines.append(_shorten(message[start:].partition("\n")[0]))
    return "\n".join(lines)


def _first_line(message: str) -> str:
    """Returns the first line, joined with the next after a colon (NumPy) or a comma (a wrapped tensor)."""
    first, _, rest = message.replace(",\n", ", ").partition("\n")
    if first.rstrip().endswith(":"):
        first += " " + rest.strip().partition("\n")[0]
    return _shorten(first)


def _shorten(line: str) -> str:
    line = " ".join(line.split())
    if len(line) <= _LINE_LIMIT:
        return line
    space = line.rfind(" ", _LINE_LIMIT // 2, _LINE_LIMIT)
    return line[: space if space > 0 else _LINE_LIMIT] + _CUT


def _compared_lines(words: str) -> list[str]:
    error, *rest = (line.strip() for line in words.strip().split("\n"))
    return [error, *(line for line in rest if line.startswith((_CAUSE, _STATEMENT)))]


@functools.lru_cache(maxsize=1 << 14)
def _not_finite(words: str) -> frozenset[str]:
    """Returns which of "nan" and "inf" the failure mentions."""
    lines = (line for line in words.split("\n") if not line.startswith(_STATEMENT))
    return frozenset(found.lower() for line in lines for found in _NOT_FINITE.findall(line))


def _same_line(one: str, other: str) -> bool:
    """Compares two lines. A line that was cut only has to be the start of the other."""
    first, second = _reduce(one), _reduce(other)
    return (
        first == second
        or (one.endswith(_CUT) and second.startswith(first))
        or (other.endswith(_CUT) and first.startswith(second))
    )


@functools.lru_cache(maxsize=1 << 14)
def _reduce(line: str) -> str:
    """Removes what varies between runs. A subtest's label and an exit status keep their numbers."""
    line = line.removesuffix(_CUT)[: 2 * _LINE_LIMIT]
    label = _subtest_label(line)
    # pytest names the exception before `assert` only if the explanation happens to hold a quote.
    error = line.removeprefix(label).replace("AssertionError: assert ", "assert ", 1)
    error = _EXIT_STATUS.sub("exit status ", error)
    error = without_variation(_ABBREVIATED_OR_LISTED.sub("0", error))
    return _ADDRESS.sub("", label) + _NUMBERS.sub(" <n> ", error).strip()
