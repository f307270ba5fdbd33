"""Reads the notes that `startup/nightrig_startup.py` writes in the suite's Python processes."""

from __future__ import annotations

import math
import os
from pathlib import Path


class NoteFile:
    """A file that many processes append notes to. Each note is `KIND PID VALUE`, ended by a zero byte."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._file = path.open("rb", buffering=0)
        self._partial = b""

    def new_notes(self) -> list[list[str]]:
        *notes, self._partial = (self._partial + self._file.readall()).split(b"\0")
        return [os.fsdecode(note).split(" ", 2) for note in notes]


class ProcessLog(NoteFile):
    """Says which Python processes the suite started, where they work, and which torch they imported."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.pids: set[int] = set()
        self.torches: dict[str, str] = {}
        """Each version that was imported, and the file that it came from."""

    def read(self) -> list[tuple[int, str]]:
        """Returns the processes that started in a folder, or moved to one, since the last call."""
        moves = []
        for kind, pid, value in self.new_notes():
            if kind == "folder":
                self.pids.add(int(pid))
                moves.append((int(pid), value))
            else:
                version, _, origin = value.partition(" ")
                self.torches[version] = origin
        return moves


class DeviceLog(NoteFile):
    """Says when the suite's processes, other than the test runner, used the device."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._latest = {"watched": -math.inf, "used": -math.inf}

    def used_since(self, start: float) -> bool | None:
        """Returns whether a process used the device after `start`, which is a `time.monotonic()`.

        The answer is None if no process that can be observed has loaded the backend since then.
        """
        for kind, _, time in self.new_notes():
            self._latest[kind] = max(self._latest[kind], float(time))
        if self._latest["used"] >= start:
            return True
        return False if self._latest["watched"] >= start else None
