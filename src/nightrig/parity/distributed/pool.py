"""Keeps one process for each chip, joined in a process group, and runs a function in all of them."""

import multiprocessing
import signal
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nightrig.agent import contract

_EXIT_SECONDS = 60


class RankFailed(Exception):
    """A rank raised an error, or its process ended."""


class RankPool:
    """The ranks of one process group. They start on first use, and again after one of them has failed.

    Starting a rank takes seconds, so the tests share them. A failure may leave the other ranks inside a
    collective, so it ends them all.
    """

    def __init__(self, device: str, size: int) -> None:
        self._device, self._size = device, size
        self._processes: list[BaseProcess] = []
        self._pipes: list[Connection] = []

    def run(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        """Calls `function(device, *arguments)` in every rank. Returns the results, ordered by rank."""
        try:
            if not self._processes:
                self._start()
            for pipe in self._pipes:
                pipe.send((function, arguments))
            return self._results()
        except BaseException:
            self._kill()
            raise

    def close(self) -> None:
        """Lets the ranks leave their group and exit. Raises `RankFailed` if one does not exit cleanly."""
        try:
            for pipe in self._pipes:
                pipe.send(None)
            for rank, process in enumerate(self._processes):
                process.join(_EXIT_SECONDS)
                if process.exitcode != 0:
                    raise self._ended(rank)
        finally:
            self._kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # A device's driver does not survive a fork.
        self._folder = tempfile.TemporaryDirectory(prefix="nightrig-ranks-")
        address = Path(self._folder.name, "rendezvous").as_uri()
        for rank in range(self._size):
            ours, theirs = context.Pipe()
            arguments = (self._device, rank, self._size, address, theirs)
            # The agent reads a rank from this form of name, which PyTorch's own tests use.
            process = context.Process(target=_serve, args=arguments, name=f"process {rank}", daemon=True)
            with theirs:
                process.start()
            self._processes.append(process)
            self._pipes.append(ours)
        self._results()

    def _results(self) -> list[Any]:
        """Waits for an answer from every rank, or for the first failure."""
        results: dict[int, Any] = {}
        while pending := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            rank = self._pipes.index(wait(pending)[0])  # type: ignore[arg-type]
            try:
                error, results[rank] = self._pipes[rank].recv()
            except (EOFError, ConnectionError):
                self._processes[rank].join(_EXIT_SECONDS)
                raise self._ended(rank) from None
            if error:
                raise RankFailed(f"rank {rank} raised {error}")
        return [results[rank] for rank in range(self._size)]

    def _ended(self, rank: int) -> RankFailed:
        code = self._processes[rank].exitcode
        if code is None:
            return RankFailed(f"rank {rank} timed out while it was exiting")
        cause = signal.Signals(-code).name if code < 0 else f"exit {code}"
        return RankFailed(f"rank {rank} ended with {cause}")

    def _kill(self) -> None:
        for process in self._processes:
            process.terminate()  # Unlike SIGKILL, this lets the rank write down its stack.
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(_EXIT_SECONDS)
            process.kill()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []


def _serve(device: str, rank: int, size: int, address: str, pipe: Connection) -> None:
    """Joins the group through the device's own backend, and answers calls until it is told to stop."""

    def join(device: str) -> None:
        if device != "cpu":
            contract.current().select_chip(device, rank)
        backend = dist.Backend.default_device_backend_map.get(device)
        if not backend:
            raise RuntimeError(f"the backend registers no collectives for {device} with torch.distributed")
        dist.init_process_group(backend, address, rank=rank, world_size=size)

    call: Any = (join, ())
    while call:
        function, arguments = call
        try:
            pipe.send(("", function(device, *arguments)))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}\n{traceback.format_exc()}", None))
        call = pipe.recv()
    dist.destroy_process_group()
