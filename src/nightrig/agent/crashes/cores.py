"""Finds the core files of the job's own processes, and reads their headers."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import os
import re
import resource
import shutil
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nightrig.agent.order import CorePolicy
from nightrig.agent.process import Process
from nightrig.agent.process_log import ProcessLog

RESERVED_SPACE = 1 << 30
"""Disk space that no core may take."""

_SMALLEST_USEFUL_LIMIT = 256 << 20
_CLOCK_TOLERANCE = 1
_MOST_SEARCHED_FOLDERS = 20_000
_SET_PATTERN = "To get cores, run `sysctl kernel.core_pattern=core` on the host."
_TURNED_OFF = "Cores are off: `cores.keep` is none, or the job has secrets (`cores.with_secrets`)."

_ET_CORE = 4
_PT_NOTE = 4
_NT_PRSTATUS = 1
_NT_PRPSINFO = 3
_NOTES_READ_LIMIT = 1 << 16


def host_pattern() -> str:
    """Returns the host's kernel.core_pattern, or an empty string if it cannot be read."""
    try:
        return Path("/proc/sys/kernel/core_pattern").read_text().rstrip("\n")
    except OSError:
        return ""


def obstacle(pattern: str, hard_limit: int, free: int) -> str:
    """Returns why processes cannot leave cores here, and how to fix that. It is empty if they can."""
    folder = os.path.dirname(pattern)
    if pattern.startswith(("|", "@")):
        return f"The host hands cores to another program (kernel.core_pattern is {pattern}). {_SET_PATTERN}"
    if not pattern or (folder and not (os.path.isabs(folder) and os.access(folder, os.W_OK))):
        return f"kernel.core_pattern ({pattern!r}) names no folder that the job can write to. {_SET_PATTERN}"
    if 0 <= hard_limit < _SMALLEST_USEFUL_LIMIT:
        return (
            f"The hard limit on the size of cores is {hard_limit} bytes. To get cores, raise it: "
            "`ulimit -Hc unlimited`, or LimitCORE=infinity for a systemd service."
        )
    if free < RESERVED_SPACE + 2 * _SMALLEST_USEFUL_LIMIT:
        return f"Only {free >> 20} MiB of disk space is free. To get cores, free at least 2 GiB."
    return ""


class Core(NamedTuple):
    """A core file, and the process that it is a copy of."""

    path: Path
    size: int
    modified: float
    complete: bool
    pid: int
    parent: int
    session: int
    thread: int
    """The thread that received the signal."""
    signal: int


def read_core(path: Path) -> Core | None:
    """Reads the ELF header. Returns None for anything but a 64-bit little-endian core."""
    try:
        with path.open("rb") as file:
            magic, kind, table, count = struct.unpack("<6s10xH14xQ16xH", file.read(58))
            if magic != b"\x7fELF\x02\x01" or kind != _ET_CORE:
                return None
            file.seek(table)
            segments = list(struct.iter_unpack("<I4xQ16xQ16x", file.read(56 * count)))
            start, size = next((start, size) for kind, start, size in segments if kind == _PT_NOTE)
            file.seek(start)
            notes = _first_notes(file.read(min(size, _NOTES_READ_LIMIT)))
        signal, thread = struct.unpack_from("<12xh18xi", notes[_NT_PRSTATUS])
        pid, parent, _, session = struct.unpack_from("<24x4i", notes[_NT_PRPSINFO])
        status = path.stat()
    except (OSError, struct.error, StopIteration, KeyError, ValueError):
        return None
    complete = status.st_size >= max(start + size for _, start, size in segments)
    return Core(path, status.st_size, status.st_mtime, complete, pid, parent, session, thread, signal)


def _first_notes(data: bytes) -> dict[int, bytes]:
    """Returns the first ELF note of each type. The thread that received the signal comes first."""
    notes: dict[int, bytes] = {}
    offset = 0
    while offset + 12 <= len(data):
        name_size, size, kind = struct.unpack_from("<3I", data, offset)
        offset += 12 + (name_size + 3) // 4 * 4
        notes.setdefault(kind, data[offset : offset + size])
        offset += (size + 3) // 4 * 4
    return notes


class CoreFinder:
    """Looks for cores in the folders where the suite's processes work, since the kernel writes them there."""

    def __init__(self, policy: CorePolicy, cwd: Path, process_log: ProcessLog) -> None:
        self._policy, self._cwd, self._process_log = policy, cwd, process_log
        self._pattern = host_pattern()
        self._fixed_folder, name = os.path.split(self._pattern)
        self._name_glob = re.sub("%.", "*", name.replace("[", "[[]")) + "*"
        self._visited: set[str] = set()
        self._process_folder = str(cwd)
        self._listed_at: dict[str, int] = {}
        self._found: dict[Path, None] = {}
        self.obstacle = ""

    def free_space(self) -> int:
        """Returns the free bytes of the disk that cores are written to."""
        return shutil.disk_usage(self._fixed_folder if os.path.isdir(self._fixed_folder) else self._cwd).free

    def allow(self) -> None:
        """Sets the size limit that the next process inherits. It leaves half the space for compression."""
        hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
        free = self.free_space()
        self.obstacle = _TURNED_OFF if self._policy["keep"] == "none" else obstacle(self._pattern, hard, free)
        limit = 0 if self.obstacle else (free - RESERVED_SPACE) // 2
        resource.setrlimit(resource.RLIMIT_CORE, (limit if hard < 0 else min(limit, hard), hard))
        self._visited.clear()

    def recent(self, process: Process) -> list[Core]:
        """Returns the cores found so far, and new ones in the folders that were used since the last call.

        This runs after each test, so it lists only the folders that have changed.
        """
        return self._look_in(filter(self._has_changed, self._recent_folders(process)), process)

    def everywhere_visited(self, process: Process) -> list[Core]:
        """Returns the cores in every folder that the process or its Python children have worked in."""
        return self._look_in(self._recent_folders(process) | self._visited, process)

    def search(self, roots: Iterable[Path], process: Process) -> list[Core]:
        """Also looks below the roots, because nothing logs the folders of native code and shell scripts."""
        walks = [itertools.islice(os.walk(root), _MOST_SEARCHED_FOLDERS) for root in roots]
        return self._look_in((folder for walk in walks for folder, _, _ in walk), process)

    def _recent_folders(self, process: Process) -> set[str]:
        folders = {str(self._cwd), self._process_folder}
        for pid, folder in self._process_log.read():
            folders.add(folder)
            if pid == process.pid:
                self._process_folder = folder
        if self._fixed_folder:
            return {self._fixed_folder}
        self._visited |= folders
        return folders

    def _has_changed(self, folder: str) -> bool:
        try:
            modified = os.stat(folder).st_mtime_ns
        except OSError:
            return False
        before, self._listed_at[folder] = self._listed_at.get(folder), modified
        return before != modified

    def _look_in(self, folders: Iterable[str], process: Process) -> list[Core]:
        """Returns our cores, oldest first: those in the folders, and those found earlier that still exist."""
        if self.obstacle:
            return []
        for folder in folders:
            with contextlib.suppress(OSError):
                names = fnmatch.filter(os.listdir(folder), self._name_glob)
                self._found.update(dict.fromkeys(Path(os.path.realpath(folder), name) for name in names))
        cores = sorted(self._our_cores(process), key=lambda core: core.modified)
        self._found = dict.fromkeys(core.path for core in cores)
        return cores

    def _our_cores(self, process: Process) -> Iterator[Core]:
        for path in self._found:
            core = read_core(path) if os.path.isfile(path) and not os.path.islink(path) else None
            if core is None or core.modified < process.started - _CLOCK_TOLERANCE:
                continue
            if core.session == process.pid or self._process_log.pids & {core.pid, core.parent}:
                yield core
