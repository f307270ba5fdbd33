"""Reads all that the suite prints from one pipe into `output.log`, with limits on memory and disk use."""

from __future__ import annotations

import os
import re
import select
from collections.abc import Iterable
from pathlib import Path

from nightrig.agent.text import decoded, joined, valid

_EXCERPT_HEAD = 8 << 10
_EXCERPT_TAIL = 24 << 10
_LOG_HEAD = 8 << 20
"""How much of one test's output is logged as it arrives. Of the rest, the log gets only the end."""
_LOG_TAIL = 128 << 10
_LARGE_LOG = 256 << 20
"""Once the log is this large, it gets only as much of each test's output as the test's result does."""
_LONGEST_LINE = 64 << 10
_CONTEXT = 4 << 10
"""How much earlier text a pattern that spans lines can see."""


class Search:
    """Looks for regular expressions in a stream. Each pattern moves from `missing` to `found`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.missing = {pattern: re.compile(pattern, re.MULTILINE) for pattern in patterns}
        self.found: list[str] = []
        self._context = ""
        self._partial = b""

    def feed(self, data: bytes) -> None:
        if self.missing:
            lines, newline, self._partial = (self._partial + data).rpartition(b"\n")
            self._scan(lines + newline)
            if len(self._partial) > _LONGEST_LINE:
                self.flush()

    def flush(self) -> None:
        self._scan(self._partial)
        self._partial = b""

    def _scan(self, data: bytes) -> None:
        if not data:
            return
        text = self._context + decoded(data)
        for pattern in [pattern for pattern, regex in self.missing.items() if regex.search(text)]:
            del self.missing[pattern]
            self.found.append(pattern)
        self._context = text if len(text) <= _CONTEXT else text[-_CONTEXT:].split("\n", 1)[-1]


class Output:
    """Logs the suite's output, and cuts it into sections: one for each test or step."""

    def __init__(self, path: Path) -> None:
        self._log = path.open("ab")
        self._logged = 0
        self._line_open = False
        self.reader, self.writer = os.pipe()
        self._poll = select.poll()
        self._poll.register(self.reader, select.POLLIN)
        self.searches: list[Search] = []
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0
        self._unlogged = 0

    def read(self) -> None:
        """Reads the pipe once, so that a process that never stops printing cannot block the agent."""
        if not self._poll.poll(0):
            return
        data = os.read(self.reader, 1 << 16)
        for search in self.searches:
            search.feed(data)
        limit = _LOG_HEAD if self._logged < _LARGE_LOG else _EXCERPT_HEAD
        live = data[: max(0, limit - self._size)]
        self._write(live)
        self._unlogged += len(data) - len(live)
        self._size += len(data)
        self._head += data[: _EXCERPT_HEAD - len(self._head)]
        self._tail += data
        del self._tail[:-_LOG_TAIL]

    def tail(self) -> str:
        """Returns the end of the current section."""
        self.read()
        return decoded(self._tail)

    def cut(self) -> str:
        """Ends the section and returns its text. The middle of a long one is left out."""
        self.read()
        if not self._size:
            return ""
        for search in self.searches:
            search.flush()
        if self._unlogged:
            kept = min(self._unlogged, _LOG_TAIL if self._logged < _LARGE_LOG else _EXCERPT_TAIL)
            if kept < self._unlogged:
                self.say(f"[... {self._unlogged - kept:,} bytes left out ...]")
            self._write(self._tail[-kept:])
        omitted = self._size - _EXCERPT_HEAD - _EXCERPT_TAIL
        if omitted > 0:
            text = joined(decoded(self._head), f"{omitted:,} bytes", decoded(self._tail[-_EXCERPT_TAIL:]))
        else:
            text = decoded(self._tail)
        self._head.clear()
        self._tail.clear()
        self._size = self._unlogged = 0
        return text

    def say(self, text: str) -> None:
        """Logs a line of the agent's own. It belongs to no section, and no search sees it."""
        line = valid(text).encode() + b"\n"
        self._write(b"\n" + line if self._line_open else line)

    def _write(self, data: bytes | bytearray) -> None:
        if data:
            self._log.write(data)
            self._log.flush()
            self._logged += len(data)
            self._line_open = not data.endswith(b"\n")
