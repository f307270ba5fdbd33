"""Reads what `startup/nightrig_startup.py` notes in the suite's Python processes."""

from __future__ import annotations

import os
from pathlib import Path


class ProcessLog:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._file = path.open("rb", buffering=0)
        self._device_mark = f"{path}.device"
        self._partial = b""
        self.pids: set[int] = set()
        self.torches: dict[str, str] = {}
        """Each version that was imported, and from where."""

    def read(self) -> list[tuple[int, str]]:
        """The processes that started in, or moved to, a folder since the last call."""
        *notes, self._partial = (self._partial + self._file.readall()).split(b"\0")
        moves = []
        for note in notes:
            kind, pid, value = os.fsdecode(note).split(" ", 2)
            if kind == "folder":
                self.pids.add(int(pid))
                moves.append((int(pid), value))
            else:
                version, _, origin = value.partition(" ")
                self.torches[version] = origin
        return moves

    def device_used(self) -> bool:
        return os.access(self._device_mark, os.F_OK)

    def forget_device(self) -> None:
        Path(self._device_mark).unlink(missing_ok=True)
