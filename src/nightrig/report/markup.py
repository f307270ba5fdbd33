"""Any text as GitHub-flavoured Markdown that shows just that text."""

import re
from collections.abc import Sequence

from nightrig.report.text import label, plain, spans

# `@`, `#` and `:` would otherwise notify people, link issues and draw emoji; `.` and `-` can start a list.
_SPECIAL = re.compile(
    r"[\\`*\[\]<>&|~$!#@=+]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^-|(?<=\d)[.)](?= |$)"
)
_TICKS = re.compile(r"`+")


def escape(text: str, limit: int = 400) -> str:
    """For prose and table cells, on one line."""
    return _escaped(_one_line(text, limit))


def prose(text: str, limit: int) -> str:
    """As `escape`, but what stands in backticks is code. Not for a table cell."""
    pieces = spans(_one_line(text, limit))
    return "".join(code(piece) if ticked else _escaped(piece) for piece, ticked in pieces)


def _one_line(text: str, limit: int) -> str:
    return label(" ".join(text[: limit * 2].split()), limit)


def _escaped(line: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", line)


def code(text: str, limit: int = 400) -> str:
    """A code span. Not for a table cell, which `|` ends even here."""
    text = plain(label(text, limit))
    ticks = _fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}" if text.strip() else ""


def block(text: str, language: str = "text") -> str:
    text = plain(text)
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in _TICKS.findall(text))])


def table(header: Sequence[str], rows: Sequence[Sequence[str]], total: int = 0) -> str:
    """The cells are Markdown already. `total` counts the rows before they were cut."""
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) + (f"\n\nAnd {total - len(rows):,} more." if total > len(rows) else "")
