"""Holds what every step of an attempt shares, and starts its processes."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from nightrig.agent import process_tree, runners
from nightrig.agent.claims import CLAIMS_VARIABLE
from nightrig.agent.crashes.investigator import CrashInvestigator
from nightrig.agent.events import FAILING, Events, Result
from nightrig.agent.order import Order
from nightrig.agent.output import Output, Search
from nightrig.agent.process import Process, child_alarm
from nightrig.agent.process_log import DeviceLog, ProcessLog
from nightrig.agent.rank_log import RankLog

_AGENT = Path(__file__).absolute().parent
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_NOT_INHERITED = (CLAIMS_VARIABLE, "NIGHTRIG_LIFELINE", "NIGHTRIG_TOOLS", "TORCH_DEVICE_BACKEND_AUTOLOAD")


class CheckFailed(Exception):
    """A set-up check failed, so the tests cannot be run or their results cannot be trusted."""

    def __init__(self, name: str, message: str, detail: str = "", crash: str = "") -> None:
        super().__init__(message)
        self.fields = {"name": name, "message": message, "detail": detail, "crash": crash}


class DeviceLost(Exception):
    """The device does not work, so nothing more can be said about the tests."""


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
        self.after_last_use: list[str] = []
        """The tests that did not fail since the device was last used or checked. They may have found none."""
        self.used_since = DeviceLog(log).used_since

    def doubt(self) -> None:
        """Requires a new check before the next test, as after a crash or a hang."""
        self.proved = not self.expected

    def observed(self, result: Result) -> Result:
        """Notes the result's use of the device. Returns it, with None for use that cannot be observed."""
        if not self.observable:
            return result._replace(used_device=None)
        if result.used_device and result.ran and result.outcome != "skipped":
            self.used, self.after_last_use = True, []
        elif self.used and result.outcome not in (*FAILING, "not_run"):
            self.after_last_use.append(result.id)
        return result


class AttemptContext:
    """The order, the folders, the logs and the time limit of one attempt."""

    def __init__(self, inbox: Path, outbox: Path, scratch: Path, events: Events) -> None:
        self.inbox, self.scratch, self.events = inbox, scratch, events
        self.order = order = Order(inbox / "order.json")
        self.source = Path(os.environ["NIGHTRIG_SOURCE"]).resolve()
        self.cwd = (self.source / order.cwd).resolve()
        self.artifacts = outbox / "artifacts"
        self.artifacts.mkdir(exist_ok=True)
        self.env = _environment(order, self.cwd, inbox, self.artifacts, scratch)
        self.output = Output(outbox / "output.log")
        self.process_log = ProcessLog(Path(self.env["NIGHTRIG_PROCESS_LOG"]))
        self.ranks = RankLog(Path(self.env["NIGHTRIG_RANKS"]))
        self.device = DeviceState(order, Path(self.env["NIGHTRIG_DEVICE_LOG"]))
        self.expected = Search(order.expect)
        self._met: dict[str, object] = self.met()
        self.deadline = time.monotonic() + order.timeout["job"]
        self.services: list[int] = []
        """The processes that set-up left running. They live until the attempt ends."""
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
            ranks=self.ranks,
            services=lambda: self.services,
        )
        self._alarm = child_alarm()

    def met(self) -> dict[str, object]:
        """Returns which of the suite's requirements its tests have met so far."""
        used = None if self.device.observable is False else self.device.used
        return {"device_used": used, "matched": list(self.expected.found)}

    def device_works(self, name: str, observable: bool, detector_problem: str) -> None:
        """Records that the device has passed a check."""
        self.device.proved, self.device.after_last_use = True, []
        if self.device.observable is not None:
            return
        self.device.observable = observable
        if name:
            self.events.write("facts", facts={"device_name": name})
        if not observable:
            reason = detector_problem or "no counter shows it"
            self.output.say(f"--- use of {self.order.device} cannot be observed: {reason}")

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
        """Returns the time at which a step of this length must end, which is never after the job's limit."""
        return min(time.monotonic() + seconds, self.deadline)

    def out_of_time(self) -> bool:
        return time.monotonic() >= self.deadline

    def overrun(self, limit: str) -> str:
        """Returns a message for a step that passed this time limit, or the job's own."""
        limit = "job" if self.out_of_time() else limit
        return f"stopped at the limit of {dict(self.order.timeout)[limit]:g} s (timeout.{limit})"

    def runner_command(self, task: str, **settings: object) -> list[str]:
        """Returns the command that starts a runner. `settings` are keys of `runners.RunnerSettings`."""
        path = self.scratch / "runner.json"
        common = {
            "source": str(self.source),
            "dumps": str(self.crashes.dump_file),
            "probes": self.device.expected,
            "parameters": self.order.selection["parameters"],
        }
        path.write_text(json.dumps({"task": task, **common, **settings}))
        return [sys.executable, str(Path(runners.__file__).with_name("__main__.py")), str(path)]

    def runner(self, task: str, *arguments: str, **settings: object) -> AbstractContextManager[Process]:
        handler = not self.crashes.allow_cores()
        command = [*self.runner_command(task, fatal_handler=handler, **settings), *arguments]
        return self._started(command, is_runner=True, has_fatal_handler=handler)

    def shell(self, script: str) -> AbstractContextManager[Process]:
        self.crashes.allow_cores()
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        return self._started(command, is_runner=False, has_fatal_handler=False)

    @contextmanager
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
        """Marks the start of a test or step, so that it is not blamed for earlier output or kills."""
        self.output.cut()
        self.crashes.begin_test()


def _environment(order: Order, cwd: Path, inbox: Path, artifacts: Path, scratch: Path) -> dict[str, str]:
    """Returns the environment variables that the suite runs with."""
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env.update(
        PWD=str(cwd),
        PYTHONHASHSEED=str(order.seed % 2**32),
        PYTHONUNBUFFERED="1",
        PYTHONFAULTHANDLER="1",
    )
    if order.log_variable:
        env[order.log_variable] = str(scratch / "device-logs")
        (scratch / "device-logs").mkdir()
    for name, value in order.env.items():
        if value is None:
            env.pop(name, None)
        elif name in _SEARCH_PATHS:
            env[name] = _join(value, env.get(name, ""))
        else:
            env[name] = value
    if order.constraints:
        constraints = scratch / "constraints.txt"
        constraints.write_text("\n".join(order.constraints) + "\n")
        for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT"):
            env[name] = f"{constraints} {env.get(name, '')}".strip()
    terms = {key: text for key, text in order.contract.items() if text}
    env.update(
        PYTHONPATH=_join(str(_AGENT / "startup"), env.get("PYTHONPATH", ""), str(_AGENT.parents[1])),
        NIGHTRIG_DEVICE=order.device,
        NIGHTRIG_SEED=str(order.seed),
        NIGHTRIG_ARTIFACTS=str(artifacts),
        NIGHTRIG_PREVIOUS=str(inbox / "previous"),
        NIGHTRIG_BACKEND=order.backend,
        NIGHTRIG_CONTRACT=json.dumps(terms) if terms else "",
        NIGHTRIG_PROCESS_LOG=str(scratch / "process-log"),
        NIGHTRIG_DEVICE_LOG=str(scratch / "device-use-log"),
        NIGHTRIG_RANKS=str(scratch / "ranks"),
    )
    return env


def _join(*paths: str) -> str:
    return os.pathsep.join(filter(None, paths))
