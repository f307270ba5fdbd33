"""Runs in a suite's Python processes, and writes the notes on ranks that `agent/rank_log.py` reads.

A process is a rank if torchrun, `torch.multiprocessing.spawn` or PyTorch's test classes started it as one, or
if it joins a process group. It then writes its stacks to a file of its own: when the agent asks, when its
launcher ends it, and when it crashes.
"""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

STACK_SIGNAL = signal.SIGRTMAX - 4
"""Makes a rank write its Python stacks. A runner has another signal, since it can be a rank too."""

_TAKEN = "NIGHTRIG_TORCHRUN_RANK"
"""Tells the children of a rank, which inherit its RANK, that they are not that rank."""
_WITHIN_ONE_PROCESS = ("fake", "threaded")


class RankNotes:
    """Writes this process's notes into `folder`, with the function `note`. `device` is the job's type."""

    def __init__(
        self,
        note: Callable[[str, str, object], None],
        folder: str,
        device: str,
        is_runner: Callable[[], bool],
    ) -> None:
        self._note = functools.partial(note, os.path.join(folder, "notes"))
        self._folder, self._device, self._is_runner = folder, device, is_runner
        self._stacks: int | None = None
        self._watches_torch = False
        self._killed: set[int] = set()
        os.register_at_fork(after_in_child=self._forget)

    def note_torchrun_rank(self) -> None:
        """Notes this process if torchrun has started it."""
        rank = os.environ.get("RANK", "")
        if rank.isdecimal() and os.environ.get(_TAKEN) != rank:
            os.environ[_TAKEN] = rank
            self._become(int(rank))

    def watch_torch(self) -> None:
        """Notes the ranks and groups that this process becomes or starts. The backend must be loaded."""
        c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
        if self._watches_torch or not hasattr(c10d, "_new_process_group_helper"):
            return
        self._watches_torch = True
        import multiprocessing.popen_fork
        import multiprocessing.popen_forkserver
        import subprocess

        # Every way to make a group ends in this function. torch_npu has replaced it with its own by now.
        _surround(c10d, "_new_process_group_helper", self._making_group)
        _surround(multiprocessing.process.BaseProcess, "run", self._running_child)
        for launcher in (subprocess, multiprocessing.popen_fork, multiprocessing.popen_forkserver):
            _surround(launcher.Popen, "poll", self._polling)
            _surround(launcher.Popen, "kill", self._killing)

    def _running_child(self, run: Callable[..., Any], process: Any) -> Any:
        """Notes a rank before it joins a group, since the others hang if it never does."""
        word, _, number = process.name.partition(" ")
        if word == "process" and number.isdecimal():
            self._become(int(number))
        elif getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn":
            self._become(process._args[1])
        try:
            return run(process)
        except SystemExit as ending:
            # MultiProcessTestCase tells the test's process that a rank has skipped, but not why.
            if type(ending.__context__).__name__ == "SkipTest":
                self._note("skipped", ending.__context__)
            raise

    def _making_group(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) < 4 or args[3] in _WITHIN_ONE_PROCESS:
            return make(*args, **kwargs)
        size, rank, members = args[:3]
        if not members and size > 1:  # Only the default group has no list of members.
            self._become(rank)
        made = make(*args, **kwargs)
        c10d = sys.modules["torch.distributed.distributed_c10d"]
        if isinstance(made[0], c10d.ProcessGroup):
            own = c10d.Backend.default_device_backend_map.get(self._device, "")
            self._note("group", f"{own} {c10d.get_backend_config(made[0])}")
        return made

    def _polling(self, poll: Callable[..., Any], child: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes a child that a signal has ended. After SIGKILL, only its parent knows of that."""
        was_running = child.returncode is None
        code = poll(child, *args, **kwargs)
        if was_running and code is not None and code < 0 and child.pid not in self._killed:
            self._note("killed", f"{child.pid} {-code}")
        return code

    def _killing(self, kill: Callable[..., Any], child: Any) -> Any:
        """Remembers a child that this process ends on purpose, which is no crash."""
        self._killed.add(child.pid)
        return kill(child)

    def _become(self, rank: int) -> None:
        if self._stacks is None:
            try:
                path = os.path.join(self._folder, str(os.getpid()))
                self._stacks = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
            except OSError:
                return
            faulthandler.register(STACK_SIGNAL, self._stacks)
            faulthandler.register(signal.SIGTERM, self._stacks, chain=True)
        if not self._is_runner():  # A runner's crashes go to its supervisor.
            faulthandler.enable(self._stacks)
        self._note("rank", rank)

    def _forget(self) -> None:
        """Keeps a forked child, such as a DataLoader worker, from writing to its parent's file."""
        if self._stacks is not None:
            faulthandler.unregister(STACK_SIGNAL)
            faulthandler.unregister(signal.SIGTERM)
            faulthandler.enable(2)
            os.close(self._stacks)
            self._stacks = None


def _surround(owner: object, name: str, around: Callable[..., Any]) -> None:
    """Replaces the function `owner.name` by `around`, which gets the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
