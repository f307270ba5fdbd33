"""Finds out why a process died or hung, and records it. The rest of the agent calls only this module."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from nightrig.agent import process_tree, runners
from nightrig.agent.crashes import rank_stacks
from nightrig.agent.crashes.cores import Core, CoreFinder
from nightrig.agent.crashes.debug_tools import DebugTools
from nightrig.agent.crashes.evidence import CrashFolder, CrashInfo, CrashWriter, delete_core
from nightrig.agent.crashes.fatal_handler import FATAL_SIGNALS
from nightrig.agent.events import Events
from nightrig.agent.order import Order
from nightrig.agent.output import Output
from nightrig.agent.process import Process, ProcessExit, signal_name
from nightrig.agent.process_log import ProcessLog
from nightrig.agent.rank_log import RankLog
from nightrig.agent.text import decoded

_MOST_INSPECTED_PROCESSES = 4
_MOST_CORES_READ_DURING_A_TEST = 3
"""Reading a core takes seconds, and a test's children can write cores faster than that."""
_CORE_SETTLE_TIME = 0.5
"""A newer core may belong to a shell's last command. The shell then exits, and the crash is its own."""
_DUMP_WAIT = 1.0
_NO_CORE = "No core was found: its folder is read-only, was removed, or is not known."


class CrashSummary(NamedTuple):
    cause: str
    crash: str
    """The name of the crash's folder."""
    python_stack: str
    output: str
    ranks: str = ""
    """One line that names the rank that crashed or hung, if the test has ranks."""

    def after(self, message: str) -> str:
        """Returns the message, followed by the line on the ranks."""
        return f"{message}; {self.ranks}" if self.ranks else message


class CrashInvestigator:
    """`services` returns the processes that set-up left running. They are never inspected or killed."""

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
        ranks: RankLog,
        services: Callable[[], Collection[int]],
    ) -> None:
        self._output, self._ranks, self._services = output, ranks, services
        self._saved_ranks: set[int] = set()
        """The processes of the crashed ranks that have their folder."""
        self.rank_crash: CrashSummary | None = None
        """The crash of the running test's first rank that crashed, once it is recorded."""
        self._search_roots = [source, Path(env.get("TMPDIR") or tempfile.gettempdir())]
        self._tools = DebugTools(os.environ.get("NIGHTRIG_TOOLS"))
        self._cores = CoreFinder(order.cores, cwd, process_log)
        device_logs = cwd / env[order.log_variable] if order.log_variable in env else None
        self._writer = CrashWriter(outbox / "crashes", order, events, self._tools, device_logs)
        self._oom_counter = process_tree.OomCounter()
        self._earlier_oom_kills = 0
        self.dump_file = scratch / "dumps"
        """Where a runner's faulthandler writes."""
        self._dumps = self.dump_file.open("a+b", buffering=0)
        self._most_free_space = 0
        self._saved_children: list[CrashFolder] = []
        """The crashes of child processes that wait for their test to end, to be reported with its name."""
        self._deleted_cores: Counter[str] = Counter()

    def allow_cores(self) -> bool:
        """Sets the core size limit for the next process. Returns False if it cannot write a core."""
        self._cores.allow()
        return not self._cores.obstacle

    def watch(self, process: Process) -> None:
        """Keeps the cores of the process's children within the budget for as long as the process runs."""
        if not self._cores.obstacle:
            self._most_free_space = self._cores.free_space()
            process.periodic_task = lambda: self._enforce_budget(process)

    def after_exit(self, process: Process) -> None:
        """Records the cores that are left when the process and its children have ended."""
        self._record_children(self._cores.everywhere_visited(process), process, "", self._output.cut())

    def begin_test(self) -> None:
        """Notes that a test or step begins, so that earlier out-of-memory kills are not blamed on it."""
        self._earlier_oom_kills = self._oom_counter.read()
        self._ranks.begin_test()
        self.rank_crash = None

    def ran_out_of_memory(self) -> bool:
        """Returns whether the kernel has killed a process for lack of memory since the test began."""
        return self._oom_counter.read() > self._earlier_oom_kills

    def record(self, info: CrashInfo) -> str:
        """Records a fault that the caller found itself. Returns the name of the crash."""
        crash = self._writer.save(info)
        self._writer.report(crash)
        return crash.path.name

    def child_crashes(self, process: Process, test: str, output: str) -> str:
        """Records the crashes of the process's children in a test. Returns the first one's name, if any."""
        self._take_dump()
        cores = [core for core in self._cores.recent(process) if core.complete]
        return self._record_children(cores, process, test, output)

    def examine(self, process: Process, ending: ProcessExit, test: str, cause: str = "") -> CrashSummary:
        """Records why a process died or hung. If it still exists, this reads its stacks and then kills it."""
        number = ending.signal
        if not process.is_runner and ending.code > 128:
            number = ending.code - 128  # This is how a shell reports the signal of its last command.
        if number == signal.SIGKILL and self.ran_out_of_memory():
            cause = "out of memory"
        cause = cause or (signal_name(number) if number else ending.cause)
        hung = rank_stacks.compare(self._ranks.with_stacks()) if ending.timed_out else None
        live_stacks, dump = self._read_stacks(process, ending, hung.pid if hung else None)
        process_tree.kill(self._services())
        output = self._output.cut()
        core, note = None, ""
        if number in FATAL_SIGNALS or ending.dumped_core:
            core = self._own_core(process, number)
            if core is None:
                note = self._cores.obstacle or _NO_CORE
            if "Fatal Python error" in output:
                dump = dump or output
        thread = hung.pid if hung else ending.paused_thread or process.pid
        info = CrashInfo(cause, test, output, process.started, dump, live_stacks, thread, core, note=note)
        info, headline = info._replace(hung_ranks=hung), hung.headline if hung else ""
        # A command's status is that of a rank if the shell has started the ranks itself.
        if rank := next((rank for rank in self._ranks.crashed() if rank.signal == number), None):
            self._saved_ranks.add(rank.pid)
            info, headline = (
                info._replace(dump=rank.dump or dump, rank=rank.number),
                f"it was rank {rank.number}",
            )
        crash = self._writer.save(info)
        self._writer.report(crash)
        others = [other for other in self._cores.everywhere_visited(process) if other != core]
        self._record_children(others, process, test, output)
        self._output.say(crash.python_stack.rstrip())
        return CrashSummary(cause, crash.path.name, crash.python_stack, output, headline)

    def examine_hung_ranks(self, process: Process, test: str, output: str) -> CrashSummary | None:
        """Records where the ranks were when the suite's own time limit ended a test, if any was busy."""
        hung = rank_stacks.compare(self._ranks.with_stacks())
        if not hung:
            return None
        crash = self._writer.save(CrashInfo("timeout", test, output, process.started, hung_ranks=hung))
        self._writer.report(crash)
        self._output.say(crash.python_stack.rstrip())
        return CrashSummary("timeout", crash.path.name, crash.python_stack, output, hung.headline)

    def _own_core(self, process: Process, number: int) -> Core | None:
        """Returns the core of a runner, or of the command whose signal a shell reported."""

        def newest_match(cores: list[Core]) -> Core | None:
            if process.is_runner:
                return next((core for core in cores if core.pid == process.pid), None)
            return next((core for core in reversed(cores) if core.signal == number), None)

        core = newest_match(self._cores.everywhere_visited(process))
        return core or newest_match(self._cores.search(self._search_roots, process))

    def _enforce_budget(self, process: Process) -> None:
        """Takes the children's raw cores off the disk, if together they exceed what is left of the budget."""
        cores = self._cores.everywhere_visited(process)
        budget, free = self._writer.budget_left(), self._cores.free_space()
        self._most_free_space = max(self._most_free_space, free)
        if self._most_free_space - free > budget + sum(core.size for core in cores):
            self._most_free_space = free  # The missing space may be cores in folders that we do not know.
            cores = self._cores.search(self._search_roots, process)
        children = [core for core in cores if core.pid != process.pid]
        if sum(core.size for core in children) <= budget:
            return
        finished = [core for core in children if _is_finished(core)]
        readable = max(0, _MOST_CORES_READ_DURING_A_TEST - len(self._saved_children))
        for core in finished[readable:]:
            delete_core(core)
            self._deleted_cores[signal_name(core.signal)] += 1
        if finished and readable:
            self._save_child(finished[0], process)

    def _save_child(self, core: Core, process: Process) -> None:
        info = CrashInfo(signal_name(core.signal), "", "", process.started, core=core, child=True)
        if rank := self._ranks.find(core.pid):
            self._saved_ranks.add(rank.pid)
            info = info._replace(dump=rank.dump, rank=rank.number)
        self._saved_children.append(self._writer.save(info))

    def _save_ranks_without_core(self, process: Process) -> list[int]:
        """Saves each crashed rank that has no folder yet. Returns all crashed ranks, the earliest first."""
        crashed = self._ranks.crashed()
        for rank in [rank for rank in crashed if rank.pid not in self._saved_ranks]:
            self._saved_ranks.add(rank.pid)
            cause, note = signal_name(rank.signal), self._cores.obstacle or _NO_CORE
            if rank.signal == signal.SIGKILL:
                cause, note = "out of memory" if self.ran_out_of_memory() else cause, ""
            info = CrashInfo(
                cause, "", "", process.started, rank.dump, child=True, note=note, rank=rank.number
            )
            self._saved_children.append(self._writer.save(info))
        return [rank.number for rank in crashed]

    def _record_children(self, cores: list[Core], process: Process, test: str, output: str) -> str:
        for core in cores:
            self._save_child(core, process)
        crashed_ranks = self._save_ranks_without_core(process)
        crashes, self._saved_children = self._saved_children, []
        for cause, count in self._deleted_cores.items():
            note = f"{count} more core(s) of child processes were deleted unread, to keep to `cores.budget`."
            info = CrashInfo(cause, test, output, process.started, child=True, note=note)
            crashes.append(self._writer.save(info))
        self._deleted_cores.clear()
        for crash in crashes:
            crash.info = crash.info._replace(test=test, output=output)
            self._writer.report(crash)
        of_ranks = (crash for rank in crashed_ranks for crash in crashes if crash.info.rank == rank)
        if first := next(of_ranks, None):
            cause, stack = first.info.cause, first.python_stack
            headline = f"rank {first.info.rank} ended with {cause}"
            self.rank_crash = CrashSummary(cause, first.path.name, stack, output, headline)
            self._output.say(stack.rstrip())
        return crashes[0].path.name if crashes else ""

    def _read_stacks(self, process: Process, ending: ProcessExit, odd_rank: int | None) -> tuple[str, str]:
        """Returns the native stacks of a process that still exists, and what faulthandler wrote."""
        if ending.paused_thread:
            return self._tools.live_stacks(process.pid), self._take_dump()
        if not ending.timed_out:
            return "", self._take_dump()
        # It is often a child that hangs. Below a shell, the innermost process says the most.
        others = [pid for pid in process_tree.descendants(self._services()) if pid != process.pid]
        pids = [process.pid, *others] if process.is_runner else [*reversed(others), process.pid]
        pids.sort(key=lambda pid: pid != odd_rank)
        native = "".join(map(self._tools.live_stacks, pids[:_MOST_INSPECTED_PROCESSES]))
        return native, self._request_dump(process) if process.is_runner else ""

    def _request_dump(self, process: Process) -> str:
        """Asks a runner for its Python stacks, and waits until it has stopped writing them."""
        self._take_dump()
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, runners.DUMP_SIGNAL)
        dump, deadline = "", time.monotonic() + _DUMP_WAIT
        while time.monotonic() < deadline:
            time.sleep(0.05)
            more = self._take_dump()
            if dump and not more:
                break
            dump += more
        return dump

    def _take_dump(self) -> str:
        return decoded(self._dumps.readall())


def _is_finished(core: Core) -> bool:
    """Returns whether the kernel has stopped writing the core, and some time has passed since."""
    if time.time() - core.modified < _CORE_SETTLE_TIME:
        return False
    return core.complete or not os.path.exists(f"/proc/{core.pid}")
