"""Appends to `events.jsonl`. `nightrig.values.events` defines its lines."""

from __future__ import annotations

import fcntl
import json
from pathlib import Path
from typing import NamedTuple

from nightrig.agent.text import DETAIL_LIMIT, MESSAGE_LIMIT, clipped, valid

FAILING = ("failed", "error", "crashed", "timeout")

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_SURROGATES = dict.fromkeys(range(0xD800, 0xE000), "\N{REPLACEMENT CHARACTER}")


class Result(NamedTuple):
    """One try of one test, with the fields of `nightrig.values.events.Result`."""

    id: str
    outcome: str
    duration: float = 0
    message: str = ""
    detail: str = ""
    output: str = ""
    crash: str = ""
    used_device: bool | None = None
    ran: bool = True
    teardown: str = ""
    shared_teardown: bool = False
    leak: str = ""


class Events:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        # The agent holds this lock until it ends. A resumed run waits for it, in case the old agent lives.
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._line_is_unfinished = False
        self.faults = 0
        """The number of `check` and `problem` events so far."""

    def write(self, event: str, **fields: object) -> None:
        """Appends one event. The kernel has it when this returns, so killing the agent cannot lose it."""
        if self._line_is_unfinished:
            raise OSError("events.jsonl ends in a line that could not be finished")
        text = _encode({"event": event, **fields}) + "\n"
        line = (text if text.isascii() else text.translate(_SURROGATES)).encode()
        while line:
            line = line[self._file.write(line) :]
            self._line_is_unfinished = bool(line)
        if event in ("check", "problem"):
            self.faults += 1

    def result(self, result: Result) -> None:
        """Appends a result, with its texts cut to their limits. Fields with default values are left out."""
        defaults = Result._field_defaults
        fields = {name: value for name, value in result._asdict().items() if value != defaults.get(name)}
        fields["duration"] = round(result.duration, 6)
        for name, limit in (
            ("message", MESSAGE_LIMIT),
            ("detail", DETAIL_LIMIT),
            ("teardown", MESSAGE_LIMIT),
        ):
            if name in fields:
                fields[name] = valid(clipped(fields[name], limit))
        self.write("result", **fields)
