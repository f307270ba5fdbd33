"""Runs one worker process for each chip, gives the workers calls, and replaces those that die.

A worker sends READY and receives a call. It sends True or False whenever the work moves to the device or the
CPU, and then a `ReplayResult`. It sends READY again only if its device still works.
"""

import faulthandler
import multiprocessing
import os
import resource
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

from nightrig.agent import contract
from nightrig.parity.exits import UsageError, describe_exit
from nightrig.parity.recording.journal import CRASHED, INCOMPARABLE, TIMEOUT, ReplayResult, ReplaySettings
from nightrig.parity.recording.recorded_calls import RecordedCall

VISIBILITY_VARIABLES = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "sim": "NIGHTRIG_SIM_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}


@dataclass(frozen=True)
class ReplayChip:
    """A chip, with the variables or the index that confine a worker to it."""

    id: int
    environment: dict[str, str] = field(default_factory=dict)
    index: int | None = None
    """The chip's number in the worker, if the device has no known variable for choosing chips."""


def chips_of(device: str, ids: list[int]) -> list[ReplayChip]:
    """Returns the chips for `ids`. They count the visible chips, so a replay stays within its lease."""
    threads = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // len(ids)))
    }
    if device not in VISIBILITY_VARIABLES:
        return [ReplayChip(id, threads, None if device == "cpu" or ids == [0] else id) for id in ids]
    variable = VISIBILITY_VARIABLES[device]
    if variable not in os.environ:
        return [ReplayChip(id, {**threads, variable: str(id)}) for id in ids]
    visible = os.environ[variable].replace(",", " ").split()
    if max(ids) >= len(visible):
        raise UsageError(
            f"there is no chip {max(ids)}: {variable}={os.environ[variable]} makes {len(visible)} visible, "
            "and --device-ids counts the visible chips from 0"
        )
    return [ReplayChip(id, {**threads, variable: visible[id]}) for id in ids]


READY = "ready"
STARTUP_SECONDS = 600.0
GRACE_SECONDS = 5.0
"""The time that a worker gets to write its stacks to the log and exit, before it is killed."""


class ReplayWorker:
    """The parent's handle on one worker process."""

    def __init__(self, chip: ReplayChip, settings: ReplaySettings, crashed: RecordedCall | None) -> None:
        self.chip, self.settings = chip, settings
        context = multiprocessing.get_context("spawn")
        self.connection, child_end = context.Pipe()
        self.process = context.Process(target=serve, args=(child_end, chip, settings, crashed), daemon=True)
        self.process.start()
        child_end.close()
        self.started = False
        self.on_device = False
        self.startup_error = ""
        self.since = time.monotonic()

    @property
    def deadline(self) -> float:
        return self.since + (self.settings.timeout + GRACE_SECONDS if self.started else STARTUP_SECONDS)

    def send(self, call: RecordedCall) -> None:
        self.on_device, self.since = True, time.monotonic()
        with suppress(OSError):  # If the worker is dead, the next read shows it.
            self.connection.send(call)

    def stop(self) -> int:
        self.process.kill()
        self.process.join(GRACE_SECONDS)  # A process that is stuck in a driver cannot be killed.
        self.connection.close()
        return -signal.SIGKILL if self.process.exitcode is None else self.process.exitcode

    def stop_and_explain(self) -> ReplayResult:
        """Stops a worker that closed its pipe or ran out of time, and returns the result for its call."""
        timed_out = time.monotonic() - self.since >= self.settings.timeout
        self.process.join(0 if timed_out else GRACE_SECONDS)
        status = self.stop()
        what = f"did not finish in {self.settings.timeout:g} s" if timed_out else describe_exit(status)
        where = f"see {log_of(self.chip, Path())}"
        if not self.started:
            return ReplayResult(CRASHED, self.startup_error or f"its worker {describe_exit(status)}; {where}")
        if not self.on_device:
            return ReplayResult(INCOMPARABLE, f"while computing the CPU's result, the worker {what}; {where}")
        return ReplayResult(TIMEOUT if timed_out else CRASHED, f"the worker {what}; {where}")


def log_of(chip: ReplayChip, out: Path) -> Path:
    return out / "logs" / f"chip-{chip.id}.log"


def serve(
    connection: Connection, chip: ReplayChip, settings: ReplaySettings, crashed: RecordedCall | None
) -> None:
    """Checks calls until the parent closes the connection. This is the worker process's main function.

    `crashed` is the call that ended the chip's last worker. This one first writes its reproducer.
    """
    path = log_of(chip, settings.out)
    isolate(path)
    os.environ.update(chip.environment)
    try:
        # Import torch only now, because it reads the variables that choose the chip as it loads.
        contract.current().load()
        from nightrig.parity.recording.call_checker import CallChecker

        if chip.index is not None:
            settings = replace(settings, device=contract.current().select_chip(settings.device, chip.index))
        checker = CallChecker(settings, connection.send)
        if crashed:
            checker.write_crash_reproducer(crashed)
        checker.check_health()
    except Exception as error:
        connection.send(RuntimeError(f"{type(error).__name__}: {str(error)[:300]}"))
        raise
    with path.open(encoding="utf-8", errors="replace") as log, suppress(EOFError, ConnectionError):
        while True:
            connection.send(READY)
            call = connection.recv()
            print(f"-- {call.name!a} {call.phase!a}", flush=True)
            log.seek(0, os.SEEK_END)
            # This also ends a hung worker whose parent was killed.
            faulthandler.dump_traceback_later(settings.timeout, exit=True)
            result = checker.check(call)
            logged = contract.current().fallbacks_in(log.read())
            connection.send(replace(result, fallbacks=result.fallbacks + logged))
            faulthandler.dump_traceback_later(settings.timeout, exit=True)
            checker.write_reproducer()
            checker.check_health()
            faulthandler.cancel_dump_traceback_later()


def isolate(log: Path) -> None:
    """Sends the worker's output to `log`, and ignores Ctrl-C, which the parent would mistake for a crash."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    log.parent.mkdir(exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()


@dataclass
class _ChipQueue:
    """One chip's waiting calls, its worker and the call in progress."""

    chip: ReplayChip
    queue: deque[int] = field(default_factory=deque)
    worker: ReplayWorker | None = None
    current: int | None = None
    result: ReplayResult | None = None
    """The current call's result. It is held back until the worker has written the reproducer."""
    crashed: RecordedCall | None = None
    """The call that ended the last worker, until the next worker is given it to write its reproducer."""


class WorkerPool:
    """Gives call N to chip N modulo the number of chips, so a resumed replay uses the same chip for it."""

    def __init__(
        self, chips: list[ReplayChip], settings: ReplaySettings, warn: Callable[[str], None]
    ) -> None:
        self.slots = [_ChipQueue(chip) for chip in chips]
        self.settings, self.warn = settings, warn

    def run(self, calls: Mapping[int, RecordedCall]) -> Generator[tuple[int, ReplayResult], None, None]:
        """Yields each call's index and result. Calls are left out only if no chip can start a worker."""
        self._distribute(list(calls))
        try:
            while busy := self._start_workers():
                timeout = min(worker.deadline for _, worker in busy) - time.monotonic()
                wait([worker.connection for _, worker in busy], min(max(timeout, 0), 60))
                for slot, worker in busy:
                    yield from self._read_message(slot, worker, calls)
        finally:
            for slot in self.slots:
                if slot.worker:
                    slot.worker.stop()

    def _distribute(self, indices: list[int]) -> None:
        if not self.slots:
            return
        for index in indices:
            self.slots[index % len(self.slots)].queue.append(index)

    def _start_workers(self) -> list[tuple[_ChipQueue, ReplayWorker]]:
        for slot in self.slots:
            if (slot.queue or slot.crashed) and slot.worker is None:
                slot.worker, slot.crashed = ReplayWorker(slot.chip, self.settings, slot.crashed), None
        return [(slot, slot.worker) for slot in self.slots if slot.worker]

    def _read_message(
        self, slot: _ChipQueue, worker: ReplayWorker, calls: Mapping[int, RecordedCall]
    ) -> Iterator[tuple[int, ReplayResult]]:
        try:
            if not worker.connection.poll():
                if time.monotonic() < worker.deadline:
                    return
                raise TimeoutError
            message = worker.connection.recv()
        except (EOFError, OSError):
            yield from self._replace_dead(slot, worker, calls)
            return
        if isinstance(message, bool):
            worker.on_device = message
        elif isinstance(message, ReplayResult):
            slot.result, worker.since = message, time.monotonic()
        elif message == READY:
            worker.started = True
            yield from self._finish(slot)
            self._assign(slot, worker, calls)
        else:
            worker.startup_error = str(message)

    def _assign(self, slot: _ChipQueue, worker: ReplayWorker, calls: Mapping[int, RecordedCall]) -> None:
        if slot.queue:
            slot.current = slot.queue.popleft()
            worker.send(calls[slot.current])
        else:
            worker.stop()
            slot.worker = None

    def _finish(self, slot: _ChipQueue) -> Iterator[tuple[int, ReplayResult]]:
        if slot.current is not None and slot.result is not None:
            yield slot.current, replace(slot.result, chip=str(slot.chip.id))
        slot.current = slot.result = None

    def _replace_dead(
        self, slot: _ChipQueue, worker: ReplayWorker, calls: Mapping[int, RecordedCall]
    ) -> Iterator[tuple[int, ReplayResult]]:
        """Records the result of a dead worker's call. If it never started, other chips take its calls."""
        verdict, slot.worker = worker.stop_and_explain(), None
        if worker.started:
            slot.result = slot.result or verdict
            if slot.current is not None and slot.result.status in (CRASHED, TIMEOUT):
                slot.crashed = calls[slot.current]
            yield from self._finish(slot)
            return
        self.warn(f"chip {slot.chip.id} of {self.settings.device} cannot be used: {verdict.message}")
        self.slots.remove(slot)
        self._distribute(list(slot.queue))
