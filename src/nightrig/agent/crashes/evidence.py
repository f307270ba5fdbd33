"""Writes a crash's folder and its event."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path
from typing import NamedTuple

from nightrig.agent.crashes import stacks
from nightrig.agent.crashes.cores import FILE_NAME, Core, CoreKeeper
from nightrig.agent.crashes.debug_tools import DebugTools
from nightrig.agent.events import Events
from nightrig.agent.text import DETAIL_LIMIT, clipped, valid

_DEVICE_LOGS = 20
_DEVICE_LOG_TAIL = 1 << 20


class CrashInfo(NamedTuple):
    """What is known of one death."""

    cause: str
    test: str
    output: str
    since: float
    """When the process started."""
    dump: str = ""
    """From faulthandler."""
    live_stacks: str = ""
    thread: int = 0
    core: Core | None = None
    child: bool = False
    note: str = ""


class Recorded(NamedTuple):
    name: str
    python_stack: str


class Evidence:
    def __init__(
        self,
        folder: Path,
        attempt: str,
        events: Events,
        tools: DebugTools,
        keeper: CoreKeeper,
        logs: Path | None,
    ) -> None:
        self._folder, self._attempt, self._device_logs = folder, attempt, logs
        self._events, self._tools, self._keeper = events, tools, keeper
        self._count = 0

    def record(self, scene: CrashInfo) -> Recorded:
        self._count += 1
        folder = self._folder / f"{self._attempt}-{self._count}"
        folder.mkdir(parents=True, exist_ok=True)
        core = scene.core
        raw = self._tools.core_stacks(core.path) if core else scene.live_stacks
        native = stacks.native_threads(raw, core.thread if core else scene.thread)
        python = stacks.python_threads(scene.dump) or stacks.python_only(native)
        # Where a hang happens to be, deep in native code, differs from one look to the next.
        signature = stacks.signature(scene.cause, python, [] if scene.cause == "timeout" else native)
        note = scene.note
        if core:
            note = self._keeper.keep(core, signature, folder)
            core.path.unlink(missing_ok=True)
        python_stack, native_stack = stacks.shown(python), stacks.shown(native)
        facts = {"cause": scene.cause, "test": scene.test, "signature": signature, "note": note}
        files = {
            "crash.txt": "".join(f"{name}: {value}\n" for name, value in facts.items() if value),
            "python-stack.txt": python_stack,
            "native-stack.txt": native_stack,
            "all-threads.txt": f"{scene.dump}\n{raw}".strip(),
            "output.txt": scene.output,
        }
        for name, text in files.items():
            if text:
                (folder / name).write_bytes(valid(text).encode())
        self._copy_device_logs(folder / "device-logs", scene.since)
        self._events.write(
            "crash",
            name=folder.name,
            child=scene.child,
            python_stack=clipped(python_stack, DETAIL_LIMIT),
            native_stack=clipped(native_stack, DETAIL_LIMIT),
            core=FILE_NAME if core and not note else "",
            **facts,
        )
        return Recorded(folder.name, python_stack)

    def _copy_device_logs(self, target: Path, since: float) -> None:
        """The ends of the newest logs that were written while the process lived."""
        if self._device_logs is None:
            return
        logs = []
        for path in self._device_logs.rglob("*"):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if stat.S_ISREG(status.st_mode) and status.st_mtime >= since - 0.05:
                    logs.append((status.st_mtime, status.st_size, path))
        for _, size, path in sorted(logs)[-_DEVICE_LOGS:]:
            copy = target / path.relative_to(self._device_logs)
            with contextlib.suppress(OSError), path.open("rb") as log:
                log.seek(max(0, size - _DEVICE_LOG_TAIL), os.SEEK_SET)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(log.read(_DEVICE_LOG_TAIL))
