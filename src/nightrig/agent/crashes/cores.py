"""Finds the cores of our own processes, and keeps those that the policy and the disk allow."""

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

from nightrig.agent.crashes.debug_tools import DebugTools
from nightrig.agent.order import CorePolicy
from nightrig.agent.process import Process
from nightrig.agent.process_log import ProcessLog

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


FILE_NAME = "core.zst"
RESERVE = 1 << 30
"""Disk space that no core may take."""

_SMALLEST_LIMIT = 256 << 20
_CLOCK_SLACK = 1
_SEARCHED_FOLDERS = 20_000
_SET_PATTERN = "To get cores, run `sysctl kernel.core_pattern=core` on the host."


def host_pattern() -> str:
    try:
        return Path("/proc/sys/kernel/core_pattern").read_text().rstrip("\n")
    except OSError:
        return ""


def obstacle(pattern: str, hard_limit: int, free: int) -> str:
    """Why no core can be had here, and the fix; empty if one can."""
    folder = os.path.dirname(pattern)
    if pattern.startswith(("|", "@")):
        return f"The host hands cores to another program (kernel.core_pattern is {pattern}). {_SET_PATTERN}"
    if not pattern or (folder and not (os.path.isabs(folder) and os.access(folder, os.W_OK))):
        return f"kernel.core_pattern ({pattern!r}) names no folder that the job can write to. {_SET_PATTERN}"
    if 0 <= hard_limit < _SMALLEST_LIMIT:
        return (
            f"The hard limit on the size of cores is {hard_limit} bytes. To get cores, raise it: "
            "`ulimit -Hc unlimited`, or LimitCORE=infinity for a systemd service."
        )
    if free < RESERVE + 2 * _SMALLEST_LIMIT:
        return f"Only {free >> 20} MiB of disk space is free. To get cores, free at least 2 GiB."
    return ""


class CoreFinder:
    """The kernel writes a core to the folder that the process is in as it dies."""

    def __init__(self, policy: CorePolicy, cwd: Path, trail: ProcessLog) -> None:
        self._policy, self._cwd, self._trail = policy, cwd, trail
        self._pattern = host_pattern()
        self._fixed_folder, name = os.path.split(self._pattern)
        self._name = re.sub("%.", "*", name.replace("[", "[[]")) + "*"
        self._visited: set[str] = set()
        self._current = str(cwd)
        self._listed: dict[str, int] = {}
        self.obstacle = ""

    def allow(self) -> None:
        """Sets the limit that the next process inherits. Half of the room is left for compressing."""
        hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
        place = self._fixed_folder if os.path.isdir(self._fixed_folder) else self._cwd
        free = shutil.disk_usage(place).free
        if self._policy["keep"] == "none":
            self.obstacle = (
                "Cores are off: `cores.keep` is none, or the job has secrets (`cores.with_secrets`)."
            )
        else:
            self.obstacle = obstacle(self._pattern, hard, free)
        limit = 0 if self.obstacle else (free - RESERVE) // 2
        resource.setrlimit(resource.RLIMIT_CORE, (limit if hard < 0 else min(limit, hard), hard))

    def recent(self, process: Process) -> list[Core]:
        """Cheap enough for after each test: it lists only folders that are in use and have changed."""
        folders = {str(self._cwd), self._current}
        for pid, folder in self._trail.read():
            folders.add(folder)
            if pid == process.pid:
                self._current = folder
        self._visited |= folders
        changed = list(filter(self._changed, [self._fixed_folder] if self._fixed_folder else folders))
        return [core for core in self._within(changed, process) if core.whole] if changed else []

    def remaining(self, process: Process) -> list[Core]:
        """For when the process and all below it have ended."""
        self.recent(process)
        folders, self._visited = self._visited, set()
        return list(self._within([self._fixed_folder] if self._fixed_folder else folders, process))

    def search(self, root: Path, process: Process) -> list[Core]:
        """For a core that must exist: native code or a shell changed the folder, which leaves no trail."""
        folders = (folder for folder, _, _ in os.walk(root))
        return list(self._within(itertools.islice(folders, _SEARCHED_FOLDERS), process))

    def _changed(self, folder: str) -> bool:
        try:
            stamp = os.stat(folder).st_mtime_ns
        except OSError:
            return False
        before, self._listed[folder] = self._listed.get(folder), stamp
        return before != stamp

    def _within(self, folders: Iterable[str], process: Process) -> Iterator[Core]:
        for folder in () if self.obstacle else folders:
            with contextlib.suppress(OSError):
                for name in fnmatch.filter(os.listdir(folder), self._name):
                    core = self._ours(Path(folder, name), process)
                    if core:
                        yield core

    def _ours(self, path: Path, process: Process) -> Core | None:
        if path.is_symlink() or not path.is_file() or path.stat().st_mtime < process.started - _CLOCK_SLACK:
            return None
        core = read_core(path)
        if core and (core.session == process.pid or self._trail.pids & {core.pid, core.parent}):
            return core
        return None


class CoreKeeper:
    def __init__(self, policy: CorePolicy, known: Iterable[str], tools: DebugTools) -> None:
        self._one_each = policy["keep"] == "signature"
        self._budget = policy["budget"]
        self._known = set(known)
        self._tools = tools

    def keep(self, core: Core, signature: str, folder: Path) -> str:
        """Compresses the core into the folder, or says why not."""
        if not core.whole:
            return "The core was cut short: it is larger than the free disk space or the size limit allows."
        if self._one_each and signature in self._known:
            return "An earlier crash with this signature has a core. `cores.keep: all` keeps every one."
        if not self._tools.has("zstandard"):
            return "The core was not kept: the job's tools lack zstandard, which compresses it."
        target = folder / FILE_NAME
        room = shutil.disk_usage(folder).free - RESERVE
        if not self._tools.compress(core.path, target, min(self._budget, room)):
            if room < self._budget:
                return "The core was not kept: the disk is too full."
            return f"The core does not fit in the {self._budget:,} bytes that are left of `cores.budget`."
        self._budget -= target.stat().st_size
        self._known.add(signature)
        return ""
