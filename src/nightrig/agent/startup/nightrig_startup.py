"""Runs in every Python process of a suite, and writes notes that `agent/process_log.py` reads.

The notes say in which folder the process works, because its core would be written there; which torch it
imported; and when it used the device. `nightrig_ranks` adds the notes on ranks. Every interpreter that the
suite starts loads this file, so it imports very little.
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

    from nightrig.agent.contract import UseDetector
    from nightrig.agent.startup.nightrig_ranks import RankNotes

_PROCESS_LOG = os.environ.get("NIGHTRIG_PROCESS_LOG", "")
_DEVICE_LOG = os.environ.get("NIGHTRIG_DEVICE_LOG", "")
_RANKS = os.environ.get("NIGHTRIG_RANKS", "")
_DEVICE = os.environ.get("NIGHTRIG_DEVICE", "cpu")
_BACKEND = os.environ.get("NIGHTRIG_BACKEND", "")
_AFTER_TORCH = os.environ.get("NIGHTRIG_AFTER_TORCH", "")
"""A module to import once torch and the backend are loaded. `explain` starts its watcher in this way."""
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_AUTOLOAD_AT_START = os.environ.get(_AUTOLOAD)
_POLL_SECONDS = 0.1

if _DEVICE != "cpu":  # This is imported now, because the suite may change `sys.path` before it imports torch.
    from nightrig.agent import contract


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


class DeviceUse:
    """Finds out when this process uses the device, by comparing each reading with the one before it."""

    def __init__(self) -> None:
        self.detector: UseDetector | None = None
        """None until the process has loaded the backend."""
        self.used_after = -1.0
        """The process has used the device at some time after this one."""
        self._reading: tuple[int, ...] = ()
        self._read_at = 0.0
        self._silent_pid = 0

    def watch(self) -> None:
        """Starts to observe the device, if its backend is loaded. What it did so far does not count."""
        if self.detector:
            return
        self.detector = contract.current().detector(_DEVICE, functools.partial(_wrap, context=self._sampling))
        if not self.detector:
            return
        from multiprocessing.connection import Connection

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

    def writes_notes(self) -> bool:
        """Returns False in a runner, which reports to its supervisor."""
        return self._silent_pid != Unpatched.getpid()

    def sample(self) -> float:
        """Reads the detector, and records any use since the last reading. Returns the time of this one."""
        now = Unpatched.monotonic()
        if self.detector:
            before, read_at = self._reading, self._read_at
            reading = self.detector.read()
            if any(new > old for new, old in zip(reading, before)):
                self.used_after = max(self.used_after, read_at)
                if self.writes_notes():
                    _note(_DEVICE_LOG, "used", read_at)
            self._reading, self._read_at = reading, now
        return now

    @contextlib.contextmanager
    def _sampling(self) -> Iterator[None]:
        self.sample()
        yield
        self.sample()

    def _sampling_if_noted(self) -> contextlib.AbstractContextManager[None]:
        return self._sampling() if self.writes_notes() else contextlib.nullcontext()

    def _start_polling(self) -> None:
        """Starts a thread for a process that may crash or be killed. `threading` does not list it."""
        if self.writes_notes():
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._poll, ())

    def _poll(self) -> None:
        Unpatched.sleep(_POLL_SECONDS)
        while self.writes_notes():
            self.sample()
            Unpatched.sleep(_POLL_SECONDS)


device_use = DeviceUse()
when_backend_loads: list[Callable[[], object]] = []
"""What a runner wants done before the suite's `import torch` returns."""


@functools.cache
def _rank_notes() -> RankNotes:
    """Loads the code for ranks, which only a process with torch or from torchrun needs."""
    from importlib.machinery import SourceFileLoader
    from types import ModuleType

    # The suite may have changed `sys.path` by now.
    module = ModuleType("nightrig_ranks")
    path = os.path.join(os.path.dirname(__file__), "nightrig_ranks.py")
    SourceFileLoader(module.__name__, path).exec_module(module)
    notes: RankNotes = module.RankNotes(_note, _RANKS, _DEVICE, lambda: not device_use.writes_notes())
    return notes


def _after_import(module: ModuleType) -> None:
    # Some backends switch autoloading off while they load, and leave it off for every child process.
    os.environ[_AUTOLOAD] = _AUTOLOAD_AT_START or ""
    if _AUTOLOAD_AT_START is None:
        del os.environ[_AUTOLOAD]
    if module.__name__ == "torch":
        _note(_PROCESS_LOG, "torch", f"{getattr(module, '__version__', 'unversioned')} {module.__file__}")


def _load_backend() -> None:
    """Does what an entry point would do at the end of `import torch`, and starts to observe the device."""
    if contract.current().load_code:
        from importlib.util import find_spec

        if _BACKEND and not find_spec(_BACKEND.partition(".")[0]):
            return  # This interpreter belongs to another environment, which the suite has made.
        contract.current().load()
    device_use.watch()
    for action in when_backend_loads:
        action()
    if _AFTER_TORCH:
        try:
            __import__(_AFTER_TORCH)
        except Exception as error:
            print(f"nightrig: {_AFTER_TORCH} does not load in this process: {error!r}", file=sys.stderr)


class _ImportWatcher:
    """Calls `_after_import` when torch, or the backend, has loaded, and then `_load_backend`.

    If the suite imports the backend first, torch finishes while the backend is still half imported. The
    contract's code then waits for the end of the outer import.
    """

    def __init__(self) -> None:
        self._depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" and not f"{_BACKEND}.".startswith(f"{name}."):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)

        @contextlib.contextmanager
        def loading() -> Iterator[None]:
            self._depth += 1
            try:
                yield
                if name in sys.modules:
                    _after_import(sys.modules[name])
                if self._depth == 1 and "torch" in sys.modules:
                    if _DEVICE != "cpu":
                        _load_backend()
                    if _RANKS:
                        _rank_notes().watch_torch()
            finally:
                self._depth -= 1

        # A loader with another name, or with none, is shared with other modules.
        if spec and spec.has_location and getattr(spec.loader, "name", None) == name:
            _wrap(spec.loader, "exec_module", loading)
        return spec


def install() -> None:
    if _DEVICE != "cpu":
        contract.current()  # It reads its variable before the suite can change it.
    _note_folder()
    if _RANKS and "TORCHELASTIC_RUN_ID" in os.environ:
        _rank_notes().note_torchrun_rank()
    _wrap(os, "chdir", _changing_folder)
    os.supports_fd.add(os.chdir)
    sys.meta_path.insert(0, _ImportWatcher())
