"""Reads and writes .pytorch-disabled-tests.json: `{"test_x (__main__.TestFoo)": ["issue", ["rocm"]]}`."""

import json
import re
from collections.abc import Iterable

import msgspec

from nightrig.errors import ConfigError
from nightrig.values.baseline import Baseline, Entry
from nightrig.values.job import Axes

_PLATFORMS = frozenset(
    {
        "mac",
        "macos",
        "win",
        "windows",
        "linux",
        "rocm",
        "xpu",
        "asan",
        "dynamo",
        "dynamo_wrapped",
        "inductor",
        "slow",
    }
)
_FIRST_910 = frozenset({"910", "910a", "910p"})
_METHOD = re.compile(r".*::(?P<class>\w+)::(?P<name>[^\s*?\[:]+)")


def on_platform(platforms: tuple[str, ...], settings: Axes) -> bool:
    """Says whether a key with these tags applies to a job.

    torch_npu's chip tags are checked first. In PyTorch, a key that names no known platform applies anywhere.
    """
    if "chip" in settings and ("A2" if settings["chip"].lower() in _FIRST_910 else "910A") in platforms:
        return False
    named = _PLATFORMS.intersection(platforms)
    return not named or "linux" in named or settings.get("device") in named


def parse_disabled(data: bytes, origin: str) -> Baseline:
    """Returns the file as a baseline. Keys with the same issue and platforms become one entry."""
    try:
        listed = json.loads(data)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{origin}:{error.lineno}: this is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{origin} cannot be read as JSON: {error}") from None
    if not isinstance(listed, dict):
        raise ConfigError(f'{origin} must hold one object: {{"test_x (__main__.TestFoo)": ["issue", []]}}')
    alike: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for key, value in listed.items():
        try:
            alike.setdefault(msgspec.convert(value, tuple[str, tuple[str, ...]]), []).append(key)
        except msgspec.ValidationError:
            raise ConfigError(
                f'{origin}: the value of {key!r} must look like ["issue", ["platform"]]'
            ) from None
    known = (Entry(link=issue, platforms=tags, disabled=tuple(keys)) for (issue, tags), keys in alike.items())
    return Baseline(known=tuple(known))


def export_disabled(entries: Iterable[Entry]) -> tuple[str, list[str]]:
    """Returns the file's text, and the tests that it cannot name: globs, and functions outside a class."""
    listed: dict[str, tuple[str, tuple[str, ...]]] = {}
    left_out = []
    for entry in entries:
        keys = list(entry.disabled)
        for test in entry.tests:
            if method := _METHOD.fullmatch(test):
                keys.append(f"{method['name']} (__main__.{method['class']})")
            else:
                left_out.append(test)
        listed.update(
            dict.fromkeys(
                keys, (entry.link or entry.reason or "".join(entry.fails_with[:1]), entry.platforms)
            )
        )
    lines = [f"  {json.dumps(key)}: {json.dumps(listed[key])}" for key in sorted(listed)]
    return "{\n" + ",\n".join(lines) + "\n}\n", left_out
