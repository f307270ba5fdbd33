"""Deals calls to one worker per chip, and replaces the workers that die."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait

from nightrig.parity.recording.calls import Call
from nightrig.parity.recording.replay.chips import Chip
from nightrig.parity.recording.replay.results import Result, Settings
from nightrig.parity.recording.replay.worker import READY, Worker


@dataclass
class Lane:
    chip: Chip
    queue: deque[int] = field(default_factory=deque)
    worker: Worker | None = None
    current: int | None = None
    result: Result | None = None
    """Of the current call. It is held until the worker has written its reproducer."""


class Pool:
    """Call N goes to chip N modulo their number, so a resumed replay gives each call the same chip."""

    def __init__(
        self, chips: list[Chip], settings: Settings, mixed: bool, warn: Callable[[str], None]
    ) -> None:
        self.lanes = [Lane(chip) for chip in chips]
        self.settings, self.mixed, self.warn = settings, mixed, warn

    def run(self, calls: Mapping[int, Call]) -> Generator[tuple[int, Result], None, None]:
        """Leaves calls out only if no chip can start a worker."""
        self._deal(list(calls))
        try:
            while busy := self._staff():
                timeout = min(worker.deadline for _, worker in busy) - time.monotonic()
                wait([worker.connection for _, worker in busy], min(max(timeout, 0), 60))
                for lane, worker in busy:
                    yield from self._attend(lane, worker, calls)
        finally:
            for lane in self.lanes:
                if lane.worker:
                    lane.worker.stop()

    def _deal(self, indices: list[int]) -> None:
        for index in indices if self.lanes else ():
            self.lanes[index % len(self.lanes)].queue.append(index)

    def _staff(self) -> list[tuple[Lane, Worker]]:
        for lane in self.lanes:
            if lane.queue and lane.worker is None:
                lane.worker = Worker(lane.chip, self.settings, self.mixed)
        return [(lane, lane.worker) for lane in self.lanes if lane.worker]

    def _attend(self, lane: Lane, worker: Worker, calls: Mapping[int, Call]) -> Iterator[tuple[int, Result]]:
        try:
            if not worker.connection.poll():
                if time.monotonic() < worker.deadline:
                    return
                raise TimeoutError
            message = worker.connection.recv()
        except (EOFError, OSError):
            yield from self._bury(lane, worker)
            return
        if isinstance(message, bool):
            worker.on_device = message
        elif isinstance(message, Result):
            lane.result, worker.since = message, time.monotonic()
        elif message == READY:
            worker.started = True
            yield from self._finish(lane)
            self._assign(lane, worker, calls)
        else:
            worker.complaint = str(message)

    def _assign(self, lane: Lane, worker: Worker, calls: Mapping[int, Call]) -> None:
        if lane.queue:
            lane.current = lane.queue.popleft()
            worker.send(calls[lane.current])
        else:
            worker.stop()
            lane.worker = None

    def _finish(self, lane: Lane) -> Iterator[tuple[int, Result]]:
        if lane.current is not None and lane.result is not None:
            yield lane.current, replace(lane.result, chip=str(lane.chip.id))
        lane.current = lane.result = None

    def _bury(self, lane: Lane, worker: Worker) -> Iterator[tuple[int, Result]]:
        verdict, lane.worker = worker.post_mortem(), None
        if worker.started:
            lane.result = lane.result or verdict
            yield from self._finish(lane)
            return
        self.warn(f"chip {lane.chip.id} of {self.settings.device} cannot be used: {verdict.message}")
        self.lanes.remove(lane)
        self._deal(list(lane.queue))
