"""Reads YAML as the type that is wanted, so that `3.10` and `no` stay text wherever text is meant."""

import datetime
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import inspect
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from nightrig.errors import ConfigError, suggest
from nightrig.values.base import FORMAT

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SECONDS = {
    name: seconds
    for names, seconds in (
        (("", "s", "sec", "secs", "second", "seconds"), 1),
        (("m", "min", "mins", "minute", "minutes"), 60),
        (("h", "hr", "hour", "hours"), 3600),
        (("d", "day", "days"), 86400),
    )
    for name in names
}
_AMOUNT = re.compile(r"(\d{1,15}(?:\.\d+)?) *([a-z]*) *")


def read_seconds(text: str) -> float:
    """Reads a duration such as `90`, `5m`, `1.5h` or `1h 30m`."""
    parts = _AMOUNT.findall(text.lower())
    units = [unit for _, unit in parts]
    bare_among_others = "" in units and len(parts) > 1
    if not parts or _AMOUNT.sub("", text.lower()) or bare_among_others or set(units) - set(_SECONDS):
        raise ValueError(f"{text!r} is not a duration: write 5s, 5m, 2h or a number of seconds")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def _read_bytes(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])i?)?b?", text.lower())):
        raise ValueError(f"{text!r} is not a size: write 512m, 2g or a number of bytes")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _read_scalar(text: str, kind: inspect.Type, unit: str) -> object:
    """Converts a scalar's text to its key's type. Raises ValueError with the fix."""
    if "\0" in text:
        raise ValueError("remove the NUL character")
    if isinstance(kind, inspect.StrType):
        if len(text) < (kind.min_length or 0) or not re.search(kind.pattern or "", text):
            raise ValueError(f"{text!r} is not allowed here")
        return text
    text = text.strip()
    match kind:
        case inspect.BoolType():
            if text.lower() not in _BOOLEANS:
                raise ValueError(f"{text!r} is neither true nor false")
            return _BOOLEANS[text.lower()]
        case inspect.LiteralType():
            choices = {str(value): value for value in kind.values}
            if text not in choices:
                raise ValueError(f"{text!r} is not known; {suggest(text, filter(None, choices))}")
            return choices[text]
        case inspect.DateType():
            try:
                return msgspec.convert(text, datetime.date)
            except msgspec.ValidationError:
                raise ValueError(f"{text!r} is not a date: write it as YYYY-MM-DD") from None
        case inspect.IntType() | inspect.FloatType():
            return _within(_read_number(text, unit, whole=isinstance(kind, inspect.IntType)), kind)
    raise TypeError(f"no YAML form for {kind}")


def _read_number(text: str, unit: str, whole: bool) -> float:
    if unit:
        return read_seconds(text) if unit == "seconds" else _read_bytes(text)
    if not re.fullmatch(r"[-+]?\d[\d_]{0,17}(?<!_)" + ("" if whole else r"(\.\d+)?"), text):
        wanted = "a whole number" if whole else "a number"
        raise ValueError(f"{text!r} is not {wanted}: write plain digits")
    return int(text) if whole else float(text)


def _within(number: float, kind: inspect.IntType | inspect.FloatType) -> float:
    if kind.gt is not None and number <= kind.gt:
        raise ValueError(f"it must be more than {kind.gt:g}")
    if kind.ge is not None and number < kind.ge:
        raise ValueError(f"it must be at least {kind.ge:g}")
    if kind.le is not None and number > kind.le:
        raise ValueError(f"it must be at most {kind.le:g}")
    return number


T = TypeVar("T")

MAX_BYTES = 16 << 20
MAX_DEPTH = 32
MAX_ALIASED = 200_000
"""Aliases may add this many values to those that are written out."""

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("null", "Null", "NULL", "~")
_PASTED = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break space with a plain one",
    "```": "remove the ``` lines of the Markdown block",
}


def load_yaml(path: Path, kind: type[T]) -> T:
    return msgspec.convert(Document.open(path, kind).data, kind)


class Document:
    """Holds a checked YAML file. `data` has plain values, and only the keys that the file sets."""

    def __init__(self, text: bytes, kind: type, origin: str) -> None:
        self.origin = origin
        if len(text) > MAX_BYTES:
            raise ConfigError(f"{origin}: the file is over {MAX_BYTES >> 20} MiB: split it")
        try:
            self._budget = self._measure(text) + MAX_ALIASED
            self._root: Node | None = yaml.compose(text, Loader=_LOADER)
        except yaml.YAMLError as error:
            raise ConfigError(_syntax_message(error, text, origin)) from None
        empty = ScalarNode("", "", yaml.Mark(origin, 0, 0, 0, None, 0))
        self.data: Any = self._read(self._root or empty, inspect.type_info(kind), "the file")

    @classmethod
    def open(cls, path: Path, kind: type) -> "Document":
        try:
            with path.open("rb") as file:
                return cls(file.read(MAX_BYTES + 1), kind, _shown(path))
        except OSError as error:
            raise ConfigError(f"{_shown(path)}: {error.strerror}") from None

    def error(self, message: str, *path: str | int) -> ConfigError:
        return ConfigError(f"{self.where(*path)}: {message}")

    def where(self, *path: str | int) -> str:
        """Returns `file:line` of a path of keys, or of its longest part that the file has."""
        node = place = self._root
        for step in path:
            if isinstance(node, MappingNode) and step in (pairs := self._pairs(node)):
                place, node = pairs[str(step)]
            elif isinstance(node, SequenceNode) and isinstance(step, int) and step < len(node.value):
                place = node = node.value[step]
        return self._line(place)

    def _line(self, node: Node | yaml.Event | None) -> str:
        return f"{self.origin}:{node.start_mark.line + 1 if node and node.start_mark else 1}"

    def _error(self, node: Node | yaml.Event, message: str) -> ConfigError:
        return ConfigError(f"{self._line(node)}: {message}")

    def _measure(self, text: bytes) -> int:
        """Counts the values, and refuses deep nesting before PyYAML recurses into it."""
        count = depth = 0
        for event in yaml.parse(text, Loader=_LOADER):
            count += 1
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
                if depth > MAX_DEPTH:
                    raise self._error(event, f"nested over {MAX_DEPTH} deep: look for an unclosed bracket")
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
        return count

    def _spend(self, node: Node, values: int = 1) -> None:
        self._budget -= values
        if self._budget < 0:
            raise self._error(node, f"aliases expand to over {MAX_ALIASED:,} values: write fewer of them")

    def _pairs(self, node: MappingNode, depth: int = 0) -> dict[str, tuple[Node, Node]]:
        """Returns a mapping's keys and values, with `<<` merged in."""
        if depth > MAX_DEPTH:
            raise self._error(node, f"`<<` is nested over {MAX_DEPTH} deep, or merges a mapping into itself")
        own: dict[str, tuple[Node, Node]] = {}
        merged: dict[str, tuple[Node, Node]] = {}
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise self._error(key, 'a value that starts with {{ needs quotes: "{{ name }}"')
            if key.value == "<<" and not key.style:
                for other in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(other, MappingNode):
                        raise self._error(key, "`<<` takes a mapping or a list of them, as in `<<: *name`")
                    self._spend(key, len(other.value) + 1)
                    merged = self._pairs(other, depth + 1) | merged
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self._error(key, f"{key.value!r} is also set on line {first}: keep one of the two")
            else:
                own[key.value] = key, value
        return merged | own

    def _read(self, node: Node, kind: inspect.Type, name: str, unit: str = "") -> Any:
        self._spend(node)
        blank = isinstance(node, ScalarNode) and not node.style and node.value in ("", *_NULLS)
        match kind:
            case inspect.Metadata():
                return self._read(node, kind.type, name, (kind.extra or {}).get("unit", unit))
            case inspect.UnionType():
                return self._read_union(node, kind, name, blank)
            case inspect.VarTupleType() | inspect.ListType():
                if blank:
                    return []
                items = node.value if isinstance(node, SequenceNode) else [node]
                return [self._read(item, kind.item_type, name) for item in items]
            case inspect.DictType() | inspect.StructType():
                if not (blank or isinstance(node, MappingNode)):
                    space = "a plain space, not a no-break one," if ":\xa0" in node.value else "a space"
                    raise self._error(node, f"{name} takes `key: value` pairs, with {space} after each colon")
                pairs = self._pairs(node) if isinstance(node, MappingNode) else {}
                if isinstance(kind, inspect.StructType):
                    return self._read_struct(node, pairs, kind, name)
                return {k: self._read(v, kind.value_type, repr(k)) for k, (_, v) in pairs.items()}
        if isinstance(node, MappingNode):
            self._pairs(node)
            raise self._error(
                node, f"{name} takes one value, not `key: value`: quote text that has `: ` in it"
            )
        if isinstance(node, SequenceNode):
            raise self._error(node, f"{name} takes one value, not a list")
        try:
            return _read_scalar("" if blank else node.value, kind, unit)
        except ValueError as error:
            raise self._error(node, f"{name}: {error}") from None

    def _read_union(self, node: Node, kind: inspect.UnionType, name: str, blank: bool) -> Any:
        options = [option for option in kind.types if not isinstance(option, inspect.NoneType)]
        if blank and kind.includes_none:
            if node.value:
                return None
            if isinstance(options[0], inspect.StrType):
                raise self._error(
                    node, f'{name} has no value: write "" to make it empty, or null to unset it'
                )
        mappings = [o for o in options if isinstance(o, inspect.DictType | inspect.StructType)]
        others = [o for o in options if o not in mappings]
        *tried, last = (mappings if isinstance(node, MappingNode) else others) or options
        for option in tried:
            try:
                return self._read(node, option, name)
            except ConfigError:
                continue
        try:
            return self._read(node, last, name)
        except ConfigError as error:
            if tried and isinstance(tried[0], inspect.IntType):
                raise ConfigError(f"{error} (or a whole number from {tried[0].ge or 0})") from None
            raise

    def _read_struct(
        self, node: Node, pairs: dict[str, tuple[Node, Node]], kind: inspect.StructType, name: str
    ) -> dict[str, Any]:
        fields = {field.encode_name: field for field in kind.fields}
        if node is self._root:
            pairs = {key: pair for key, pair in pairs.items() if not key.startswith("x-")}
            if "format" in pairs and (version := pairs["format"][1]).value != str(FORMAT):
                raise self._error(version, f"this nightrig reads format {FORMAT}: upgrade it")
            if "format" not in fields:
                pairs.pop("format", None)
        for key, (place, _) in pairs.items():
            if key not in fields:
                raise self._error(place, f"unknown key {key!r} in {name}; {suggest(key, fields)}")
        for key, field in fields.items():
            if field.required and key not in pairs:
                raise self._error(node, f"{name} needs the key {key!r}")
        return {key: self._read(value, fields[key].type, repr(key)) for key, (_, value) in pairs.items()}


def _shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _syntax_message(error: yaml.YAMLError, text: bytes, origin: str) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        line = text.count(b"\n", 0, getattr(error, "position", 0)) + 1
        return f"{origin}:{line}: not readable as text: save the file as UTF-8, without control characters"
    line = error.problem_mark.line + 1
    start = error.context_mark.line + 1 if error.context_mark else line
    lines = text.splitlines()
    near = b"".join(lines[start - 1 : start] + lines[line - 1 : line])
    fix = next(
        (fix for mark, fix in _PASTED.items() if mark.encode() in near),
        "check indentation and brackets; quote a value that starts with > * @ { or %, or holds `: `",
    )
    context = f" ({error.context} from line {start})" if start != line else ""
    return f"{origin}:{line}: {error.problem}{context}: {fix}"
