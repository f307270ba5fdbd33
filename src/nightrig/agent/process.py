"""One supervised process: its messages, its time limits and how it ended."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nightrig.agent import process_tree
from nightrig.agent.crashes import fatal_handler
from nightrig.agent.output import Output
from nightrig.agent.runners import CHANNEL_VARIABLE

Message = dict[str, Any]

_PARKING_POLL = 0.1
_LONGEST_POLL = 3600


class ProcessExit(NamedTuple):
    code: int = 0
    signal: int = 0
    dumped: bool = False
    timed_out: bool = False
    parked_thread: int = 0

    @property
    def clean(self) -> bool:
        return self == ProcessExit()

    @property
    def alive(self) -> bool:
        return self.timed_out or bool(self.parked_thread)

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
    """A descriptor that becomes readable when a child ends. Pipes cannot tell: daemons keep them open."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    return reader


class Process:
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
        self._looked = 0.0
        self.is_runner = is_runner
        self.started = time.time()
        self._ending: ProcessExit | None = None
        self._messages: deque[Message] = deque()
        self._partial = bytearray()
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._popen = subprocess.Popen(
                command,
                cwd=cwd,
                env={**env, CHANNEL_VARIABLE: str(theirs.fileno())} if is_runner else env,
                stdin=subprocess.DEVNULL,
                stdout=output.writer,
                stderr=output.writer,
                pass_fds=[theirs.fileno()] if is_runner else [],
                start_new_session=True,
                preexec_fn=process_tree.tie_to_agent,
            )
        # `tree.reap` collects every status; Popen must not take this one first.
        self._popen.returncode = 0
        self.pid = self._popen.pid
        self._poll = select.poll()
        for descriptor in (output.reader, alarm, self._socket.fileno()):
            self._poll.register(descriptor, select.POLLIN)

    def next(self, deadline: float) -> Message | ProcessExit:
        """What happens next. After a timeout, or once parked, the process is still there to look at."""
        while not self._messages:
            if self._ending is not None:
                return self._ending
            left = deadline - time.monotonic()
            self._wait(max(0, min(left, _PARKING_POLL if self._has_fatal_handler else _LONGEST_POLL)))
            if self._ending is None and self._has_fatal_handler and (found := self._parked()):
                self._ending = ProcessExit(signal=found[1], parked_thread=found[0])
                self._receive_all()
                if found[0] != self.pid:
                    self._messages.clear()  # the main thread ran on, and reported as if nothing had happened
            if left <= 0 and self._ending is None and not self._messages:
                return ProcessExit(timed_out=True)
        return self._messages.popleft()

    def wait(self, deadline: float) -> ProcessExit:
        while not isinstance(step := self.next(deadline), ProcessExit):
            pass
        return step

    def answer(self, line: bytes = b"") -> None:
        try:  # noqa: SIM105 (once for each test)
            self._socket.sendall(line + b"\n")
        except ConnectionError:
            pass

    def close(self) -> None:
        self._socket.close()

    def _parked(self) -> tuple[int, int] | None:
        """Other threads run on beside a parked one, so no result is believed without a look."""
        reporting = any(message["kind"] != "start" for message in self._messages)
        if not reporting and time.monotonic() - self._looked < _PARKING_POLL:
            return None
        self._looked = time.monotonic()
        return fatal_handler.parked(self.pid)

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
            self._ending = ProcessExit(signal=os.WTERMSIG(status), dumped=os.WCOREDUMP(status))
        else:
            self._ending = ProcessExit(code=os.WEXITSTATUS(status))

    def _receive_all(self) -> None:
        while self._receive():
            pass

    def _receive(self) -> bool:
        try:
            data = self._socket.recv(1 << 16, socket.MSG_DONTWAIT)
        except (BlockingIOError, ConnectionError):
            return False
        self._partial += data
        if b"\n" in data:
            *lines, self._partial = self._partial.split(b"\n")
            self._messages.extend(filter(None, map(_parsed, filter(None, lines))))
        return bool(data)


def _parsed(line: bytearray) -> Message | None:
    """A test may write to any descriptor. Whatever that garbles ends as a test without a result."""
    try:
        message = json.loads(line.decode())
    except ValueError:
        return None
    return message if isinstance(message, dict) and "kind" in message else None
