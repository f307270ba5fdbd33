"""Turns a scalar's text into the type that its key takes."""

import datetime
import re

import msgspec
from msgspec import inspect

from nightrig.errors import suggest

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
    """`90`, `5m`, `1.5h` or `1h 30m`."""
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


def read_scalar(text: str, kind: inspect.Type, unit: str) -> object:
    """Raises ValueError with the fix."""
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
        raise ValueError(f"{text!r} is not a {'whole ' * whole}number: write plain digits")
    return int(text) if whole else float(text)


def _within(number: float, kind: inspect.IntType | inspect.FloatType) -> float:
    if kind.gt is not None and number <= kind.gt:
        raise ValueError(f"it must be more than {kind.gt:g}")
    if kind.ge is not None and number < kind.ge:
        raise ValueError(f"it must be at least {kind.ge:g}")
    if kind.le is not None and number > kind.le:
        raise ValueError(f"it must be at most {kind.le:g}")
    return number
