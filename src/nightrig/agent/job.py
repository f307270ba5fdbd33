"""What every step of an attempt shares, and the one way to start a process and to explain its death."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nightrig.agent import runners, tree
from nightrig.agent.cores import CoreFinder, CoreKeeper
from nightrig.agent.elf import Core
from nightrig.agent.environment import suite_environment
from nightrig.agent.events import Events
from nightrig.agent.evidence import Evidence, Scene
from nightrig.agent.memory import OomCounter
from nightrig.agent.order import Order
from nightrig.agent.output import Output, Search
from nightrig.agent.parking import FATAL
from nightrig.agent.process import Ending, Process, child_alarm, signal_name
from nightrig.agent.text import decoded
from nightrig.agent.tools import Tools
from nightrig.agent.trail import Trail

_INSPECTED_PROCESSES = 4
_DUMP_PATIENCE = 1.0


class CheckFailed(Exception):
    """The tests cannot be run, or cannot be believed, because of what the job was given."""

    def __init__(self, name: str, message: str, detail: str = "", crash: str = "") -> None:
        super().__init__(message)
        self.fields = {"name": name, "message": message, "detail": detail, "crash": crash}


class DeviceLost(Exception):
    """Nothing more can be said about the tests on this chip."""


class Death(NamedTuple):
    cause: str
    crash: str
    python_stack: str
    output: str


class Job:
    def __init__(self, inbox: Path, outbox: Path, scratch: Path, events: Events) -> None:
        self.inbox, self.scratch, self.events = inbox, scratch, events
        self.order = order = Order(inbox / "order.json")
        self.source = Path(os.environ["NIGHTRIG_SOURCE"]).resolve()
        self.cwd = (self.source / order.cwd).resolve()
        self.artifacts = outbox / "artifacts"
        self.artifacts.mkdir(exist_ok=True)
        self.env = suite_environment(order, self.cwd, inbox, self.artifacts, scratch)
        self.output = Output(outbox / "output.log")
        self.trail = Trail(Path(self.env["NIGHTRIG_TRAIL"]))
        self.expected = Search(order.expect)
        self._met: dict[str, object] = self.met()
        self.deadline = time.monotonic() + order.timeout["job"]
        self.services: list[int] = []
        """What set-up left running. It lives until the attempt ends."""
        self.wrong_torches: set[str] = set()
        self._tools = Tools(os.environ.get("NIGHTRIG_TOOLS"))
        self._cores = CoreFinder(order.cores, self.cwd, self.trail)
        keeper = CoreKeeper(order.cores, order.known_signatures, self._tools)
        logs = self.cwd / self.env[order.log_variable] if order.log_variable in self.env else None
        self.evidence = Evidence(outbox / "crashes", order.attempt, events, self._tools, keeper, logs)
        self._alarm = child_alarm()
        self._oom = OomCounter()
        self._oom_kills = 0
        self._dumps = (scratch / "dumps").open("a+b", buffering=0)

    def met(self) -> dict[str, object]:
        """Which of the suite's requirements its tests have met so far."""
        return {"device_used": self.trail.device_used(), "matched": list(self.expected.found)}

    def record_met(self) -> None:
        if (met := self.met()) != self._met:
            self._met = met
            self.events.write("met", **met)

    def record_check(self, failure: CheckFailed) -> None:
        self.events.write("check", **failure.fields)
        self.tell(failure)

    def tell(self, failure: Exception) -> None:
        self.output.say(f"--- {failure}")
        if self.order.interactive:
            print(f"nightrig: {failure}", file=sys.stderr)

    def limit(self, seconds: float) -> float:
        return min(time.monotonic() + seconds, self.deadline)

    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def overrun(self, limit: str) -> str:
        """Names the time limit that has just been passed."""
        limit = "job" if self.out_of_time() else limit
        return f"stopped at the limit of {dict(self.order.timeout)[limit]:g} s (timeout.{limit})"

    def runner_command(self, task: str, **settings: object) -> list[str]:
        """`settings` and the ones added here are `runners.Settings`."""
        path = self.scratch / "runner.json"
        common = {"source": str(self.source), "dumps": self._dumps.name, "probes": bool(self.order.torch)}
        path.write_text(json.dumps({"task": task, **common, **settings}))
        return [sys.executable, str(Path(runners.__file__).with_name("__main__.py")), str(path)]

    @contextlib.contextmanager
    def runner(self, task: str, arguments: Sequence[str] = (), **settings: object) -> Iterator[Process]:
        self._cores.allow()
        parks = bool(self._cores.obstacle)
        command = [*self.runner_command(task, parks=parks, **settings), *arguments]
        with self._started(command, talks=True, parks=parks) as process:
            yield process

    @contextlib.contextmanager
    def shell(self, script: str) -> Iterator[Process]:
        self._cores.allow()
        with self._started(
            ["bash", "-e", "-o", "pipefail", "-c", script], talks=False, parks=False
        ) as process:
            yield process

    @contextlib.contextmanager
    def _started(self, command: list[str], *, talks: bool, parks: bool) -> Iterator[Process]:
        self.mark()
        process = Process(command, self.cwd, self.env, self.output, self._alarm, talks=talks, parks=parks)
        yield process
        tree.kill(self.services)
        process.close()
        self._record_children(self._cores.remaining(process), process, "", self.output.cut())

    def mark(self) -> None:
        """A test or step begins: earlier output and out-of-memory kills are not its own."""
        self.output.cut()
        self._oom_kills = self._oom.read()

    def ran_out_of_memory(self) -> bool:
        return self._oom.read() > self._oom_kills

    def child_crashes(self, process: Process, test: str, output: str) -> str:
        """Records the cores that the process's children left. Gives the first crash's name."""
        self._take_dump()
        cores = self._cores.recent(process)
        return self._record_children(cores, process, test, output) if cores else ""

    def examine(self, process: Process, ending: Ending, test: str, cause: str = "") -> Death:
        """Takes the stacks of a process that is still there, kills it, and records the evidence."""
        number = ending.signal or (ending.code - 128 if not process.talks and ending.code > 128 else 0)
        if number == signal.SIGKILL and self.ran_out_of_memory():
            cause = "out of memory"
        cause = cause or (signal_name(number) if number else ending.cause)
        live, dump = self._inspect(process, ending) if ending.alive else ("", self._take_dump())
        tree.kill(self.services)
        output = self.output.cut()
        fatal = number in FATAL or ending.dumped
        cores = self._cores.remaining(process)
        own = self._own_core(cores, process, number) if fatal else None
        note = ""
        if fatal and not own:
            note = self._cores.obstacle or "No core was found: its folder was unwritable, removed or unknown."
        thread = ending.parked_thread or process.pid
        if fatal and "Fatal Python error" in output:
            dump = dump or output
        scene = Scene(cause, test, output, process.started, dump, live, thread, own, note=note)
        recorded = self.evidence.record(scene)
        self._record_children([core for core in cores if core != own], process, test, output)
        self.output.say(recorded.python_stack.rstrip())
        return Death(cause, recorded.name, recorded.python_stack, output)

    def _own_core(self, cores: list[Core], process: Process, number: int) -> Core | None:
        """A shell reports the signal of its last command as its own status."""

        def pick(found: list[Core]) -> Core | None:
            fitting = (core.pid == process.pid if process.talks else core.signal == number for core in found)
            return next((core for core, fits in zip(found, fitting) if fits), None)

        return (
            pick(cores)
            or pick(self._cores.search(self.source, process))
            or pick(self._cores.search(Path(self.env.get("TMPDIR") or tempfile.gettempdir()), process))
        )

    def _record_children(self, cores: list[Core], process: Process, test: str, output: str) -> str:
        scenes = [
            Scene(signal_name(core.signal), test, output, process.started, core=core, child=True)
            for core in cores
        ]
        return next(iter([self.evidence.record(scene).name for scene in scenes]), "")

    def _inspect(self, process: Process, ending: Ending) -> tuple[str, str]:
        """The stack tools' view and faulthandler's. A hang is often a child's, so children count too."""
        if ending.parked_thread:
            return self._tools.live_stacks(process.pid), self._take_dump()
        others = [pid for pid in tree.descendants(self.services) if pid != process.pid]
        pids = [process.pid, *others] if process.talks else [*reversed(others), process.pid]
        live = "".join(map(self._tools.live_stacks, pids[:_INSPECTED_PROCESSES]))
        return live, self._request_dump(process) if process.talks else ""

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
