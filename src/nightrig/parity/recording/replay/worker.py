"""A process that checks calls on one chip, and the supervisor's handle on it.

The worker says READY, is sent a call, says which side is running as that changes, and sends a `Result`.
It says READY again only if its device still works.
"""

import faulthandler
import multiprocessing
import os
import resource
import signal
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from nightrig.parity.exits import ending
from nightrig.parity.recording.calls import Call
from nightrig.parity.recording.replay.chips import Chip
from nightrig.parity.recording.replay.results import CRASHED, INCOMPARABLE, TIMEOUT, Result, Settings

READY = "ready"
STARTUP_SECONDS = 600.0
GRACE_SECONDS = 5.0
"""For a worker to end itself, with its stacks in the log, before it is killed."""


class Worker:
    def __init__(self, chip: Chip, settings: Settings, mixed: bool) -> None:
        self.chip, self.settings = chip, settings
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, chip, settings, mixed), daemon=True)
        self.process.start()
        theirs.close()
        self.started = False
        self.on_device = False
        self.complaint = ""
        self.since = time.monotonic()

    @property
    def deadline(self) -> float:
        return self.since + (self.settings.timeout + GRACE_SECONDS if self.started else STARTUP_SECONDS)

    def send(self, call: Call) -> None:
        self.on_device, self.since = True, time.monotonic()
        with suppress(OSError):  # Its death is noticed at the next read.
            self.connection.send(call)

    def stop(self) -> int:
        self.process.kill()
        self.process.join(GRACE_SECONDS)  # A process that is stuck in a driver cannot be killed.
        self.connection.close()
        return -signal.SIGKILL if self.process.exitcode is None else self.process.exitcode

    def post_mortem(self) -> Result:
        """Stops a worker that has closed its pipe or is overdue, and says what that means for its call."""
        late = time.monotonic() - self.since >= self.settings.timeout
        self.process.join(0 if late else GRACE_SECONDS)
        status = self.stop()
        what = f"did not finish in {self.settings.timeout:g} s" if late else ending(status)
        where = f"see {log_of(self.chip, Path())}"
        if not self.started:
            return Result(CRASHED, self.complaint or f"its worker {ending(status)}; {where}")
        if not self.on_device:
            return Result(INCOMPARABLE, f"while computing the CPU's result, the worker {what}; {where}")
        return Result(TIMEOUT if late else CRASHED, f"the worker {what}; {where}")


def log_of(chip: Chip, out: Path) -> Path:
    return out / "logs" / f"chip-{chip.id}.log"


def serve(connection: Connection, chip: Chip, settings: Settings, mixed: bool) -> None:
    path = log_of(chip, settings.out)
    isolate(path)
    os.environ.update(chip.environment)
    try:
        # Only now: torch reads the variables that choose the chip as it loads.
        import torch

        from nightrig.parity.backend import fallbacks_in
        from nightrig.parity.recording.replay.examine import Examiner

        if chip.index is not None:
            torch.get_device_module(settings.device).set_device(chip.index)
        examiner = Examiner(settings, mixed, connection.send)
        examiner.check_health()
    except Exception as error:
        connection.send(RuntimeError(f"{type(error).__name__}: {str(error)[:300]}"))
        raise
    with path.open(encoding="utf-8", errors="replace") as log, suppress(EOFError, ConnectionError):
        while True:
            connection.send(READY)
            call = connection.recv()
            print(f"-- {call.name!a} {call.phase!a}", flush=True)
            log.seek(0, os.SEEK_END)
            # Also ends a hung worker whose supervisor was killed.
            faulthandler.dump_traceback_later(settings.timeout, exit=True)
            result = examiner.examine(call)
            connection.send(replace(result, fallbacks=result.fallbacks + fallbacks_in(log.read())))
            faulthandler.dump_traceback_later(settings.timeout, exit=True)
            examiner.write_reproducer()
            examiner.check_health()
            faulthandler.cancel_dump_traceback_later()


def isolate(log: Path) -> None:
    """Only the supervisor answers Ctrl-C: a worker that died of it would be taken for a crash."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    log.parent.mkdir(exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
