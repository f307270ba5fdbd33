"""Appends to `events.jsonl`. `nightrig.values.events` defines the lines."""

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
    id: str
    outcome: str
    duration: float = 0
    message: str = ""
    detail: str = ""
    output: str = ""
    crash: str = ""


class Events:
    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        # Held for as long as the agent lives: a resumed run waits on it for an orphan to finish dying.
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._torn = False
        self.faults = 0

    def write(self, event: str, **fields: object) -> None:
        self._append(_encode({"event": event, **fields}) + "\n")
        self.faults += event in ("check", "problem")

    def _append(self, text: str) -> None:
        """The line is with the kernel when this returns, so killing the agent cannot lose it."""
        line = (text if text.isascii() else text.translate(_SURROGATES)).encode()
        if self._torn:
            raise OSError("events.jsonl ends in a line that could not be finished")
        while line:
            line = line[self._file.write(line) :]
            self._torn = bool(line)

    def start(self, test: str) -> None:
        self._append(f'{{"event":"start","id":{_encode(test)}}}\n')

    def result(self, result: Result) -> None:
        """Put together by hand, as `start` is: the encoder is several times slower on a mapping."""
        line = f'{{"event":"result","id":{_encode(result.id)},"outcome":{_encode(result.outcome)}'
        line += f',"duration":{result.duration:.6f}'
        if result.message or result.detail or result.output or result.crash:
            texts = {
                "output": result.output,
                "crash": result.crash,
                "message": valid(clipped(result.message, MESSAGE_LIMIT)),
                "detail": valid(clipped(result.detail, DETAIL_LIMIT)),
            }
            line += "".join(f',"{name}":{_encode(text)}' for name, text in texts.items() if text)
        self._append(line + "}\n")
