"""Reduces a failure's text to a signature: the part that is the same in every test, run and checkout.

Baselines share the helpers from `names_error` on. A change of those changes what a stored baseline excuses,
so what only signatures need belongs in `error_signature` and `normalise`.
"""

import re

from nightrig.judge.wrapped_errors import inner_error, is_wrapper, printed_error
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
_FURTHER_VARIATION = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (
            r"(?i)\b((?:request|trace|correlation|host|amz[ -]cf)[ _-]?id)[\s'\":=>]+[\w=;+/.-]{6,}",
            r"\1 <id>",
        ),
        (r"\b(?:tensor|array)\((?:[^()]|\([^()]*\))*(?:\)|$)", "0"),
        (r"\btorch_\d+_\w+", "torch_<id>"),
        (r"(?<=pid\(s\) )[\d, ]+", "0"),
    ]
]

_ASSERTION = re.compile(r"^>? +(?:.*?[:;] )??((?:self\.)?assert.*?)(?:  #.*)?$", re.MULTILINE)
_SUBTEST_LABEL = re.compile(rf"[\[(].{{0,300}}?[\])] (?={_NAMES_ERROR.pattern})")
# These are the messages of pytest's `assert`, and of unittest's assertEqual, assertTrue and assertIn.
_COMPARES_VALUES = re.compile(
    r"(?:AssertionError: )?assert |AssertionError:?$|AssertionError: \w+s differ: "
    r"|AssertionError: (?:\w+|(?:[-\d'\"\[({]|[\w.]+\().*) "
    r"(?:!=|is not (?:true|false|None)|not found in)(?: |$)"
)
_FORMATTED_MESSAGE = re.compile(r", \(?f['\"].*\w\w.*\{|, \(?f['\"].*\}.*\w\w")
_TEXT_VALUE = re.compile(r"""(?<![\w\]]\[)(?<!\w)(?:'[^']*'|"[^"]*")(?=[\s,:)\]}]|$)""")
_PARITY = re.compile(r"(?:\w+: )?(wrong result|error|unsupported call) (on \S+ in .{1,200}?): (.*)")
_NOT_FINITE = re.compile(r"(?i)\b(?:nan|inf)\b")
# A relative difference says nothing here: it is infinite whenever the expected value is zero.
_NOT_FINITE_DIFFERENCE = re.compile(
    r"(?i)absolute difference[\w ]*: (?:nan|inf)\b|\b(?:nan|inf) location mismatch"
)


def own_error(test: TestResult) -> str:
    """Returns the message of the error that made the test fail, starting with the line that names it.

    That may be the error of a rank or a worker, or the last one that a command printed.
    """
    message = plain_text(test.message).strip()
    if label := _SUBTEST_LABEL.match(message):
        message = message[label.end() :]
    first = message.partition("\n")[0]
    if parity := _PARITY.match(first):
        return first if parity[1] == "wrong result" else message[parity.start(3) :].partition("\ncall: ")[0]
    if inner := _wrapped_error(message, test):
        return inner
    if names_error(first):
        return message
    for text in (message, test.detail, test.output):
        if raised := raised_errors(text):
            return (printed_error(plain_text(text)) if is_wrapper(raised[-1]) else "") or raised[-1]
    return printed_error(plain_text(test.output)) or message


def is_parity_failure(message: str) -> bool:
    """Returns whether the message comes from one of nightrig's own checks of an operator."""
    return bool(_PARITY.match(message))


def _wrapped_error(message: str, test: TestResult) -> str:
    if not is_wrapper(message):
        return ""
    return inner_error(message, plain_text(test.detail), plain_text(test.output))


def error_signature(test: TestResult) -> str:
    """Returns the signature of a test that failed with an error, as opposed to a crash or a time limit."""
    error = own_error(test)
    first, _, rest = error.partition("\n")
    if first.rstrip().endswith(":"):  # NumPy, for one, says what is wrong on the next line.
        first = " ".join([first.rstrip(), *rest.strip().splitlines()[:1]])
    first = first[:_LINE_LIMIT]
    if parity := _PARITY.match(first):
        line = f"{parity[1]} {parity[2]}: {_parity_problem(parity[3])}"
    else:
        line = normalise(_assertion(first, rest, test) or first)
    is_lost = _NOT_FINITE.search(first) and not _NOT_FINITE.search(line)
    return f"{line} (not finite)" if is_lost or _NOT_FINITE_DIFFERENCE.search(rest) else line


def _parity_problem(text: str) -> str:
    """Returns what kind of thing a parity check found wrong, without the figures."""
    if re.search(r"the (?:shape|dtype) is ", text):
        return "shape or dtype"
    return "gradient" if text.startswith("gradient") else "values"


def _assertion(first: str, rest: str, test: TestResult) -> str:
    """Returns the statement of an assertion whose message only shows values. Otherwise returns nothing."""
    compares_values = _COMPARES_VALUES.match(first)
    if not (compares_values or (first.startswith("AssertionError: ") and "\nassert " in f"\n{rest}")):
        return ""
    statement = failed_assertion(test.detail)
    if not compares_values:
        return statement if _FORMATTED_MESSAGE.search(statement) else ""
    return _TEXT_VALUE.sub("<text>", statement or first.replace("AssertionError: assert ", "assert ", 1))


def normalise(line: str) -> str:
    """Returns the start of a line, without anything that differs between runs."""
    line = line[:_LINE_LIMIT]
    for pattern, replacement in _FURTHER_VARIATION:
        line = pattern.sub(replacement, line)
    return without_variation(line)[:_SIGNATURE_LIMIT]


def names_error(line: str) -> bool:
    """Says whether the line starts with the name of an exception, or with a failed assertion."""
    return bool(_NAMES_ERROR.match(line))


def raised_errors(text: str) -> list[str]:
    """Returns the first line of each exception in a traceback or a log."""
    return _RAISED.findall(plain_text(text))


def error_lines(text: str) -> str:
    """Returns the errors in a traceback or a log. Source lines are left out: they could match a rule."""
    return "\n".join(line[:_LINE_LIMIT] for line in _ERROR_LINE.findall(plain_text(text)))


def failed_assertion(traceback: str) -> str:
    """Returns the last `assert` statement in a traceback, or an empty string if it shows none."""
    return "".join(_ASSERTION.findall(plain_text(traceback))[-1:])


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
