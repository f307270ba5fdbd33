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
"""Most of a large matrix's jobs differ only in axes that a given profile or suite never mentions."""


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
    if "{{" not in text and "{%" not in text:
        return text
    try:
        return _compiled(text).render(variables)
    except Exception as error:  # A template is a small program, and can raise anything.
        if unknown := re.fullmatch(r"'(\w+)' is undefined", str(error)):
            raise TemplateError(text, f"{error}; {suggest(unknown[1], variables)}") from None
        raise TemplateError(text, f"{error}; write {{{{ '{{{{' }}}} for literal braces") from None


def filled(value: T, variables: Axes) -> T:
    """`value` with every text in it rendered."""
    data = msgspec.json.encode(value)
    mentioned = tuple((name, variables[name]) for name in _words(data).intersection(variables))
    if (data, mentioned) not in _FILLED:
        rendered = _fill(msgspec.to_builtins(value), lambda text: render(text, variables))
        _FILLED[data, mentioned] = msgspec.convert(rendered, type(value))
    return cast(T, _FILLED[data, mentioned])


@functools.cache
def _words(data: bytes) -> frozenset[str]:
    """Of the texts that are templates. They include every variable that those can read."""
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
    """The suite as it runs on one device: `accelerator`'s changes, then the profile's, then filled in."""
    names = (settings["device"],) if device_type == "cpu" else ("accelerator", settings["device"])
    for name in names:
        if name in suite.by_device:
            suite = _varied(suite, suite.by_device[name])
    return filled(replace(suite, by_device={}, description=""), _variables(device_type, settings))


def _varied(suite: Suite, change: Variation) -> Suite:
    runners = {name: getattr(change, name) for name in RUNNERS}
    return replace(
        suite,
        system=suite.system + change.system,
        install=suite.install + change.install,
        env=suite.env | change.env,
        expect=suite.expect if change.expect is None else change.expect,
        min_tests=suite.min_tests if change.min_tests is None else change.min_tests,
        min_device_tests=suite.min_device_tests
        if change.min_device_tests is None
        else change.min_device_tests,
        **(runners if any(runner is not None for runner in runners.values()) else {}),
    )
