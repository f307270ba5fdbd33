"""Fills a job's settings into suites, profiles and Dockerfiles. Templates may come from a downloaded lock."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec
from msgspec.structs import replace

from nightrig.errors import ConfigError, suggest
from nightrig.values.device import Device
from nightrig.values.job import Axes
from nightrig.values.suite import Suite, Variation

if TYPE_CHECKING:
    import jinja2

T = TypeVar("T")

RUNNERS = ("pytest", "unittest", "commands")

_FILLED: dict[tuple[bytes, tuple[tuple[str, str], ...]], object] = {}
"""Caches filled values. Most jobs of a large matrix differ only in axes that a suite never mentions."""


class TemplateError(ConfigError):
    def __init__(self, text: str, problem: str) -> None:
        super().__init__(f"in {text if len(text) < 200 else 'a template'!r}: {problem}")
        self.text = text


@functools.cache
def _compiled(text: str) -> "jinja2.Template":
    import jinja2.sandbox

    return jinja2.sandbox.SandboxedEnvironment(
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
        comment_start_string="{# ",  # With the space, so that bash's ${#name} is left alone.
    ).from_string(text)


def render(text: str, variables: Mapping[str, object]) -> str:
    """Fills one template, in a sandbox."""
    if "{{" not in text and "{%" not in text:
        return text
    try:
        return _compiled(text).render(variables)
    except Exception as error:  # A template is a small program, and can raise anything.
        if unknown := re.fullmatch(r"'(\w+)' is undefined", str(error)):
            raise TemplateError(text, f"{error}; {suggest(unknown[1], variables)}") from None
        raise TemplateError(text, f"{error}; write {{{{ '{{{{' }}}} for literal braces") from None


def filled(value: T, variables: Axes) -> T:
    """Returns `value` with every text in it rendered."""
    data = msgspec.json.encode(value)
    mentioned = tuple((name, variables[name]) for name in _words(data).intersection(variables))
    if (data, mentioned) not in _FILLED:
        rendered = _fill(msgspec.to_builtins(value), lambda text: render(text, variables))
        _FILLED[data, mentioned] = msgspec.convert(rendered, type(value))
    return cast(T, _FILLED[data, mentioned])


@functools.cache
def _words(data: bytes) -> frozenset[str]:
    """Returns the words of a value's templates, which include every variable that they can read."""
    texts: list[str] = []
    _fill(msgspec.json.decode(data), texts.append)
    return frozenset(re.findall(r"\w+", " ".join(text for text in texts if "{" in text)))


def _fill(data: Any, change: Callable[[str], object]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict):
        return {key: _fill(item, change) if item else item for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_fill(item, change) for item in data]
    return data


def _variables(device_type: str, settings: Axes) -> Axes:
    return {**settings, "profile": settings["device"], "device": device_type}


def device_for(device: Device, settings: Axes) -> Device:
    return filled(device, _variables(device.type, settings))


def suite_for(suite: Suite, device_type: str, settings: Axes) -> Suite:
    """Returns the suite as it runs on one device: with its `by_device` changes, and filled in."""
    names = (settings["device"],) if device_type == "cpu" else ("accelerator", settings["device"])
    for name in names:
        if name in suite.by_device:
            suite = _varied(suite, suite.by_device[name])
    return filled(replace(suite, by_device={}, description=""), _variables(device_type, settings))


def _varied(suite: Suite, change: Variation) -> Suite:
    given = {name: value for name, value in msgspec.structs.asdict(change).items() if value is not None}
    if given.keys() & RUNNERS:
        given = dict.fromkeys(RUNNERS) | given
    given["system"] = suite.system + change.system
    given["install"] = suite.install + change.install
    given["env"] = suite.env | change.env
    return replace(suite, **given)
