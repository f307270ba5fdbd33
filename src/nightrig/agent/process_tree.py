"""Finds, reaps and kills the processes below the agent, and counts those killed for lack of memory."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_KILL_TIMEOUT = 1.5
"""How long to keep killing. A process that is stuck in a driver may never end."""
_EXIT_GRACE = 0.2
"""A test's clean-up may have sent a signal to a process without waiting for its end."""
_LIBRARY_HELPERS = re.compile(rb"multiprocessing\.resource_tracker|compile_worker|torch_shm_manager")
"""Python and torch start these on first use, and keep them for all later tests."""

_prctl = ctypes.CDLL(None).prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def adopt_orphans() -> None:
    """Makes the agent a subreaper, so that it stays the ancestor even of daemons that detach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def tie_to_agent() -> None:
    """Makes a new child die when the agent does, and be killed before the agent if memory runs out."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    # Where Yama restricts ptrace, this lets the agent's stack tools attach.
    _prctl(_PR_SET_PTRACER, os.getppid(), 0, 0, 0)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def reap() -> dict[int, int]:
    """Returns the wait status of each child that has ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    return ended


def descendants(spared: Collection[int] = ()) -> list[int]:
    """Returns the processes below the agent, parents first, without the spared ones and their children."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children[int(stat.read().rpartition(b")")[2].split()[1])].append(int(name))
    found = [os.getpid()]
    for pid in found:
        found += [child for child in children.pop(pid, ()) if child not in spared]
    return found[1:]


def ticks() -> int:
    """Returns the present time, in the unit in which the kernel records when a process started."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))


def left_running(since: int, runner: int, spared: Collection[int]) -> list[int]:
    """Returns the processes that started at the tick `since` or later, and do not end within a moment."""
    deadline = time.monotonic() + _EXIT_GRACE
    found = [pid for pid in descendants(spared) if pid != runner]
    while (found := [pid for pid in found if start_tick(pid) >= since]) and time.monotonic() < deadline:
        time.sleep(0.02)
    return found


def _status_fields(pid: int) -> list[bytes]:
    """Returns the fields of /proc/PID/stat that follow the command's name. The first is the state."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def is_running(pid: int) -> bool:
    try:
        return _status_fields(pid)[0] != b"Z"
    except (OSError, IndexError):
        return False


def start_tick(pid: int) -> int:
    """Returns when the process started, or -1 if it has ended or is the helper of a library."""
    try:
        fields = _status_fields(pid)
        command = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return -1
    state, started = fields[0], int(fields[19])
    return -1 if state == b"Z" or _LIBRARY_HELPERS.search(command) else started


def kill(spared: Collection[int] = ()) -> None:
    """Kills the agent's `descendants`."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    while (alive := descendants(spared)) and time.monotonic() < deadline:
        kill_each(alive)
        time.sleep(0.005)
        reap()


def kill_each(pids: Collection[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


_KILLS = re.compile(rb"^oom_kill (\d+)", re.MULTILINE)


class OomCounter:
    """Counts the out-of-memory kills in our cgroup. An exit status of 137 alone does not prove one."""

    def __init__(self) -> None:
        self._file: int | None = None
        with contextlib.suppress(OSError):
            path = next(filter(Path.exists, _counter_files()), None)
            self._file = os.open(path, os.O_RDONLY) if path else None

    def read(self) -> int:
        if self._file is None:
            return 0
        found = _KILLS.search(os.pread(self._file, 4096, 0))
        return int(found[1]) if found else 0


def _counter_files() -> list[Path]:
    """Returns where the counter may be: at the cgroup's path on a host, or at the root in a container."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" in groups:
        mount, group, name = "/sys/fs/cgroup/memory", groups["memory"], "memory.oom_control"
    else:
        mount, group, name = "/sys/fs/cgroup", groups.get("", ""), "memory.events"
    return [Path(mount + group, name), Path(mount, name)]
