"""Runs in every Python process of a suite, and writes notes that `agent/process_log.py` reads.

The notes say in which folder the process works, because its core would be written there; which torch it
imported; and when it used the device. Every interpreter that the suite starts loads this file, so it
imports very little.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_PROCESS_LOG = os.environ.get("NIGHTRIG_PROCESS_LOG", "")
_DEVICE_LOG = os.environ.get("NIGHTRIG_DEVICE_LOG", "")
_DEVICE = os.environ.get("NIGHTRIG_DEVICE", "cpu")
_BACKEND = os.environ.get("NIGHTRIG_BACKEND", "")
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_AUTOLOAD_AT_START = os.environ.get(_AUTOLOAD)
_POLL_SECONDS = 0.1


class Unpatched:
    """The real system functions. pyfakefs and freezegun replace them in every module, but not in a class."""

    open, write, close, getcwd, getpid = os.open, os.write, os.close, os.getcwd, os.getpid
    sleep, monotonic = time.sleep, time.monotonic


def _note(log: str, kind: str, value: object) -> None:
    with contextlib.suppress(OSError):
        file = Unpatched.open(log, os.O_WRONLY | os.O_APPEND)
        try:
            Unpatched.write(file, os.fsencode(f"{kind} {Unpatched.getpid()} {value}\0"))
        finally:
            Unpatched.close(file)


def _note_folder() -> None:
    with contextlib.suppress(OSError):
        _note(_PROCESS_LOG, "folder", Unpatched.getcwd())


def _wrap(owner: object, name: str, context: Callable[[], Any]) -> None:
    """Makes every call of the function `owner.name` run inside `with context()`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    # Pickle must find the wrapper, not the original, under its name.
    wrapper.__module__ = getattr(owner, "__name__", wrapper.__module__)
    setattr(owner, name, wrapper)


@contextlib.contextmanager
def _changing_folder() -> Iterator[None]:
    yield
    _note_folder()


class AllocatorDetector:
    """Detects work on the device from the allocator counters in `torch.<device>`.

    This is all that the agent knows about how a backend is observed. A backend may lack any of these
    functions, or be half loaded, and that must never break the suite.
    """

    def __init__(self, module: Any, around_reset: Callable[[], Any]) -> None:
        # The functions are looked up now, because a test may replace them with mocks later.
        names = ("is_initialized", "device_count", "max_memory_allocated", "memory_stats")
        self._functions = {name: getattr(module, name, None) for name in (*names, "reset_peak_memory_stats")}
        for name in dir(module):
            if name.startswith("reset_") and "memory" in name:
                _wrap(module, name, around_reset)

    def _call(self, name: str, *arguments: int) -> Any:
        function = self._functions[name]
        with contextlib.suppress(Exception):
            return function(*arguments) if function else None
        return None

    def is_open(self) -> bool | None:
        """Returns whether this process has opened the device, or None if the backend does not say."""
        answer = self._call("is_initialized")
        return None if answer is None else bool(answer)

    def _chips(self) -> range:
        """Returns the chips whose counters can be read without opening the device."""
        return range(0 if self.is_open() is False else self._call("device_count") or 1)

    def read(self) -> tuple[int, ...]:
        """Returns numbers of which at least one grows when the device is used."""
        allocations = peak = 0
        for chip in self._chips():
            with contextlib.suppress(Exception):
                allocations += int(self._call("memory_stats", chip)["allocation.all.allocated"])
            with contextlib.suppress(Exception):
                peak += int(self._call("max_memory_allocated", chip))
        return allocations, peak

    def prepare(self) -> None:
        """Makes the next allocation visible, however small it is. Only a backend without a count needs it."""
        allocations, peak = self.read()
        if peak and not allocations:
            for chip in self._chips():
                self._call("reset_peak_memory_stats", chip)


class DeviceUse:
    """Finds out when this process uses the device, by comparing each reading with the one before it."""

    def __init__(self) -> None:
        self.detector: AllocatorDetector | None = None
        """None until the process has loaded the backend."""
        self.used_after = -1.0
        """The process has used the device at some time after this one."""
        self._reading: tuple[int, ...] = ()
        self._read_at = 0.0
        self._silent_pid = 0

    def watch(self, module: Any) -> None:
        """Starts to observe the device's module, such as `torch.npu`. What it did so far does not count."""
        if self.detector or module is None:
            return
        from multiprocessing.connection import Connection

        self.detector = AllocatorDetector(module, self._sampling)
        _note(_DEVICE_LOG, "watched", self.sample())
        # A worker of a pool outlives a test or is killed, so it is sampled as each task comes and goes.
        _wrap(Connection, "_send_bytes", self._sampling_if_noted)
        _wrap(Connection, "_recv_bytes", self._sampling_if_noted)
        _wrap(os, "_exit", self._sampling)
        atexit.register(self.stop_notes)
        atexit.register(self.sample)
        os.register_at_fork(after_in_child=self._start_polling)
        self._start_polling()

    def stop_notes(self) -> None:
        """Stops the polling and the notes of this process. Those of its children go on."""
        self._silent_pid = Unpatched.getpid()

    def _writes_notes(self) -> bool:
        return self._silent_pid != Unpatched.getpid()

    def sample(self) -> float:
        """Reads the detector, and records any use since the last reading. Returns the time of this one."""
        now = Unpatched.monotonic()
        if self.detector:
            before, read_at = self._reading, self._read_at
            reading = self.detector.read()
            if any(new > old for new, old in zip(reading, before)):
                self.used_after = max(self.used_after, read_at)
                if self._writes_notes():
                    _note(_DEVICE_LOG, "used", read_at)
            self._reading, self._read_at = reading, now
        return now

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        self.sample()
        yield
        self.sample()

    def _sampling_if_noted(self) -> contextlib.AbstractContextManager[None]:
        return self._sampling() if self._writes_notes() else contextlib.nullcontext()

    def _start_polling(self) -> None:
        """Starts a thread for a process that may crash or be killed. `threading` does not list it."""
        if self._writes_notes():
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._poll, ())

    def _poll(self) -> None:
        Unpatched.sleep(_POLL_SECONDS)
        while self._writes_notes():
            self.sample()
            Unpatched.sleep(_POLL_SECONDS)


device_use = DeviceUse()


def _after_import(module: ModuleType) -> None:
    # Some backends switch autoloading off while they load, and leave it off for every child process.
    os.environ[_AUTOLOAD] = _AUTOLOAD_AT_START or ""
    if _AUTOLOAD_AT_START is None:
        del os.environ[_AUTOLOAD]
    if module.__name__ == "torch":
        _note(_PROCESS_LOG, "torch", f"{getattr(module, '__version__', 'unversioned')} {module.__file__}")
    if _DEVICE != "cpu":
        device_use.watch(getattr(sys.modules.get("torch"), _DEVICE, None))


class _ImportWatcher:
    """Calls `_after_import` when torch, or the backend, has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", _BACKEND):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)

        @contextlib.contextmanager
        def loading() -> Iterator[None]:
            yield
            if name in sys.modules:
                _after_import(sys.modules[name])

        # A loader with another name, or with none, is shared with other modules.
        if spec and spec.has_location and getattr(spec.loader, "name", None) == name:
            _wrap(spec.loader, "exec_module", loading)
        return spec


def install() -> None:
    _note_folder()
    _wrap(os, "chdir", _changing_folder)
    os.supports_fd.add(os.chdir)
    sys.meta_path.insert(0, _ImportWatcher())
