"""Finds out why a process died or hung, and records it. The rest of the agent calls only this module."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from nightrig.agent import process_tree, runners
from nightrig.agent.crashes.cores import Core, CoreFinder, CoreKeeper
from nightrig.agent.crashes.debug_tools import DebugTools
from nightrig.agent.crashes.evidence import CrashInfo, Evidence
from nightrig.agent.crashes.fatal_handler import FATAL_SIGNALS
from nightrig.agent.events import Events
from nightrig.agent.order import Order
from nightrig.agent.output import Output
from nightrig.agent.process import Process, ProcessExit, signal_name
from nightrig.agent.process_log import ProcessLog
from nightrig.agent.text import decoded

_INSPECTED_PROCESSES = 4
_DUMP_PATIENCE = 1.0


class CrashSummary(NamedTuple):
    cause: str
    crash: str
    python_stack: str
    output: str


class CrashInvestigator:
    def __init__(
        self,
        order: Order,
        *,
        source: Path,
        cwd: Path,
        env: Mapping[str, str],
        outbox: Path,
        scratch: Path,
        events: Events,
        output: Output,
        process_log: ProcessLog,
        services: Callable[[], Collection[int]],
    ) -> None:
        self.source, self.env, self.output, self._services = source, env, output, services
        self._tools = DebugTools(os.environ.get("NIGHTRIG_TOOLS"))
        self._cores = CoreFinder(order.cores, cwd, process_log)
        keeper = CoreKeeper(order.cores, order.known_signatures, self._tools)
        logs = cwd / env[order.log_variable] if order.log_variable in env else None
        self.evidence = Evidence(outbox / "crashes", order.attempt, events, self._tools, keeper, logs)
        self._oom = process_tree.OomCounter()
        self._oom_kills = 0
        self.dump_file = scratch / "dumps"
        self._dumps = self.dump_file.open("a+b", buffering=0)

    def allow_cores(self) -> bool:
        """Sets the core size limit for the next process. Returns False if it cannot write a core."""
        self._cores.allow()
        return not self._cores.obstacle

    def watch(self, process: Process) -> None:
        """Starts to look after the cores of a process that has just started."""

    def after_exit(self, process: Process) -> None:
        """Records the cores that are left when the process and its children have ended."""
        self._record_children(self._cores.remaining(process), process, "", self.output.cut())

    def begin_test(self) -> None:
        """Notes that a test or step begins, so that earlier out-of-memory kills are not blamed on it."""
        self._oom_kills = self._oom.read()

    def record(self, crash: CrashInfo) -> str:
        """Records a fault that the caller found itself. Returns the name of the crash."""
        return self.evidence.record(crash).name

    def ran_out_of_memory(self) -> bool:
        return self._oom.read() > self._oom_kills

    def child_crashes(self, process: Process, test: str, output: str) -> str:
        """Records the cores that the process's children left. Gives the first crash's name."""
        self._take_dump()
        cores = self._cores.recent(process)
        return self._record_children(cores, process, test, output) if cores else ""

    def examine(self, process: Process, ending: ProcessExit, test: str, cause: str = "") -> CrashSummary:
        """Takes the stacks of a process that is still there, kills it, and records the evidence."""
        number = ending.signal or (ending.code - 128 if not process.is_runner and ending.code > 128 else 0)
        if number == signal.SIGKILL and self.ran_out_of_memory():
            cause = "out of memory"
        cause = cause or (signal_name(number) if number else ending.cause)
        live, dump = self._inspect(process, ending) if ending.alive else ("", self._take_dump())
        process_tree.kill(self._services())
        output = self.output.cut()
        fatal = number in FATAL_SIGNALS or ending.dumped
        cores = self._cores.remaining(process)
        own = self._own_core(cores, process, number) if fatal else None
        note = ""
        if fatal and not own:
            note = self._cores.obstacle or "No core was found: its folder was unwritable, removed or unknown."
        thread = ending.parked_thread or process.pid
        if fatal and "Fatal Python error" in output:
            dump = dump or output
        scene = CrashInfo(cause, test, output, process.started, dump, live, thread, own, note=note)
        recorded = self.evidence.record(scene)
        self._record_children([core for core in cores if core != own], process, test, output)
        self.output.say(recorded.python_stack.rstrip())
        return CrashSummary(cause, recorded.name, recorded.python_stack, output)

    def _own_core(self, cores: list[Core], process: Process, number: int) -> Core | None:
        """A shell reports the signal of its last command as its own status."""

        def pick(found: list[Core]) -> Core | None:
            fitting = (
                core.pid == process.pid if process.is_runner else core.signal == number for core in found
            )
            return next((core for core, fits in zip(found, fitting) if fits), None)

        return (
            pick(cores)
            or pick(self._cores.search(self.source, process))
            or pick(self._cores.search(Path(self.env.get("TMPDIR") or tempfile.gettempdir()), process))
        )

    def _record_children(self, cores: list[Core], process: Process, test: str, output: str) -> str:
        scenes = [
            CrashInfo(signal_name(core.signal), test, output, process.started, core=core, child=True)
            for core in cores
        ]
        return next(iter([self.evidence.record(scene).name for scene in scenes]), "")

    def _inspect(self, process: Process, ending: ProcessExit) -> tuple[str, str]:
        """The stack tools' view and faulthandler's. A hang is often a child's, so children count too."""
        if ending.parked_thread:
            return self._tools.live_stacks(process.pid), self._take_dump()
        others = [pid for pid in process_tree.descendants(self._services()) if pid != process.pid]
        pids = [process.pid, *others] if process.is_runner else [*reversed(others), process.pid]
        live = "".join(map(self._tools.live_stacks, pids[:_INSPECTED_PROCESSES]))
        return live, self._request_dump(process) if process.is_runner else ""

    def _request_dump(self, process: Process) -> str:
        self._take_dump()
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, runners.DUMP_SIGNAL)
        dump, deadline = "", time.monotonic() + _DUMP_PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = self._take_dump()
            if dump and not more:
                break
            dump += more
        return dump

    def _take_dump(self) -> str:
        return decoded(self._dumps.readall())
