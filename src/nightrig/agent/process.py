"""Runs one supervised process, and reports its messages and how it ended."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nightrig.agent import process_tree
from nightrig.agent.crashes import fatal_handler
from nightrig.agent.output import Output
from nightrig.agent.runners import CHANNEL_VARIABLE

Message = dict[str, Any]

_HANDLER_CHECK_INTERVAL = 0.1
_TASK_INTERVAL = 1.0


class ProcessExit(NamedTuple):
    """How a process ended. After a timeout, or with a paused thread, the process still exists."""

    code: int = 0
    signal: int = 0
    dumped_core: bool = False
    timed_out: bool = False
    paused_thread: int = 0
    """The thread that waits in the handler of `fatal_handler`."""

    @property
    def clean(self) -> bool:
        return self == ProcessExit()

    @property
    def cause(self) -> str:
        if self.timed_out:
            return "timeout"
        return signal_name(self.signal) if self.signal else f"exit {self.code}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def child_alarm() -> int:
    """Returns a descriptor that becomes readable when a child ends.

    The end of a child's output does not show that, because a daemon may keep the pipe open.
    """
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader


class Process:
    """A test runner, which sends messages over a socket, or a shell, which only prints."""

    def __init__(
        self,
        command: Sequence[str],
        cwd: Path,
        env: Mapping[str, str],
        output: Output,
        alarm: int,
        *,
        is_runner: bool,
        has_fatal_handler: bool,
    ) -> None:
        self._output, self._alarm, self._has_fatal_handler = output, alarm, has_fatal_handler
        self.is_runner = is_runner
        self.started = time.time()
        self.periodic_task: Callable[[], None] | None = None
        """Called about once a second while the agent waits for this process."""
        self._task_ran_at = time.monotonic()
        self._handler_checked_at = 0.0
        self._exit: ProcessExit | None = None
        self._messages: deque[Message] = deque()
        self._unfinished_line = bytearray()
        self._socket, childs_socket = socket.socketpair()
        with childs_socket:
            self._popen = subprocess.Popen(
                command,
                cwd=cwd,
                env={**env, CHANNEL_VARIABLE: str(childs_socket.fileno())} if is_runner else env,
                stdin=subprocess.DEVNULL,
                stdout=output.writer,
                stderr=output.writer,
                pass_fds=[childs_socket.fileno()] if is_runner else [],
                start_new_session=True,
                preexec_fn=process_tree.tie_to_agent,
            )
        # `process_tree.reap` collects every exit status. This keeps Popen from taking this one first.
        self._popen.returncode = 0
        self.pid = self._popen.pid
        self._poll = select.poll()
        for descriptor in (output.reader, alarm, self._socket.fileno()):
            self._poll.register(descriptor, select.POLLIN)

    def next(self, deadline: float) -> Message | ProcessExit:
        """Waits until `deadline`, a `time.monotonic()`, for the next message or the end of the process."""
        longest_wait = _HANDLER_CHECK_INTERVAL if self._has_fatal_handler else _TASK_INTERVAL
        while not self._messages:
            if self._exit is not None:
                return self._exit
            time_left = deadline - time.monotonic()
            self._wait(max(0, min(time_left, longest_wait)))
            if self._exit is None and self._has_fatal_handler:
                self._check_fatal_handler()
            if self._exit is None and not self._messages:
                if time_left <= 0:
                    return ProcessExit(timed_out=True)
                deadline += self._run_periodic_task()
        return self._messages.popleft()

    def wait(self, deadline: float) -> ProcessExit:
        """Waits for the end of the process, and ignores its messages."""
        while not isinstance(step := self.next(deadline), ProcessExit):
            pass
        return step

    def answer(self, line: bytes = b"") -> None:
        """Sends a line to the runner. If the runner has died, `next` reports that."""
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(line + b"\n")

    def close(self) -> None:
        self._socket.close()

    def _run_periodic_task(self) -> float:
        """Runs the task if it is due. Returns the seconds to add to the process's time limit.

        Nobody reads the output during the task, so a long task may have blocked the process.
        """
        started = time.monotonic()
        if self.periodic_task is None or started - self._task_ran_at < _TASK_INTERVAL:
            return 0
        self.periodic_task()
        self._task_ran_at = time.monotonic()
        duration = self._task_ran_at - started
        return duration if duration > _TASK_INTERVAL else 0

    def _check_fatal_handler(self) -> None:
        """Treats the process as crashed if one of its threads waits in the handler.

        Other threads keep running beside that one, so this checks before any result is accepted.
        """
        has_news = any(message["kind"] != "start" for message in self._messages)
        if not has_news and time.monotonic() - self._handler_checked_at < _HANDLER_CHECK_INTERVAL:
            return
        self._handler_checked_at = time.monotonic()
        if paused := fatal_handler.paused_thread(self.pid):
            thread, number = paused
            self._exit = ProcessExit(signal=number, paused_thread=thread)
            self._receive_all()
            if thread != self.pid:
                self._messages.clear()  # The main thread went on, and reported as if nothing had happened.

    def _wait(self, seconds: float) -> None:
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor == self._output.reader:
                self._output.read()
            elif descriptor == self._alarm:
                os.read(self._alarm, 4096)
                self._reap()
            elif not self._receive():
                self._poll.unregister(descriptor)

    def _reap(self) -> None:
        status = process_tree.reap().get(self.pid)
        if status is None:
            return
        self._receive_all()
        if os.WIFSIGNALED(status):
            self._exit = ProcessExit(signal=os.WTERMSIG(status), dumped_core=os.WCOREDUMP(status))
        else:
            self._exit = ProcessExit(code=os.WEXITSTATUS(status))

    def _receive_all(self) -> None:
        while self._receive():
            pass

    def _receive(self) -> bool:
        """Reads what the socket holds now. Returns False if that was nothing."""
        try:
            data = self._socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            return False
        self._unfinished_line += data
        if b"\n" in data:
            *lines, self._unfinished_line = self._unfinished_line.split(b"\n")
            self._messages.extend(message for line in lines if line and (message := _parse(line)))
        return bool(data)


def _parse(line: bytearray) -> Message | None:
    """Returns the message in the line, or None if there is none.

    A test can write to any descriptor. If that damages a message, the test is left without a result.
    """
    try:
        message = json.loads(line.decode())
    except ValueError:
        return None
    return message if isinstance(message, dict) and "kind" in message else None
