"""Reads from a core file whose it is, and what killed it."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ET_CORE = 4
_PT_NOTE = 4
_NT_PRSTATUS = 1
_NT_PRPSINFO = 3
_FIRST_NOTES = 1 << 16


class Core(NamedTuple):
    path: Path
    pid: int
    parent: int
    session: int
    thread: int
    """The one that got the signal."""
    signal: int
    whole: bool


def read_core(path: Path) -> Core | None:
    """None for anything but a 64-bit little-endian core."""
    try:
        with path.open("rb") as file:
            magic, kind, table, count = struct.unpack("<6s10xH14xQ16xH", file.read(58))
            if magic != b"\x7fELF\x02\x01" or kind != _ET_CORE:
                return None
            file.seek(table)
            segments = list(struct.iter_unpack("<I4xQ16xQ16x", file.read(56 * count)))
            start, size = next((start, size) for kind, start, size in segments if kind == _PT_NOTE)
            file.seek(start)
            notes = dict(reversed(list(_notes(file.read(min(size, _FIRST_NOTES))))))
        signal, thread = struct.unpack_from("<12xh18xi", notes[_NT_PRSTATUS])
        pid, parent, _, session = struct.unpack_from("<24x4i", notes[_NT_PRPSINFO])
        whole = path.stat().st_size >= max(start + size for _, start, size in segments)
    except (OSError, struct.error, StopIteration, KeyError, ValueError):
        return None
    return Core(path, pid, parent, session, thread, signal, whole)


def _notes(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset + 12 <= len(data):
        name_size, size, kind = struct.unpack_from("<3I", data, offset)
        offset += 12 + (name_size + 3) // 4 * 4
        yield kind, data[offset : offset + size]
        offset += (size + 3) // 4 * 4
