"""Writes each crash's folder and event, and keeps the cores that fit in the budget."""

from __future__ import annotations

import contextlib
import shutil
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nightrig.agent.crashes import stacks
from nightrig.agent.crashes.cores import RESERVED_SPACE, Core
from nightrig.agent.crashes.debug_tools import DebugTools
from nightrig.agent.crashes.rank_stacks import RankComparison
from nightrig.agent.events import Events
from nightrig.agent.order import Order
from nightrig.agent.text import DETAIL_LIMIT, clipped, valid

_CORE_FILE = "core.zst"
_FRAMES_BESIDE_RANKS = 10
_MOST_DEVICE_LOGS = 20
_DEVICE_LOG_TAIL = 1 << 20
_CLOCK_TOLERANCE = 0.05


class CrashInfo(NamedTuple):
    """What is known about one crash or hang."""

    cause: str
    test: str
    output: str
    since: float
    """When the process started."""
    dump: str = ""
    """What faulthandler wrote."""
    live_stacks: str = ""
    thread: int = 0
    core: Core | None = None
    child: bool = False
    note: str = ""
    rank: int | None = None
    """The rank that crashed."""
    hung_ranks: RankComparison | None = None


@dataclass
class CrashFolder:
    """A crash whose stacks and core are saved. Its event may not be written yet."""

    path: Path
    info: CrashInfo
    signature: str
    python_stack: str
    native_stack: str
    note: str
    core_size: int = 0
    reported: bool = False


class CrashWriter:
    def __init__(
        self, folder: Path, order: Order, events: Events, tools: DebugTools, device_logs: Path | None
    ) -> None:
        self._folder, self._order, self._device_logs = folder, order, device_logs
        self._events, self._tools = events, tools
        self._count = 0
        self._with_core: list[CrashFolder] = []

    def budget_left(self) -> int:
        return self._order.cores["budget"] - sum(crash.core_size for crash in self._with_core)

    def save(self, info: CrashInfo) -> CrashFolder:
        """Saves the stacks, the core and the device's logs in a new folder, and deletes the raw core."""
        self._count += 1
        path = self._folder / f"{self._order.attempt}-{self._count}"
        path.mkdir(parents=True, exist_ok=True)
        core = info.core
        all_threads = self._tools.core_stacks(core.path) if core else info.live_stacks
        native = stacks.native_threads(all_threads, core.thread if core else info.thread)
        python = stacks.python_threads(info.dump) or stacks.python_only(native)
        python_stack, dumps = stacks.shown(python), info.dump
        if ranks := info.hung_ranks:
            own = f"\nThe test's own process\n{stacks.shown(python, _FRAMES_BESIDE_RANKS)}" if dumps else ""
            python, python_stack, dumps = ranks.threads, ranks.text + own, ranks.dumps + dumps
        elif info.rank is not None:
            python_stack = f"Rank {info.rank}, ended with {info.cause}\n{python_stack}"
        # The native frames of a hang differ each time that they are read.
        signature = stacks.signature(info.cause, python, [] if info.cause == "timeout" else native)
        crash = CrashFolder(path, info, signature, python_stack, stacks.shown(native), info.note)
        if core:
            crash.note = self._keep_core(crash, core)
            delete_core(core)
        _write(path / "python-stack.txt", crash.python_stack)
        _write(path / "native-stack.txt", crash.native_stack)
        _write(path / "all-threads.txt", f"{dumps}\n{all_threads}".strip())
        if self._device_logs:
            _copy_new_logs(self._device_logs, path / "device-logs", info.since)
        return crash

    def report(self, crash: CrashFolder) -> None:
        """Writes the crash's summary and its event. A later event for the same crash replaces this one."""
        info = crash.info
        facts = {"cause": info.cause, "test": info.test, "signature": crash.signature, "note": crash.note}
        _write(crash.path / "crash.txt", "".join(f"{key}: {text}\n" for key, text in facts.items() if text))
        _write(crash.path / "output.txt", info.output)
        self._events.write(
            "crash",
            name=crash.path.name,
            child=info.child,
            python_stack=clipped(crash.python_stack, DETAIL_LIMIT),
            native_stack=clipped(crash.native_stack, DETAIL_LIMIT),
            core=_CORE_FILE if crash.core_size else "",
            **facts,
        )
        crash.reported = True

    def _keep_core(self, crash: CrashFolder, core: Core) -> str:
        """Compresses the core into the crash's folder. Returns why it did not, or an empty string.

        The crash of a test's own process matters most, so the cores of child processes make room for it.
        """
        replaceable = [kept for kept in self._with_core if kept.info.child and not crash.info.child]
        signatures = [kept.signature for kept in self._with_core if kept not in replaceable]
        if not core.complete:
            return "The core is incomplete: it is larger than the free disk space or the size limit allows."
        one_each = self._order.cores["keep"] == "signature"
        if one_each and crash.signature in (*self._order.known_signatures, *signatures):
            return "An earlier crash with this signature has a core. `cores.keep: all` keeps every one."
        if not self._tools.has("zstandard"):
            return "The core was not kept: the job's tools lack zstandard, which compresses it."
        target = crash.path / _CORE_FILE
        budget = self.budget_left() + sum(kept.core_size for kept in replaceable)
        space = shutil.disk_usage(crash.path).free - RESERVED_SPACE
        if not self._tools.compress(core.path, target, min(budget, space)):
            if space < budget:
                return "The core was not kept: the disk is too full."
            return f"The core does not fit in the {budget:,} bytes that are left of `cores.budget`."
        crash.core_size = target.stat().st_size
        self._with_core.append(crash)
        while self.budget_left() < 0 and replaceable:
            self._give_up_core(replaceable.pop(), crash)
        return ""

    def _give_up_core(self, crash: CrashFolder, needed_by: CrashFolder) -> None:
        self._with_core.remove(crash)
        (crash.path / _CORE_FILE).unlink(missing_ok=True)
        crash.core_size = 0
        crash.note = f"The core was deleted so that the core of {needed_by.path.name} fits in `cores.budget`."
        if crash.reported:
            self.report(crash)


def delete_core(core: Core) -> None:
    """Deletes a raw core. The test may have deleted it already, or made its folder read-only."""
    with contextlib.suppress(OSError):
        core.path.unlink()


def _write(path: Path, text: str) -> None:
    if text:
        path.write_bytes(valid(text).encode())


def _copy_new_logs(source: Path, target: Path, since: float) -> None:
    """Copies the ends of the newest logs that were written after `since`."""
    logs = []
    for path in source.rglob("*"):
        with contextlib.suppress(OSError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_mtime >= since - _CLOCK_TOLERANCE:
                logs.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(logs)[-_MOST_DEVICE_LOGS:]:
        copy = target / path.relative_to(source)
        with contextlib.suppress(OSError), path.open("rb") as log:
            log.seek(max(0, size - _DEVICE_LOG_TAIL))
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(log.read(_DEVICE_LOG_TAIL))
