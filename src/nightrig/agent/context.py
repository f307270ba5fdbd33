"""What every step of an attempt shares, and the one way to start a process and to explain its death."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.agent import process_tree, runners
from nightrig.agent.crashes.investigator import CrashInvestigator
from nightrig.agent.environment import suite_environment
from nightrig.agent.events import Events, Result
from nightrig.agent.order import Order
from nightrig.agent.output import Output, Search
from nightrig.agent.process import Process, child_alarm
from nightrig.agent.process_log import DeviceLog, ProcessLog


class CheckFailed(Exception):
    """The tests cannot be run, or cannot be believed, because of what the job was given."""

    def __init__(self, name: str, message: str, detail: str = "", crash: str = "") -> None:
        super().__init__(message)
        self.fields = {"name": name, "message": message, "detail": detail, "crash": crash}


class DeviceLost(Exception):
    """Nothing more can be said about the tests on this chip."""


class DeviceState:
    """What the attempt knows about its device: whether it works, and whether tests have used it."""

    def __init__(self, order: Order, log: Path) -> None:
        self.expected = order.device != "cpu" and bool(order.torch)
        """True if the job has an accelerator to check."""
        self.proved = not self.expected
        """No test may start while this is False."""
        self.observable: bool | None = None
        """Whether the backend shows its use. None until the first check."""
        self.used = False
        self.used_since = DeviceLog(log).used_since

    def doubt(self) -> None:
        """Requires a new check before the next test, as after a crash or a hang."""
        self.proved = not self.expected

    def observed(self, result: Result) -> Result:
        """Notes the result's use of the device. Returns it, with None for use that cannot be observed."""
        if not self.observable:
            return result._replace(used_device=None)
        if result.used_device and result.ran and result.outcome != "skipped":
            self.used = True
        return result


class AttemptContext:
    def __init__(self, inbox: Path, outbox: Path, scratch: Path, events: Events) -> None:
        self.inbox, self.scratch, self.events = inbox, scratch, events
        self.order = order = Order(inbox / "order.json")
        self.source = Path(os.environ["NIGHTRIG_SOURCE"]).resolve()
        self.cwd = (self.source / order.cwd).resolve()
        self.artifacts = outbox / "artifacts"
        self.artifacts.mkdir(exist_ok=True)
        self.env = suite_environment(order, self.cwd, inbox, self.artifacts, scratch)
        self.output = Output(outbox / "output.log")
        self.process_log = ProcessLog(Path(self.env["NIGHTRIG_PROCESS_LOG"]))
        self.device = DeviceState(order, Path(self.env["NIGHTRIG_DEVICE_LOG"]))
        self.expected = Search(order.expect)
        self._met: dict[str, object] = self.met()
        self.deadline = time.monotonic() + order.timeout["job"]
        self.services: list[int] = []
        """What set-up left running. It lives until the attempt ends."""
        self.wrong_torches: set[str] = set()
        self.crashes = CrashInvestigator(
            order,
            source=self.source,
            cwd=self.cwd,
            env=self.env,
            outbox=outbox,
            scratch=scratch,
            events=events,
            output=self.output,
            process_log=self.process_log,
            services=lambda: self.services,
        )
        self._alarm = child_alarm()

    def met(self) -> dict[str, object]:
        """Which of the suite's requirements its tests have met so far."""
        used = None if self.device.observable is False else self.device.used
        return {"device_used": used, "matched": list(self.expected.found)}

    def device_works(self, name: str, observable: bool) -> None:
        """Records that the device has passed a check."""
        self.device.proved = True
        if self.device.observable is not None:
            return
        self.device.observable = observable
        if name:
            self.events.write("facts", facts={"device_name": name})
        if not observable:
            self.output.say(
                f"--- use of {self.order.device} cannot be observed: it has no allocator counters"
            )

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
        common = {
            "source": str(self.source),
            "dumps": str(self.crashes.dump_file),
            "probes": self.device.expected,
            "parameters": self.order.selection["parameters"],
        }
        path.write_text(json.dumps({"task": task, **common, **settings}))
        return [sys.executable, str(Path(runners.__file__).with_name("__main__.py")), str(path)]

    @contextlib.contextmanager
    def runner(self, task: str, arguments: Sequence[str] = (), **settings: object) -> Iterator[Process]:
        handler = not self.crashes.allow_cores()
        command = [*self.runner_command(task, fatal_handler=handler, **settings), *arguments]
        with self._started(command, is_runner=True, has_fatal_handler=handler) as process:
            yield process

    @contextlib.contextmanager
    def shell(self, script: str) -> Iterator[Process]:
        self.crashes.allow_cores()
        with self._started(
            ["bash", "-e", "-o", "pipefail", "-c", script], is_runner=False, has_fatal_handler=False
        ) as process:
            yield process

    @contextlib.contextmanager
    def _started(self, command: list[str], *, is_runner: bool, has_fatal_handler: bool) -> Iterator[Process]:
        self.mark()
        process = Process(
            command,
            self.cwd,
            self.env,
            self.output,
            self._alarm,
            is_runner=is_runner,
            has_fatal_handler=has_fatal_handler,
        )
        self.crashes.watch(process)
        yield process
        process_tree.kill(self.services)
        process.close()
        self.crashes.after_exit(process)

    def mark(self) -> None:
        """A test or step begins: earlier output and out-of-memory kills are not its own."""
        self.output.cut()
        self.crashes.begin_test()
