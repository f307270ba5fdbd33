"""A runner's connection to the supervisor. Each message is one line of JSON, and `kind` says what it is."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import json
import os
import sys
import traceback
from collections import deque
from collections.abc import Iterator, Sequence
from threading import Lock, current_thread, main_thread
from typing import Any

from nightrig_startup import Unpatched, when_backend_loads  # type: ignore[import-not-found]

from nightrig.agent.device_probe import probe_device
from nightrig.agent.events import FAILING
from nightrig.agent.runners import CHANNEL_VARIABLE, DEVICE_TESTS, DUMP_SIGNAL, RunnerSettings, device
from nightrig.agent.runners.identity import CollectedTests
from nightrig.agent.runners.outcomes import Outcome, error_summary

_PROBED_OUTCOMES = ("failed", "error", "crashed", "timeout", "xfailed")
_MOST_EARLY_FAILURES = 20
_EARLY_FRAMES = 10
_NEW_OBJECTS_PER_SWEEP = 200_000

# Tests may patch the functions of `json`.
_encode, _decode = json.JSONEncoder().encode, json.JSONDecoder().decode


class Channel:
    """The channel of a runner with no supervisor, as under `repro --shell`.

    It sends nothing, and selects the tests itself.
    """

    supervised = False

    def __init__(self, settings: RunnerSettings) -> None:
        self._settings = settings
        files = settings.get("files")
        self._files = None if files is None else set(files)
        self._excluded = set(settings.get("excluded", ()))
        self._pid = os.getpid()
        self._failures = 0
        self.meter = device.UseMeter()
        self.is_shared = settings.get("is_shared", False)
        self._left: deque[str] = deque()
        self._following_is_claimed = False

    def send(self, kind: str, **fields: object) -> None:
        pass

    def wanted(self, file: str) -> bool:
        """Returns whether the runner should collect this file."""
        return (self._files is None or file in self._files) and not self.excluded(file)

    def wanted_below(self, folder: str) -> bool:
        """Returns whether the runner should collect any file whose name starts with `folder`."""
        return self._files is None or any(file.startswith(folder) for file in self._files)

    def excluded(self, path: str) -> bool:
        return path in self._excluded

    def collecting(self, file: str) -> None:
        """Says which file is being imported. An empty name says that it is done."""
        self.send("collecting", id=file)

    def unloadable(self, name: str, outcome: Outcome) -> None:
        """Reports a file or class that gave no tests, because it raised an error or skipped itself."""
        self.send("unloadable", id=name, **outcome.fields())

    def collected(self, found: CollectedTests[Any], files: Sequence[str]) -> list[str]:
        """Reports what was collected. Returns the ids of the tests to run, in order."""
        from nightrig.agent.selection import choose

        share = choose(list(found.tests), self._settings["selection"], found.parameters)
        return [test for test in share.tests if test in found.tests and test not in share.skipped]

    def in_turn(self, tests: Sequence[str]) -> Iterator[str]:
        """Yields each of these tests that no other shard has taken when its turn comes."""
        self._left = deque(tests)
        while self._left:
            self._following_is_claimed = False
            yield self._left.popleft()
            self.following()

    def likely_following(self) -> str:
        """Returns the test after the current one, which another shard may still take, or an empty string."""
        return self._left[0] if self._left else ""

    def following(self) -> str:
        """Returns the test that really runs after the current one, or an empty string.

        No other shard can take that test afterwards. So a runner asks as late as it can.
        """
        return self.likely_following()

    def start(self, test: str) -> bool:
        """Waits until the test may start. Returns False if no further test must run."""
        self._failures = 0
        if "NIGHTRIG_WATCH" in os.environ:  # The watcher of `explain` names the test in its notes.
            os.environ["NIGHTRIG_WATCHED_TEST"] = _encode(test)
        return True

    def failing(self, error: BaseException) -> None:
        """Reports an exception before anything formats it, because printing a broken tensor can crash."""
        self._failures += 1
        if self._failures <= _MOST_EARLY_FAILURES:
            frames = "".join(traceback.format_tb(error.__traceback__, -_EARLY_FRAMES))
            message = error_summary(error)
            self.send("failing", **Outcome("failed", message, frames + message).fields())

    def result(self, outcome: Outcome, *, aborts: bool = False) -> None:
        """Reports one try, and probes the device after a failure. `aborts` says that the runner must end."""
        self._exit_if_forked(outcome.outcome != "passed")
        probing = outcome.outcome in _PROBED_OUTCOMES and self._settings["probes"] and device.may_be_open()
        self.send("result", probing=probing, aborts=aborts, **outcome.fields())
        if outcome.outcome in FAILING:
            self._wait_for_supervisor()
        if probing:
            self.send("probed", problem=probe_device(device.DEVICE))

    def _wait_for_supervisor(self) -> None:
        """Waits until the supervisor has taken the test's output, which must not get pytest's summary too."""

    def finished(self, status: int) -> None:
        self.send("finished", status=status)

    def enable_faulthandler(self) -> None:
        """Directs faulthandler to the supervisor's file. pytest and suites direct it elsewhere."""

    def _exit_if_forked(self, status: int = 0) -> None:
        """Ends a child that a test forked, and that came back here as if it were the runner."""
        if Unpatched.getpid() != self._pid:
            os._exit(status)


class _SupervisedChannel(Channel):
    supervised = True

    def __init__(self, settings: RunnerSettings, descriptor: int) -> None:
        super().__init__(settings)
        os.set_inheritable(descriptor, False)
        self._descriptor = descriptor
        self._answers = os.fdopen(descriptor, "rb", closefd=False)
        self._lock = Lock()
        self._dumps = os.open(settings["dumps"], os.O_WRONLY | os.O_APPEND)
        if settings["fatal_handler"]:
            from nightrig.agent.crashes import fatal_handler

            faulthandler.disable()  # It must be enabled after our handler, so that it calls ours.
            fatal_handler.install()
        self.enable_faulthandler()
        faulthandler.register(DUMP_SIGNAL, self._dumps)
        self._while_collecting = contextlib.ExitStack()
        self._while_collecting.enter_context(_rare_garbage_collection())
        if settings.get("checks_on_import"):
            when_backend_loads.append(self._offer_check)
            self._while_collecting.callback(when_backend_loads.clear)
        if batch := settings.get("batch"):
            from nightrig.agent.runners.narrowing import narrow

            narrow(batch, until=self._while_collecting)

    def enable_faulthandler(self) -> None:
        faulthandler.enable(self._dumps)

    def send(self, kind: str, **fields: object) -> None:
        if Unpatched.getpid() == self._pid:
            line = f"\n{_encode({'kind': kind, **fields})}\n".encode()
            with self._lock:
                while line:
                    line = line[Unpatched.write(self._descriptor, line) :]

    def _ask(self, kind: str, **fields: object) -> Any:
        """Sends a message and returns the answer. The supervisor may ask for a check of the device first."""
        self._exit_if_forked()
        while True:
            self.send(kind, **fields)
            if not (line := self._answers.readline()):
                raise EOFError("the supervisor is gone")
            if (answer := _decode(line.decode())) != "check":
                return answer
            self.send("checked", **device.check_without_opening()._asdict())

    def _wait_for_supervisor(self) -> None:
        self._ask("waiting")

    def _offer_check(self) -> None:
        if Unpatched.getpid() == self._pid and current_thread() is main_thread():
            self._ask("imported")

    def collected(self, found: CollectedTests[Any], files: Sequence[str]) -> list[str]:
        self._while_collecting.close()
        fields = {"tests": list(found.tests), "parameters": found.parameters, "marks": found.marks}
        return list(
            self._ask("collected", files=files, has_device_tests=DEVICE_TESTS in sys.modules, **fields)
        )

    def following(self) -> str:
        if self.is_shared and not self._following_is_claimed and Unpatched.getpid() == self._pid:
            claimed, self._following_is_claimed = self._ask("following"), True
            while self._left and self._left[0] != claimed:
                self._left.popleft()
        return self.likely_following()

    def start(self, test: str) -> bool:
        return super().start(test) and self._ask("start", id=test, memory=device.memory_in_use()) != "stop"


@contextlib.contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Makes the garbage collector run less often. Imports and collection make many objects that all stay."""
    usual = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS_PER_SWEEP)
    yield
    if gc.get_threshold()[0] == _NEW_OBJECTS_PER_SWEEP:  # A threshold that the suite has set stays.
        gc.set_threshold(*usual)


def connect(settings: RunnerSettings) -> Channel:
    """Returns the channel of this process, and makes its output UTF-8 whatever the locale is."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    descriptor = os.environ.pop(CHANNEL_VARIABLE, None)
    return Channel(settings) if descriptor is None else _SupervisedChannel(settings, int(descriptor))
