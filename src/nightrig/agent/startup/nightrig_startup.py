"""Runs in every Python process of a suite, and leaves a trail for the supervisor.

The trail says where each process works, since that is where its core would land; which torch it imported;
and whether it allocated on the device. Any interpreter that the suite starts loads this file, so it imports
next to nothing.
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

_TRAIL = os.environ.get("NIGHTRIG_TRAIL", "")
_DEVICE = os.environ.get("NIGHTRIG_DEVICE", "cpu")
_BACKEND = os.environ.get("NIGHTRIG_BACKEND", "")
_AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
_AUTOLOAD_AT_START = os.environ.get(_AUTOLOAD)
_RESETS = ("reset_peak_memory_stats", "reset_accumulated_memory_stats", "reset_max_memory_allocated")

# Tests patch these.
_open, _write, _close, _getcwd, _getpid, _sleep = (
    os.open,
    os.write,
    os.close,
    os.getcwd,
    os.getpid,
    time.sleep,
)


def _note(kind: str, value: str) -> None:
    with contextlib.suppress(OSError):
        trail = _open(_TRAIL, os.O_WRONLY | os.O_APPEND)
        try:
            _write(trail, os.fsencode(f"{kind} {_getpid()} {value}\0"))
        finally:
            _close(trail)


def _note_folder() -> None:
    with contextlib.suppress(OSError):
        _note("folder", _getcwd())


def _around(owner: object, name: str, context: Callable[[], Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    # So that pickle finds the wrapper, not the original, under its name.
    wrapper.__module__ = getattr(owner, "__name__", wrapper.__module__)
    setattr(owner, name, wrapper)


@contextlib.contextmanager
def _changing_folder() -> Iterator[None]:
    yield
    _note_folder()


class DeviceUse:
    """Watches the allocator's counters until the suite is first seen to allocate."""

    def __init__(self) -> None:
        self._module: Any = None
        self._floor = (0, 0)
        self._ignoring = 0
        self._seen = False

    def watch(self, module: Any) -> None:
        if self._module is not None or module is None:
            return
        self._module = module
        self._floor = self._counters()
        for name in _RESETS:
            if hasattr(module, name):
                _around(module, name, self.ignored)
        _around(os, "_exit", self.ignored)
        atexit.register(self.stop)
        atexit.register(self.sample)
        os.register_at_fork(after_in_child=self._start_polling)
        self._start_polling()

    def stop(self) -> None:
        """At exit, and in a process that is ours and not the suite's."""
        self._seen = True

    def sample(self) -> None:
        if self._seen or self._ignoring or self._module is None:
            return
        floor = self._floor
        grew = any(now > before for now, before in zip(self._counters(), floor))
        if grew and not self._ignoring and floor is self._floor:
            self._seen = True
            with contextlib.suppress(OSError):
                _close(_open(_TRAIL + ".device", os.O_CREAT, 0o644))

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """Whatever happens to the counters in here is not the suite's use."""
        self.sample()
        self._ignoring += 1
        try:
            yield
        finally:
            self._floor = self._counters()
            self._ignoring -= 1

    def forget_peak(self) -> None:
        """After a probe, so that a smaller allocation by the suite still shows."""
        if not self._seen:
            with contextlib.suppress(Exception):
                self._module.reset_peak_memory_stats()

    def _counters(self) -> tuple[int, int]:
        """The peak in bytes and the number of allocations, over all chips."""
        module, peak, count = self._module, 0, 0
        # A backend that is half loaded, or lacks a counter, must not break the suite.
        with contextlib.suppress(Exception):
            if not self._seen and getattr(module, "is_initialized", lambda: True)():
                chips = range(module.device_count())
                peak = sum(module.max_memory_allocated(chip) for chip in chips)
                count = sum(module.memory_stats(chip).get("allocation.all.allocated", 0) for chip in chips)
        return int(peak), int(count)

    def _start_polling(self) -> None:
        """For a process that crashes or is killed. `threading` does not list this thread."""
        if not self._seen:
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(self._poll, ())

    def _poll(self) -> None:
        while not self._seen:
            _sleep(0.1)
            self.sample()


device_use = DeviceUse()


def _imported(module: ModuleType) -> None:
    # Some backends switch autoloading off while they load, and leave it off for every child process.
    if _AUTOLOAD_AT_START is None:
        os.environ.pop(_AUTOLOAD, None)
    else:
        os.environ[_AUTOLOAD] = _AUTOLOAD_AT_START
    if module.__name__ == "torch":
        _note("torch", f"{getattr(module, '__version__', 'unversioned')} {module.__file__}")
    if _DEVICE != "cpu" and not os.path.exists(_TRAIL + ".device"):
        device_use.watch(getattr(sys.modules.get("torch"), _DEVICE, None))


class _ImportWatcher:
    """Calls `_imported` once torch, or the backend, has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", _BACKEND):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader and spec.has_location:

            @contextlib.contextmanager
            def loading() -> Iterator[None]:
                yield
                if name in sys.modules:
                    _imported(sys.modules[name])

            if getattr(spec.loader, "name", None) == name:  # not a loader that other modules share
                _around(spec.loader, "exec_module", loading)
        return spec


def install() -> None:
    _note_folder()
    _around(os, "chdir", _changing_folder)
    os.supports_fd.add(os.chdir)
    sys.meta_path.insert(0, _ImportWatcher())
