"""What a runner does with the device: it checks that the device works, and measures which tests use it."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nightrig_startup import device_use  # type: ignore[import-not-found]

from nightrig.agent import contract
from nightrig.agent.device_probe import probe_device
from nightrig.agent.process_log import DeviceLog
from nightrig.agent.runners.outcomes import error_summary

DEVICE = os.environ["NIGHTRIG_DEVICE"]
_BACKEND = os.environ["NIGHTRIG_BACKEND"]
_ENVIRONMENT_AT_START = dict(os.environ)
_FORK_SECONDS = 30
"""A forked child can wait for ever for a lock that another thread of its parent held."""


class DeviceStatus(NamedTuple):
    """What a check of the device found."""

    problem: str = ""
    """Empty if the device works."""
    name: str = ""
    observable: bool = False
    """Whether the detector noticed an allocation that the check made."""
    detector_problem: str = ""


def load_backend() -> str:
    """Loads torch and the backend as a test would. Returns what went wrong, or an empty string."""
    try:
        contract.current().load()
    except Exception as error:
        cause = error.__cause__ or error  # The backend's own error, which torch or the contract has wrapped.
        traceback.print_exception(type(cause), cause, cause.__traceback__)
        return error_summary(cause)
    if _BACKEND and _BACKEND not in sys.modules:
        if contract.current().load_code:
            return "the profile's contract.load does not import it"
        return (
            "`import torch` did not load it; it needs an entry point in the group torch.backends,"
            " or contract.load in the profile"
        )
    return ""


def check_loaded_device() -> DeviceStatus:
    """Probes the device in this process, and tries the detector on the smallest allocation."""
    if problem := probe_device(DEVICE):
        return DeviceStatus(problem)
    torch, name = sys.modules["torch"], ""
    with contextlib.suppress(Exception):
        name = str(contract.current().device_function(DEVICE, "get_device_name")(0))
    start = _start_measuring()
    with contextlib.suppress(Exception):
        torch.ones(1, device=DEVICE)
    device_use.sample()
    observable = device_use.used_after >= start
    if observable and contract.current().use_key and _sees_work_on_cpu():
        return DeviceStatus(
            "", name, False, f"contract.{contract.current().use_key} also counts work on the CPU"
        )
    return DeviceStatus("", name, observable, device_use.detector.problem if device_use.detector else "")


def _sees_work_on_cpu() -> bool:
    """Returns True if the detector reports use where there is none, and so would pass any suite."""
    start = _start_measuring()
    sys.modules["torch"].ones(1, device="cpu").sum()
    device_use.sample()
    return bool(device_use.used_after >= start)


def report_check(send: Callable[..., None]) -> int:
    """Checks the device in a process of its own, and reports after each stage. Returns the exit status."""
    problem = load_backend()
    send("loaded", problem=problem)
    if problem:
        return 1
    status = check_loaded_device()
    send("checked", **status._asdict())
    if status.problem:
        os._exit(1)  # A broken device may hang the interpreter's exit.
    return 0


def may_be_open() -> bool:
    """Returns False if a probe would be the first to open the device here, which would break forking."""
    return device_use.detector is not None and device_use.detector.is_open() is not False


def memory_in_use() -> int | None:
    """Returns the bytes that this process holds on the device, or None if the backend does not tell."""
    return device_use.detector.memory_in_use() if device_use.detector else None


def check_without_opening() -> DeviceStatus:
    """Checks the device without being the first to open it in this process.

    Importing torch takes seconds, so the check uses the torch that the suite has imported where it can:
    here if the device is open already, and otherwise in a forked child.
    """
    if device_use.detector and device_use.detector.is_open():
        return _check_here()
    # A backend that the contract's code loads may have started threads already, and would hang a fork.
    may_fork = "torch" in sys.modules and not contract.current().load_code
    if may_fork and not (status := _check_elsewhere(_fork)).problem:
        return status
    return _check_elsewhere(_spawn)


def _check_here() -> DeviceStatus:
    problem = load_backend()
    return DeviceStatus(problem) if problem else check_loaded_device()


def _check_elsewhere(run: Callable[[int], None]) -> DeviceStatus:
    with tempfile.TemporaryFile() as answer:
        run(answer.fileno())
        answer.seek(0)
        text = answer.read()
    return DeviceStatus(*json.loads(text)) if text else DeviceStatus("the check gave no answer")


def _fork(answer: int) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about a fork in a process with threads.
        child = os.fork()
    if child == 0:
        answer_and_exit(answer, _FORK_SECONDS)
    with contextlib.suppress(ChildProcessError):  # The suite may ignore SIGCHLD.
        os.waitpid(child, 0)


def _spawn(answer: int) -> None:
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as device; "
    code += f"device.answer_and_exit({answer})"
    subprocess.run([sys.executable, "-c", code], env=_ENVIRONMENT_AT_START, pass_fds=[answer])


def answer_and_exit(answer: int, seconds: int = 0) -> None:
    """Checks the device in a child of the runner, and writes the status to the descriptor `answer`.

    A crash here leaves no core. The supervisor repeats a failed check, and collects the evidence then.
    """
    try:
        device_use.stop_notes()
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for name in ("SIGALRM", "SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL"):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
        signal.alarm(seconds)
        os.write(answer, json.dumps(_check_here()).encode())
    finally:
        os._exit(0)


def _start_measuring() -> float:
    if device_use.detector:
        device_use.detector.prepare()
    return float(device_use.sample())


class UseMeter:
    """Measures whether a test uses the device, in this process, its threads or its child processes."""

    def __init__(self) -> None:
        self.adopt_process()
        self._children = DeviceLog(Path(os.environ["NIGHTRIG_DEVICE_LOG"]))
        self._since: float | None = None
        """When counting began, or None while nothing counts."""
        self._used = False

    def adopt_process(self) -> None:
        """Makes this process the one that runs the tests. It then needs no polling thread."""
        device_use.stop_notes()

    @property
    def is_counting(self) -> bool:
        return self._since is not None

    @contextlib.contextmanager
    def counting(self, counts: bool = True) -> Iterator[None]:
        """Counts the use inside the block for the current test. With False, leaves that use out."""
        counted_before = self.is_counting
        self._switch(counts)
        try:
            yield
        finally:
            self._switch(counted_before)

    def _switch(self, counts: bool) -> None:
        if self._since is not None:
            device_use.sample()
            if device_use.used_after >= self._since or self._children.used_since(self._since):
                self._used = True
        self._since = _start_measuring() if counts and DEVICE != "cpu" else None

    def take(self) -> bool:
        """Returns whether any use was counted since the last call."""
        used, self._used = self._used, False
        return used
