"""A baseline file with its comments, so that it can be rewritten in one sorted layout.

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

Place = tuple[str, str]
"""Within an entry: a key and, in a list of tests, the test."""


@dataclass
class Remark:
    above: list[str] = field(default_factory=list)
    beside: str = ""


@dataclass
class Draft:
    entry: Entry
    above: list[str] = field(default_factory=list)
    remarks: dict[Place, Remark] = field(default_factory=dict)


@dataclass
class Sheet:
    drafts: list[Draft] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    footer: list[str] = field(default_factory=list)


def read_sheet(data: bytes, origin: str) -> Sheet:
    sheet = Sheet([Draft(entry) for entry in parse_baseline(data, origin).known])
    text = data.decode(yaml.reader.Reader(data).encoding or "utf-8").removeprefix("\ufeff")
    if comments := list(_comments(text)) if "#" in text else []:
        _attach(sheet, comments, list(_places(text)))
    return sheet


def _comments(text: str) -> Iterator[tuple[int, str]]:
    """Each comment with its line: what follows a `#` outside every token."""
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


def _places(text: str) -> Iterator[tuple[int, int, Place]]:
    """In the file's order, each line with its entry's number (-1 outside entries) and its place there."""
    root = yaml.compose(text, Loader=_LOADER)
    for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
        yield key.start_mark.line, -1, ("", "")
        for number, entry in enumerate(_items(value) if key.value == "known" else ()):
            for name, content in entry.value if isinstance(entry, yaml.MappingNode) else ():
                yield name.start_mark.line, number, (name.value, "")
                if name.value in _LISTS:
                    yield from ((t.start_mark.line, number, (name.value, t.value)) for t in _items(content))
                elif isinstance(content, yaml.CollectionNode) and content.value:
                    last = content.value[-1]
                    last = last[0] if isinstance(last, tuple) else last
                    yield last.start_mark.line, number, (name.value, "")


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _attach(sheet: Sheet, comments: list[tuple[int, str]], places: list[tuple[int, int, Place]]) -> None:
    places.sort(key=lambda place: place[0])
    lines = [line for line, _, _ in places]
    for line, comment in comments:
        after = bisect.bisect_right(lines, line)
        beside = after > 0 and lines[after - 1] == line
        if not beside and after == len(places):
            (sheet.footer if places else sheet.header).append(comment)
            continue
        _, number, place = places[after - beside]
        if number < 0:
            sheet.header.append(comment)
        elif not beside and (after == 0 or places[after - 1][1] != number):
            sheet.drafts[number].above.append(comment)
        else:
            remark = sheet.drafts[number].remarks.setdefault(place, Remark())
            if beside and not remark.beside:
                remark.beside = comment
            else:
                remark.above.append(comment)


def write_sheet(sheet: Sheet) -> bytes:
    """Entries are sorted by their first test, and tests by name."""
    drafts = sorted(sheet.drafts, key=lambda draft: min(draft.entry.tests + draft.entry.disabled))
    entries = "\n".join("".join(f"{line}\n" for line in _entry_lines(draft)) for draft in drafts)
    header, footer = ("".join(f"{line}\n" for line in lines) for lines in (sheet.header, sheet.footer))
    return f"{header}format: {FORMAT}\nknown:{'' if drafts else ' []'}\n{entries}{footer}".encode()


def _entry_lines(draft: Draft) -> Iterator[str]:
    values = {key: value for key, value in msgspec.structs.asdict(draft.entry).items() if value}
    yield from (f"  {comment}" for comment in draft.above)
    for (key, _), remark in draft.remarks.items():
        if key not in values:
            yield from (f"  {comment}" for comment in (*remark.above, remark.beside) if comment)
    lead = "  - "
    for key, value in values.items():
        one_a_line = key == "fails_with" and len(value) > 1
        shown = "" if key in _LISTS or one_a_line else f" {_inline(value, flow=False)}"
        yield from _remarked(f"{lead}{key}:{shown}", draft.remarks.get((key, "")))
        lead = "    "
        if one_a_line:
            yield from (f"      - {_inline(words, flow=False)}" for words in value)
        for test in sorted(set(value)) if key in _LISTS else ():
            yield from _remarked(f"      - {_inline(test, flow=False)}", draft.remarks.get((key, test)))


def _remarked(line: str, remark: Remark | None) -> list[str]:
    if remark is None:
        return [line]
    indent = line[: len(line) - len(line.lstrip())]
    return [*(indent + comment for comment in remark.above), f"{line}  {remark.beside}".rstrip()]


def _inline(value: object, flow: bool) -> str:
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
