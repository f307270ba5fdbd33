"""Turns any text into GitHub-flavoured Markdown that shows exactly that text."""

import re
from collections.abc import Sequence

from nightrig.report.text import label, plain, spans

# `@`, `#` and `:` would otherwise notify people, link issues and draw emoji; `.` and `-` can start a list.
_SPECIAL = re.compile(
    r"[\\`*\[\]<>&|~$!#@=+]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^-|(?<=\d)[.)](?= |$)"
)
_TICKS = re.compile(r"`+")


def escape(text: str, limit: int = 400) -> str:
    """Returns the text escaped and on one line, for a sentence or a table cell."""
    return _escaped(_one_line(text, limit))


def prose(text: str, limit: int) -> str:
    """Escapes like `escape`, but keeps the parts in backticks as code. Do not use it in a table cell."""
    pieces = spans(_one_line(text, limit))
    return "".join(code(piece) if ticked else _escaped(piece) for piece, ticked in pieces)


def _one_line(text: str, limit: int) -> str:
    return label(" ".join(text[: limit * 2].split()), limit)


def _escaped(line: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", line)


def code(text: str, limit: int = 400) -> str:
    """Returns a code span. Do not use it in a table cell, where `|` ends the cell even inside code."""
    text = plain(label(text, limit))
    ticks = _fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}" if text.strip() else ""


def block(text: str, language: str = "text") -> str:
    """Returns a fenced code block."""
    text = plain(text)
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in _TICKS.findall(text))])


def table(header: Sequence[str], rows: Sequence[Sequence[str]], total: int = 0) -> str:
    """Returns a table of cells that are already Markdown. `total` is the row count before any cut."""
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) + (f"\n\nAnd {total - len(rows):,} more." if total > len(rows) else "")
