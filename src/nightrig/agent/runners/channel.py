"""A runner's line to the supervisor: one message for each method."""

from __future__ import annotations

import faulthandler
import io
import os
import sys
import traceback
from collections.abc import Sequence
from json import dumps, loads
from os import getpid, write  # tests may patch the modules' own
from threading import Lock
from typing import NamedTuple

from nightrig.agent.runners import CHANNEL_VARIABLE, DUMP_SIGNAL, PASSED, START, Settings, device
from nightrig.agent.text import DETAIL_LIMIT, MESSAGE_LIMIT, clipped

_PROBED = ("failed", "error", "crashed", "timeout", "xfailed")
_EARLY_FAILURES = 20
_EARLY_FRAMES = 10


class Outcome(NamedTuple):
    outcome: str
    message: str = ""
    detail: str = ""
    log: str = ""

    def fields(self) -> dict[str, str]:
        return {
            "outcome": self.outcome,
            "message": clipped(self.message, MESSAGE_LIMIT),
            "detail": clipped(self.detail, DETAIL_LIMIT),
            "log": clipped(self.log, DETAIL_LIMIT),
        }


_PLAIN_PASS = Outcome("passed")


def summary(error: BaseException) -> str:
    return traceback.format_exception_only(type(error), error)[
        -1 if isinstance(error, SyntaxError) else 0
    ].strip()


class Channel:
    """With no supervisor, as under `repro --shell`: it selects the tests itself and sends nothing."""

    supervised = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        files = settings.get("files")
        self._files = None if files is None else set(files)
        self._excluded = set(settings.get("excluded", ()))
        self._pid = getpid()
        self._failures = 0

    def send(self, kind: str, **fields: object) -> None:
        self._send_line(dumps({"kind": kind, **fields}).encode())

    def _send_line(self, line: bytes) -> None:
        pass

    def wanted(self, file: str) -> bool:
        return (self._files is None or file in self._files) and not self.excluded(file)

    def excluded(self, path: str) -> bool:
        return path in self._excluded

    def collecting(self, file: str) -> None:
        """Empty once the file is done."""
        self.send("collecting", id=file)

    def unloadable(self, name: str, outcome: Outcome) -> None:
        self.send("unloadable", id=name, **outcome.fields())

    def collected(self, tests: Sequence[str], files: Sequence[str]) -> list[str]:
        """Gives the tests to run, in order."""
        from nightrig.agent.selection import choose

        share, known = choose(tests, self._settings["selection"]), set(tests)
        return [test for test in share.tests if test in known and test not in share.skipped]

    def start(self, test: str) -> None:
        self._failures = 0

    def failing(self, error: BaseException) -> None:
        """Sent before anything formats the failure, since printing a broken tensor can crash."""
        self._failures += 1
        if self._failures <= _EARLY_FAILURES:
            frames = "".join(traceback.format_tb(error.__traceback__, -_EARLY_FRAMES))
            self.send("failing", **Outcome("failed", summary(error), frames + summary(error)).fields())

    def result(self, outcome: Outcome, *, aborts: bool = False) -> None:
        """`aborts` says that the runner cannot go on after this test."""
        self.leave_if_forked(outcome.outcome != "passed")
        probing = device.in_use() and self._settings["probes"] and outcome.outcome in _PROBED
        if outcome == _PLAIN_PASS and not aborts:
            self._send_line(PASSED)
            return
        self.send("result", probing=probing, aborts=aborts, **outcome.fields())
        if probing:
            self.send("probed", problem=device.probe())

    def finished(self, status: int) -> None:
        self.send("finished", status=status)

    def leave_if_forked(self, status: int = 0) -> None:
        """A test forked, and the child came back here as if it were the runner."""
        if getpid() != self._pid:
            os._exit(status)

    def claim_faults(self) -> None:
        pass


class _Supervised(Channel):
    supervised = True

    def __init__(self, settings: Settings, descriptor: int) -> None:
        super().__init__(settings)
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._answers = os.fdopen(descriptor, "rb", closefd=False)
        self._lock = Lock()
        self._dumps = os.open(settings["dumps"], os.O_WRONLY | os.O_APPEND)
        if settings["fatal_handler"]:
            from nightrig.agent.crashes import fatal_handler

            faulthandler.disable()  # so that it is enabled on top of our handler, and calls that
            fatal_handler.install()
        self.claim_faults()
        faulthandler.register(DUMP_SIGNAL, self._dumps)

    def claim_faults(self) -> None:
        faulthandler.enable(self._dumps)

    def _send_line(self, line: bytes) -> None:
        if getpid() == self._pid:
            line = b"\n%s\n" % line
            with self._lock:
                while line:
                    line = line[write(self._descriptor, line) :]

    def collected(self, tests: Sequence[str], files: Sequence[str]) -> list[str]:
        self.leave_if_forked()
        self.send("collected", tests=tests, files=files)
        return list(loads(self._answers.readline()))

    def start(self, test: str) -> None:
        super().start(test)
        self.leave_if_forked()
        self._send_line(START + dumps(test).encode())
        if not self._answers.readline():
            raise EOFError("the supervisor is gone")


def connect(settings: Settings) -> Channel:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    descriptor = os.environ.pop(CHANNEL_VARIABLE, None)
    return Channel(settings) if descriptor is None else _Supervised(settings, int(descriptor))
