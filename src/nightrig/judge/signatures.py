"""Reduces a failure's text to a signature: the part that is the same in every test, run and checkout."""

import re

from nightrig.values.result import TestResult

POISONED_DEVICE = "poisoned device"
"""The `Crash.cause` of a test that failed in the ordinary way, and left the device unusable."""

_TEXT_LIMIT = 20_000
_LINE_LIMIT = 500
_SIGNATURE_LIMIT = 200

_EXCEPTION = r"[A-Za-z_][\w.]{0,200}?(?:(?<=Error)|(?<=Exception)|(?<=Failure)|(?<=error))(?::|$)"
_NAMES_ERROR = re.compile(rf"{_EXCEPTION}|assert |Failed: ")
_RAISED = re.compile(rf"^(?:E +)?({_EXCEPTION}.*)", re.MULTILINE)
_ERROR_LINE = re.compile(rf"^(?:E +|(?=\[ERROR\]|{_EXCEPTION}))(.*)", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_NUMBER = r"(?<![\w.])[-+]?\d+(?:\.\d*)*(?:e[-+]?\d+)?"

_VARIATION = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\b([a-z][a-z0-9+]*://[^/\s'\"]*)[^\s'\"]*", r"\1"),
        (r"(?<![\w/:.~@+-])(?:[\w.~@+-]*/)+(?=lib[\w.+-]*\.so)", ""),
        (r"(?<![\w/:.~@+-])(?:[\w.~@+-]*/)+[\w.~@+=-]+", "<path>"),
        (r"\d{4}-\d\d-\d\d[-T ]\d\d:\d\d:\d\d[\d.]*", "<time>"),
        (r"\b0x[0-9a-fA-F]{5,}\b|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "<hex>"),
        (r"(?<![\w.])(?=\d*[a-f])[0-9a-f]{12,}\b", "<hex>"),
        (r"\btmp[a-z0-9_]{8}\b", "<tmp>"),
        # Error codes are wrapped in underscores for a moment, so that they are not replaced as numbers.
        (r"\b(code|code is|code:|Errno|signal|status|ret is) (-?\d+)", r"\1 _\2_"),
        (rf"(?<!_-){_NUMBER}", "<n>"),
        (r" _(-?\d+)_", r" \1"),
        (r"<n> ?(?:[KMGT]i?B|bytes)\b", "<size>"),
        (r"[\[(][\[(\s]*<n>(?:[\[\]\s,.]*<n>)*[\s,.]*[\])]+", "[<n>]"),
        (r"[\s\x00-\x1f]+", " "),
    ]
]


def headline(test: TestResult) -> str:
    """Returns the line that names the error: the message's first, or else the last exception printed."""
    first = plain_text(test.message).strip().partition("\n")[0]
    if names_error(first):
        return first
    for text in (test.message, test.detail, test.output):
        if raised := raised_errors(text):
            return raised[-1]
    return first


def names_error(line: str) -> bool:
    """Says whether the line starts with the name of an exception, or with a failed assertion."""
    return bool(_NAMES_ERROR.match(line))


def raised_errors(text: str) -> list[str]:
    """Returns the first line of each exception in a traceback or a log."""
    return _RAISED.findall(plain_text(text))


def error_lines(text: str) -> str:
    """Returns the errors in a traceback or a log. Source lines are left out: they could match a rule."""
    return "\n".join(line[:_LINE_LIMIT] for line in _ERROR_LINE.findall(plain_text(text)))


def normalise(line: str) -> str:
    return without_variation(line[:_LINE_LIMIT])[:_SIGNATURE_LIMIT]


def without_variation(line: str) -> str:
    """Replaces the paths, numbers, addresses, sizes and times in a line."""
    for pattern, replacement in _VARIATION:
        line = pattern.sub(replacement, line)
    return line.strip()


def plain_text(text: str) -> str:
    """Returns the text without colour codes. Of a very long text it returns only the start and the end."""
    if len(text) > _TEXT_LIMIT:
        text = f"{text[: _TEXT_LIMIT // 2]}\n{text[-_TEXT_LIMIT // 2 :]}"
    return _COLOUR.sub("", text).replace("\r", "")
