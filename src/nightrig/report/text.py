"""Makes a job's text safe to show, and holds the wording that all reports share."""

import re
from collections.abc import Iterator, Mapping

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_UNUSUAL = re.compile(r"[^\t\n -~]+")
_LEADING_COMMAND = re.compile(r"^([^\S\n]*):(?=:)", re.MULTILINE)
_TICKED = re.compile(r"`([^`\n]+)`")
_WORDS = re.compile(r"\S[^\n]*")
_ESCAPE = re.compile(r"\\(?:\\|x[89a-f][0-9a-f]|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")
_NO_MENTIONS = str.maketrans({"@": "(at)", "<": "\u2039", ">": "\u203a"})

OUTCOMES = (
    "crashed",
    "timeout",
    "error",
    "failed",
    "not_run",
    "flaky",
    "xpassed",
    "passed",
    "xfailed",
    "skipped",
)
"""Reports list the outcomes in this order."""


def visible(text: str) -> str:
    """Escapes unprintable characters, such as ESC, NUL and bidirectional marks, so that XML is valid."""
    if text.isprintable():
        return text
    return _UNUSUAL.sub(lambda run: "".join(map(_spelled, run[0])), text)


def _spelled(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def readable(output: str) -> str:
    """Returns a job's output without colours, and with every kind of line end as a newline."""
    return visible(_COLOUR.sub("", output).replace("\r\n", "\n").replace("\r", "\n"))


def plain(text: str) -> str:
    """Returns text that is safe for a terminal and for GitHub's command stream."""
    return disarm(readable(text))


def disarm(text: str) -> str:
    """Breaks up GitHub's workflow commands: `::name::` at the start of a line, and `##[name]` anywhere."""
    return _LEADING_COMMAND.sub(r"\1: ", text).replace("##[", "## [")


def without_mentions(text: str) -> str:
    """Returns text that notifies nobody in a chat or on GitHub. Every service's mention needs `@` or `<`."""
    return text.translate(_NO_MENTIONS)


def label(name: str, limit: int = 400) -> str:
    """Returns a name on one line, of about `limit` characters at most."""
    return visible(clip(name, limit)).replace("\n", r"\n").replace("\t", r"\t")


def decoded_id(test: str) -> str:
    """Returns a test id for a reader: pytest's escapes in its parameters become the characters again.

    Commands, baselines and addresses need the id as it is. An escape of an unprintable character stays.
    """
    if "\\" not in test:
        return test
    name, bracket, parameters = test.partition("[")
    return name + bracket + _ESCAPE.sub(_unescaped, parameters)


def _unescaped(escape: re.Match[str]) -> str:
    character = chr(int(escape[0][2:] or "0", 16))
    return character if character.isprintable() and not character.isascii() else escape[0]


def headline(message: str, limit: int = 240) -> str:
    """Returns the first line of a message that is not empty."""
    found = _WORDS.search(readable(message[: limit + 4096]))
    return label(found[0].rstrip(), limit) if found else ""


def spans(sentence: str) -> Iterator[tuple[str, bool]]:
    """Yields the pieces of a sentence, each with whether it was in backticks."""
    return ((piece, bool(place % 2)) for place, piece in enumerate(_TICKED.split(sentence)))


def clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def ends(text: str, limit: int) -> str:
    """Returns the start and the end of a long text, about `limit` characters together."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} characters left out ...]\n{text[-half:]}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def tally(counts: Mapping[str, int], on_device: int | None = None) -> str:
    """Returns counts in words, such as "1 failed, 27 passed, 8 of them on the device"."""
    parts = []
    for outcome in OUTCOMES:
        if counts.get(outcome):
            parts.append(f"{counts[outcome]:,} {outcome.replace('_', ' ')}")
            if outcome == "passed" and on_device is not None:
                parts.append(f"{on_device:,} of them on the device")
    return ", ".join(parts) or "no tests"


def elapsed(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}m {seconds:02}s" if minutes < 60 else f"{minutes // 60}h {minutes % 60:02}m"
