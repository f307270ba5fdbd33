"""Recognizes a failure for lack of a resource, and finds the earlier tests that still hold that resource."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
import resource
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from nightrig.agent import process_tree
from nightrig.agent.events import Result

MEMORY, PORT, FILES = "device memory", "a port", "file descriptors"

_ERRORS = {
    MEMORY: re.compile(
        r"\b(?:NPU|CUDA|HIP|XPU|sim) (?:error: )?out of memory|OutOfMemoryError"
        r"|\bEL0004\b|(?:error code is|ret is) 207001\b"  # CANN, for memory that torch does not allocate
        r"|_STATUS_ALLOC_FAILED|OUT_OF_DEVICE_MEMORY|RESOURCE_EXHAUSTED: (?:Out of memory|Error allocating)"
    ),
    PORT: re.compile(r"[Aa]ddress already in use|EADDRINUSE|Failed to bind the IP port|_Bind_IP_Port"),
    FILES: re.compile(r"Too many open files"),
}
_CHILD_FAILED = re.compile(
    r"CalledProcessError|ChildFailedError|ProcessExitedException|returncode|exit ?code|exited with"
)
_ERROR_LINE = re.compile(r"^[^\s>].*", re.MULTILINE)
"""A line of a traceback that is not source code."""
_LISTENING = "0A"
_MOST_NAMED = 3


def lacked_resource(result: Result) -> str:
    """Returns the resource that a failed test could not get, or an empty string.

    The output counts only if a child process failed, since a test may print such an error and recover.
    """
    if result.outcome not in ("failed", "error"):
        return ""
    text = "\n".join([result.message, *_ERROR_LINE.findall(result.detail)])
    return resource_in(text) or (resource_in(result.output) if _CHILD_FAILED.search(text) else "")


def resource_in(error: str) -> str:
    """Returns the resource whose lack the error reports, or an empty string."""
    return next((name for name, pattern in _ERRORS.items() if pattern.search(error)), "")


class ShortageCause(NamedTuple):
    """Says whether earlier tests can have caused a lack of a resource."""

    text: str
    is_leak: bool = False


class Holdings:
    """Keeps track of what each test of one runner process has left behind."""

    def __init__(self, pid: int, services: Collection[int]) -> None:
        """`services` are the processes of the suite's set-up, which belong to no test."""
        self._pid, self._services = pid, services
        self._tests: list[str] = []
        self._start_ticks: list[int] = []
        self._opened_by: dict[str, str] = {}
        """The test that opened each of the runner's descriptors. It is empty for those that no test did."""
        self._memory: int | None = None
        self._memory_kept: list[tuple[str, int]] = []
        """Each growth of device memory that is not yet freed, with its test. The newest is last."""

    def before(self, test: str, tick: int, memory: int | None) -> None:
        """Charges the previous test with what is new. `memory` is what the runner holds on the device now."""
        previous = self._tests[-1] if self._tests else ""
        descriptors = _descriptors(self._pid)
        self._opened_by = {each: self._opened_by.get(each, previous) for each in descriptors}
        if previous and memory is not None:
            self._charge_memory(previous, memory - (self._memory or 0))
        self._memory = memory
        self._tests.append(test)
        self._start_ticks.append(tick)

    def _charge_memory(self, test: str, growth: int) -> None:
        """A counter does not say whose memory was freed, so this assumes that it was the newest."""
        while growth < 0 and self._memory_kept:
            test, size = self._memory_kept.pop()
            growth += size
        if growth > 0:
            self._memory_kept.append((test, growth))

    def diagnose(self, lacked: str, error: str) -> ShortageCause:
        """Returns what the tests before the running one hold of the resource that it lacked."""
        earlier = len(set(self._tests) - {self._tests[-1]})
        if not earlier:
            return ShortageCause("no test ran before it in its process")
        if lacked == MEMORY:
            held = self._held_memory() or self._held_processes()
        else:
            held = self._held_ports(error) if lacked == PORT else self._held_files()
        if held:
            more = f"; and {len(held) - _MOST_NAMED} more" if len(held) > _MOST_NAMED else ""
            return ShortageCause("; ".join(held[:_MOST_NAMED]) + more, is_leak=True)
        if lacked == MEMORY and self._memory is None:
            text = f"{earlier} test(s) ran before it, and no counter shows how much device memory they kept"
            return ShortageCause(text, is_leak=True)
        return ShortageCause(f"none of the {earlier} test(s) before it was seen to keep {lacked}")

    def allow_more_files(self) -> None:
        """Raises the runner's limit on open files, so that it can tear down its fixtures and end normally."""
        with contextlib.suppress(OSError):
            hard = resource.prlimit(self._pid, resource.RLIMIT_NOFILE)[1]
            resource.prlimit(self._pid, resource.RLIMIT_NOFILE, (hard, hard))

    def _is_earlier(self, test: str) -> bool:
        return test not in ("", self._tests[-1])

    def _held_memory(self) -> list[str]:
        kept: Counter[str] = Counter()
        for test, size in self._memory_kept:
            kept[test] += size
        return [
            f"{test} kept {_size(size)} of device memory"
            for test, size in kept.most_common()
            if self._is_earlier(test)
        ]

    def _held_files(self) -> list[str]:
        kept = Counter(filter(self._is_earlier, self._opened_by.values()))
        return [f"{test} kept {count} file descriptor(s) open" for test, count in kept.most_common()]

    def _held_processes(self) -> list[str]:
        kept = Counter(self._started_by().values())
        return [f"{test} left {count} process(es) running" for test, count in kept.most_common()]

    def _held_ports(self, error: str) -> list[str]:
        """Names the holder of the port that the error gives, or else of every port that is still open."""
        owners = {(self._pid, each): test for each, test in self._opened_by.items() if self._is_earlier(test)}
        for pid, test in self._started_by().items():
            owners.update({(pid, each): test for each in _descriptors(pid)})
        listening, ports = _listening_ports(), dict[str, str]()
        for (pid, descriptor), test in owners.items():
            with contextlib.suppress(OSError, KeyError):
                ports.setdefault(listening[os.readlink(f"/proc/{pid}/fd/{descriptor}")], test)
        numbers = set(re.findall(r"\d+", error))
        named = [port for port in ports if port in numbers] or list(ports)
        return [f"{ports[port]} kept port {port} open" for port in named]

    def _started_by(self) -> dict[int, str]:
        """Returns the processes that earlier tests started and that still run, each with its test."""
        found = {}
        for pid in process_tree.descendants(self._services):
            tick = process_tree.start_tick(pid)
            if pid != self._pid and (place := bisect.bisect_right(self._start_ticks, tick)):
                found[pid] = self._tests[place - 1]
        return {pid: test for pid, test in found.items() if self._is_earlier(test)}


def _descriptors(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return []


def _listening_ports() -> dict[str, str]:
    """Returns the port of each listening TCP socket, by the name that a descriptor's link gives it."""
    ports = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path("/proc/net", table).read_text().splitlines()[1:]):
                address, state, inode = row[1], row[3], row[9]
                if state == _LISTENING:
                    ports[f"socket:[{inode}]"] = str(int(address.rpartition(":")[2], 16))
    return ports


def _size(size: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} bytes"
