"""Reads a baseline together with its comments, and writes it back in one sorted layout.

A comment belongs to the entry, key or test on its line, or else to the next one, and moves or goes with it.
"""

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import yaml

from nightrig.judge.baselines.reading import parse_baseline
from nightrig.values.base import FORMAT
from nightrig.values.baseline import Entry

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_LINE_END = re.compile("\r\n|[\r\n\x85\u2028\u2029]")
_PLAIN = re.compile(r"(?!null$|Null$|NULL$)(?!.*(?:: | #|[: ]$))[A-Za-z0-9_./][ -~]*")
_LISTS = ("tests", "disabled")

Position = tuple[str, str]
"""A line within an entry: its key, and its test if the line is in a list of tests."""


@dataclass
class Comments:
    above: list[str] = field(default_factory=list)
    beside: str = ""


@dataclass
class CommentedEntry:
    """An entry with the comments above it, and the comments on its lines."""

    entry: Entry
    above: list[str] = field(default_factory=list)
    comments: dict[Position, Comments] = field(default_factory=dict)


@dataclass
class CommentedBaseline:
    entries: list[CommentedEntry] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    footer: list[str] = field(default_factory=list)


def read_commented(data: bytes, origin: str) -> CommentedBaseline:
    file = CommentedBaseline([CommentedEntry(entry) for entry in parse_baseline(data, origin).known])
    text = data.decode(yaml.reader.Reader(data).encoding or "utf-8").removeprefix("\ufeff")
    if "#" in text and (comments := list(_comments(text))):
        _attach(file, comments, list(_positions(text)))
    return file


def _comments(text: str) -> Iterator[tuple[int, str]]:
    """Yields each comment with its line number. A comment starts at a `#` that is outside every token."""
    lines = _LINE_END.split(text)
    taken = [0] * (len(lines) + 1)
    for token in yaml.scan(text, Loader=_LOADER):
        start, end = token.start_mark, token.end_mark
        for number in range(start.line, end.line):
            taken[number] = len(lines[number])
        if (start.line, start.column) != (end.line, end.column):
            taken[end.line] = end.column
    for number, line in enumerate(lines):
        if (start := line.find("#", taken[number])) >= 0:
            yield number, line[start:].rstrip()


def _positions(text: str) -> Iterator[tuple[int, int, Position]]:
    """Yields the line number of each key and test, its entry's index (-1 for none), and its position."""
    root = yaml.compose(text, Loader=_LOADER)
    for key, value in _pairs(root):
        yield key.start_mark.line, -1, ("", "")
        if key.value != "known":
            continue
        for number, entry in enumerate(_items(value)):
            for name, content in _pairs(entry):
                yield name.start_mark.line, number, (name.value, "")
                if name.value in _LISTS:
                    yield from ((t.start_mark.line, number, (name.value, t.value)) for t in _items(content))
                elif isinstance(content, yaml.CollectionNode) and content.value:
                    last = content.value[-1]
                    last = last[0] if isinstance(last, tuple) else last
                    yield last.start_mark.line, number, (name.value, "")


def _pairs(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    return node.value if isinstance(node, yaml.MappingNode) else []


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _attach(
    file: CommentedBaseline, comments: list[tuple[int, str]], positions: list[tuple[int, int, Position]]
) -> None:
    """Gives each comment to the entry, key or test that it belongs to."""
    positions.sort(key=lambda position: position[0])
    lines = [line for line, _, _ in positions]
    for line, comment in comments:
        after = bisect.bisect_right(lines, line)
        beside = after > 0 and lines[after - 1] == line
        if not beside and after == len(positions):
            (file.footer if positions else file.header).append(comment)
            continue
        _, number, position = positions[after - 1 if beside else after]
        if number < 0:
            file.header.append(comment)
        elif not beside and (after == 0 or positions[after - 1][1] != number):
            file.entries[number].above.append(comment)
        else:
            attached = file.entries[number].comments.setdefault(position, Comments())
            if beside and not attached.beside:
                attached.beside = comment
            else:
                attached.above.append(comment)


def write_commented(file: CommentedBaseline) -> bytes:
    """Returns the file's content. Entries are sorted by their first test, and tests by name."""
    entries = sorted(file.entries, key=lambda each: min(each.entry.tests + each.entry.disabled))
    lines = [*file.header, f"format: {FORMAT}", "known:" if entries else "known: []"]
    if entries:
        lines.append("\n\n".join("\n".join(_entry_lines(commented)) for commented in entries))
    return "\n".join([*lines, *file.footer, ""]).encode()


def _entry_lines(commented: CommentedEntry) -> Iterator[str]:
    values = {key: value for key, value in msgspec.structs.asdict(commented.entry).items() if value}
    yield from (f"  {comment}" for comment in commented.above)
    for (key, _), attached in commented.comments.items():
        if key not in values:
            yield from (f"  {comment}" for comment in (*attached.above, attached.beside) if comment)
    lead = "  - "
    for key, value in values.items():
        one_a_line = key in _LISTS or (key == "fails_with" and len(value) > 1)
        shown = "" if one_a_line else f" {_inline(value, flow=False)}"
        yield from _with_comments(f"{lead}{key}:{shown}", commented.comments.get((key, "")))
        lead = "    "
        items = sorted(set(value)) if key in _LISTS else value
        if one_a_line:
            for item in items:
                line = f"      - {_inline(item, flow=False)}"
                yield from _with_comments(line, commented.comments.get((key, item)))


def _with_comments(line: str, attached: Comments | None) -> list[str]:
    if attached is None:
        return [line]
    indent = line[: len(line) - len(line.lstrip())]
    return [*(indent + comment for comment in attached.above), f"{line}  {attached.beside}".rstrip()]


def _inline(value: object, flow: bool) -> str:
    """Returns the value as one line of YAML, quoted only if needed. `flow` is true inside brackets."""
    match value:
        case dict():
            return "{" + ", ".join(f"{_inline(k, True)}: {_inline(v, True)}" for k, v in value.items()) + "}"
        case [only]:
            return _inline(only, flow)
        case [*several]:
            return "[" + ", ".join(_inline(item, True) for item in several) + "]"
        case True:
            return "true"
        case str() if _PLAIN.fullmatch(value) and not (flow and set(value) & set(",[]{}:?")):
            return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=1 << 30).rstrip("\n")
