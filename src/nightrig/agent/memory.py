"""Counts the kernel's out-of-memory kills in our cgroup. An exit status of 137 alone proves nothing."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_KILLS = re.compile(rb"^oom_kill (\d+)", re.MULTILINE)


class OomCounter:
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
    """A container sees its own cgroup at the root of the mount; a host sees it at its full path."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = dict(line.split(":", 2)[1:] for line in lines)
    if "memory" in groups:
        mount, group, name = "/sys/fs/cgroup/memory", groups["memory"], "memory.oom_control"
    else:
        mount, group, name = "/sys/fs/cgroup", groups.get("", ""), "memory.events"
    return [Path(mount + group, name), Path(mount, name)]
