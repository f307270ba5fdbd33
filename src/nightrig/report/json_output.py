"""Writes `run.json`, and the JSON that commands print."""

import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec

from nightrig.values.base import encode
from nightrig.values.result import RunResult

_MAX_INDENTED_TESTS = 10_000
_SLICE = 10_000


def render(run: RunResult, folder: Path) -> Iterator[bytes]:
    """Yields `run.json`. A large run is written in slices and not indented, to save time and memory."""
    small = sum(len(job.tests) for job in run.jobs) <= _MAX_INDENTED_TESTS
    return map(_without_commands, [encode(run)] if small else _in_slices(run))


def print_json(value: object) -> None:
    """Prints the value of a command's `--json` on stdout."""
    sys.stdout.buffer.write(_without_commands(encode(value)))


def _without_commands(data: bytes) -> bytes:
    """Escapes "##[", which GitHub's runner takes for a command anywhere in a line."""
    return data.replace(b"##[", rb"#\u0023[")


def _in_slices(run: RunResult) -> Iterator[bytes]:
    yield _up_to(run, "jobs")
    for number, job in enumerate(run.jobs):
        if number:
            yield b","
        yield _up_to(job, "tests")
        for start in range(0, len(job.tests), _SLICE):
            if start:
                yield b","
            yield msgspec.json.encode(job.tests[start : start + _SLICE])[1:-1]
        yield b"]}"
    yield b"]}\n"


def _up_to(value: msgspec.Struct, field: str) -> bytes:
    """Returns the value's JSON with `field` last, and with that field's list left open."""
    fields = msgspec.structs.asdict(value)
    del fields[field]
    return msgspec.json.encode({**fields, field: []}).removesuffix(b"]}")
