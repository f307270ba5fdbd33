"""Leaves evidence of the call during which a process died: a row in the report, and a script.

A dying process can write nothing, so the evidence is written before each call and removed after the test.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from nightrig.parity import settings
from nightrig.parity.calls import Call
from nightrig.parity.reproducer import command_for, crash_reproducer, describe_call, script_path

_PREFIX = "parity-crash-"


@contextlib.contextmanager
def crash_note(label: str) -> Iterator[Callable[[Call, dict[str, Any]], None]]:
    """Yields a function to call before each check, with the call and all that is needed to make it again.

    A note costs far less than a script. `python -m nightrig.parity.checks` makes the script after a crash.
    """
    command = f"to write its script: python -m nightrig.parity.checks {settings.artifacts()}"
    try:
        yield lambda call, sample: _write_row(label, call, command, sample=sample)
    finally:
        settings.table_path(_file_stem(label)).unlink(missing_ok=True)


def noted_samples() -> list[dict[str, Any]]:
    """Returns the samples in the notes that have no script yet."""
    notes = (json.loads(path.read_bytes()) for path in sorted(settings.artifacts().glob(f"{_PREFIX}*.json")))
    return [note["sample"] for note in notes if "sample" in note]


@contextlib.contextmanager
def crash_script(label: str, device: str, mode: str) -> Iterator[Callable[[Call, bool], object]]:
    """Yields a function to call before each check, with the call and whether the check is a backward one.

    It saves the whole script each time. This is for calls that another process cannot make again.
    """
    try:
        yield lambda call, backward: save_script(label, call, device, backward, mode)
    finally:
        script_path(label).unlink(missing_ok=True)
        settings.table_path(_file_stem(label)).unlink(missing_ok=True)


def save_script(label: str, call: Call, device: str, backward: bool, mode: str) -> str:
    """Saves the script for a crash during `call`, and the row that names it. Returns its command, or ""."""
    path = script_path(label)
    if script := crash_reproducer(call, device, backward, mode):
        settings.overwrite(path, script.encode())
    else:
        path.unlink(missing_ok=True)
    command = command_for(path) if script else ""
    _write_row(label, call, command)
    return command


def _write_row(label: str, call: Call, command: str, **notes: object) -> None:
    columns, row = ["test", "call", "reproduce"], [label, describe_call(call), command]
    settings.write_table(_file_stem(label), "Calls that crashed or hung", columns, [row], **notes)


def _file_stem(label: str) -> str:
    return _PREFIX + settings.file_name(label)
