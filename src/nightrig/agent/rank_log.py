"""Knows a test's ranks, from the notes and the stacks that `startup/nightrig_ranks.py` has them write."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from nightrig.agent import process_tree
from nightrig.agent.crashes.fatal_handler import FATAL_SIGNALS
from nightrig.agent.process_log import NoteFile
from nightrig.agent.startup.nightrig_ranks import STACK_SIGNAL
from nightrig.agent.text import decoded

_STACK_WAIT = 2.0
_HOST_BACKENDS = {"gloo", "mpi"}
_FATAL_ERRORS = {
    "Segmentation": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus": signal.SIGBUS,
    "Illegal": signal.SIGILL,
    "Floating": signal.SIGFPE,
}
_FATAL_ERROR = re.compile(f"Fatal Python error: ({'|'.join(_FATAL_ERRORS)})")


class Rank(NamedTuple):
    number: int
    pid: int
    dump: str = ""
    """What faulthandler wrote. It is empty for a rank that has exited by itself."""
    signal: int = 0
    """The signal with which it crashed, if it did."""


class _Group(NamedTuple):
    """A process group that a rank has joined."""

    own: str
    """The device's default backend."""
    backends: frozenset[str]


class RankLog:
    """The ranks of the running test: those that it started, and earlier ones that were still alive then."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self._folder, self._notes = folder, NoteFile(folder / "notes")
        self._numbers: dict[int, int] = {}
        """Each rank's number by its pid, the newest process last."""
        self._signals: dict[int, int] = {}
        self._groups: dict[int, set[_Group]] = {}
        self._skip_reason = ""

    def begin_test(self) -> None:
        """Forgets the ranks that have ended."""
        self._read()
        for pid in [pid for pid in self._numbers if not process_tree.is_running(pid)]:
            del self._numbers[pid]
            (self._folder / str(pid)).unlink(missing_ok=True)
        self._groups = {pid: groups for pid, groups in self._groups.items() if pid in self._numbers}
        self._signals, self._skip_reason = {}, ""

    def forget(self, pids: Iterable[int]) -> None:
        """Forgets the ranks that the agent is about to kill, so that their end is no crash."""
        self._read()
        for pid in pids:
            self._numbers.pop(pid, None)

    def find(self, pid: int) -> Rank | None:
        self._read()
        return self._rank(pid) if pid in self._numbers else None

    def crashed(self) -> list[Rank]:
        """Returns the ranks that crashed, the earliest first. Later ones may only have lost a peer."""
        self._read()
        crashed = [rank for rank in map(self._rank, self._numbers) if rank.signal]
        return sorted(crashed, key=lambda rank: self._status(rank.pid)[1] if rank.dump else 0)

    def with_stacks(self) -> list[Rank]:
        """Asks the running ranks for their stacks. Returns the newest process of each rank, in order."""
        self._read()
        pids = list({number: pid for pid, number in self._numbers.items()}.values())
        ours = set(process_tree.descendants()) if pids else set()
        before = {pid: self._status(pid)[0] for pid in pids if pid in ours and process_tree.is_running(pid)}
        for pid in before:
            with contextlib.suppress(OSError):
                os.kill(pid, STACK_SIGNAL)
        sizes, deadline = before, time.monotonic() + _STACK_WAIT
        while before and time.monotonic() < deadline:
            time.sleep(0.05)
            previous, sizes = sizes, {pid: self._status(pid)[0] for pid in before}
            if sizes == previous and all(sizes[pid] > before[pid] for pid in before):
                break
        return sorted(map(self._rank, pids))

    def fallback(self) -> tuple[str, str] | None:
        """Returns the backend that the ranks used and the device's own, if they used only the host's."""
        self._read()
        groups = [group for pid in self._numbers for group in self._groups.get(pid, ())]
        used = {backend for group in groups for backend in group.backends}
        if used and used <= _HOST_BACKENDS and groups[0].own not in used:
            return " and ".join(sorted(used)), groups[0].own
        return None

    def skip_reason(self) -> str:
        """Returns why a rank has skipped the test, or an empty string."""
        self._read()
        return self._skip_reason

    def _read(self) -> None:
        for kind, pid, value in self._notes.new_notes():
            first, _, second = value.partition(" ")
            if kind == "rank":
                self._numbers.pop(int(pid), None)
                self._numbers[int(pid)] = int(first)
            elif kind == "group":
                backends = frozenset(each.rpartition(":")[2] for each in second.split(","))
                self._groups.setdefault(int(pid), set()).add(_Group(first, backends))
            elif kind == "killed":
                self._signals[int(first)] = int(second)
            else:
                self._skip_reason = value

    def _rank(self, pid: int) -> Rank:
        try:
            dump = decoded((self._folder / str(pid)).read_bytes())
        except OSError:
            dump = ""
        number = self._signals.get(pid, 0)
        if fatal := _FATAL_ERROR.search(dump):
            number = _FATAL_ERRORS[fatal[1]]
        # A launcher sends SIGKILL to a rank that outlives its SIGTERM. That rank has written its stacks.
        has_crashed = number in FATAL_SIGNALS or (number == signal.SIGKILL and not dump)
        return Rank(self._numbers[pid], pid, dump, number if has_crashed else 0)

    def _status(self, pid: int) -> tuple[int, int]:
        """Returns the size of a rank's file of stacks, and the time of its last change."""
        try:
            status = (self._folder / str(pid)).stat()
        except OSError:
            return 0, 0
        return status.st_size, status.st_mtime_ns
