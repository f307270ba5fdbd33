"""Loads, synchronizes and observes a backend, as the `contract` of its device profile says.

Everything that runs beside torch uses this module and knows nothing else about backends. A job gets the
contract as JSON in the variable NIGHTRIG_CONTRACT, so its child processes inherit it. Where the contract is
silent, the backend is expected to behave like `torch.cuda`. Every Python process of a suite imports this
file, so it imports little until it is used.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping
    from typing import Any

VARIABLE = "NIGHTRIG_CONTRACT"

_UNSUPPORTED = (
    r"(?i)not (currently |yet )?(been )?(implemented|supported)|unsupported"
    r"|(does not|doesn't|don't|not) support|only supports?\b|is only supported|could not run '|no kernel"
)
_DEVICE_FAULT = r"(?i)(CUDA|HIP) error|internal assert"
_FALLBACK = r"(?i)fall(?:s|ing)? ?back\b.*\bCPU\b"


class ContractError(RuntimeError):
    """A line of the contract raised an error, or the contract lacks a line that is needed."""


class BackendContract:
    """Carries out one profile's contract in this process. `terms` has the keys of `values.device.Contract`.

    Each `device` argument is a device as torch names it, such as `xla` or `xla:1`.
    """

    def __init__(self, terms: Mapping[str, str]) -> None:
        self.terms = {key: text for key, text in terms.items() if text}
        self._names: dict[str, Any] = {}
        """The global names of the contract's code: `torch`, and whatever `load` imports or defines."""
        self._load_error: ContractError | None = None
        self._modes: tuple[list[Any], list[Any]] = [], []
        """The function modes and the dispatch modes that `load` switched on."""

    @property
    def load_code(self) -> str:
        """Returns the Python code that follows `import torch` in a script. An entry point needs none."""
        load = self.terms.get("load", "").strip()
        return f"import {load}" if all(map(str.isidentifier, load.split("."))) else load

    @property
    def has_dispatch_mode(self) -> bool:
        """Returns whether `load` left a dispatch mode on. It then takes the calls before any kernel does."""
        return bool(self._modes[1])

    @property
    def use_key(self) -> str:
        """Returns the key that says how to observe the device. It is empty for the allocator's counters."""
        return next((key for key in ("use_counter", "use_function") if key in self.terms), "")

    def load(self) -> Any:
        """Imports torch, loads the backend, and returns torch. The profile's code runs only once."""
        torch = importlib.import_module("torch")  # In a job, this import itself calls `load`.
        if not self._names:
            self._names["torch"] = torch
            if self.load_code:
                before = _active_modes()
                try:
                    self._run("load", self.load_code, "exec")
                except ContractError as error:
                    self._load_error = error
                function, dispatch = _active_modes()
                self._modes = function[len(before[0]) :], dispatch[len(before[1]) :]
        if self._load_error:
            raise self._load_error
        return torch

    def _run(self, key: str, code: str, kind: str) -> Any:
        try:
            return eval(_compiled(code, key, kind), self._names)
        except Exception as error:
            raise ContractError(f"contract.{key} raised {type(error).__name__}: {error}") from error

    def evaluate(self, key: str) -> Any:
        """Returns the value of the expression that the contract has under `key`."""
        if not self._names:
            self.load()
        return self._run(key, self.terms[key], "eval")

    def device_function(self, device: str, name: str) -> Any:
        """Returns the function `torch.<device>.<name>`, or None. A backend need not have such a module."""
        return getattr(getattr(self.load(), device.partition(":")[0], None), name, None)

    def select_chip(self, device: str, index: int) -> str:
        """Makes a chip the current one if the backend has that idea. Returns the chip's name, as `xla:1`."""
        if set_device := self.device_function(device, "set_device"):
            set_device(index)
        return f"{device.partition(':')[0]}:{index}"

    def synchronize(self, device: str) -> None:
        """Waits until the device has done its work. A lazy backend computes only tensors that still exist."""
        synchronize = self.device_function(device, "synchronize")
        if device == "cpu":
            return
        if "synchronize" in self.terms:
            self._run("synchronize", self.terms["synchronize"], "exec")
        elif synchronize is None:
            kind = device.partition(":")[0]
            raise ContractError(
                f"there is no torch.{kind}.synchronize: set contract.synchronize in the profile"
            )
        elif ":" in device:
            synchronize(device)
        else:
            synchronize()

    @contextlib.contextmanager
    def backend_modes(self, active: bool) -> Iterator[None]:
        """Switches the torch modes that `load` left on, such as torchax's, off or on again for a block.

        They also change calls on CPU tensors, so a reference must be computed without them. Modes that others
        have entered stay active. For most backends there are no such modes, and this does nothing.
        """
        if not any(self._modes):
            yield
            return
        before = _active_modes()
        function, dispatch = (
            (own if active else []) + [mode for mode in stack if mode not in own]
            for own, stack in zip(self._modes, before)
        )
        _set_modes(function, dispatch)
        try:
            yield
        finally:
            _set_modes(*before)

    def is_unsupported(self, error: BaseException) -> bool:
        """Returns True if `error` says that the backend does not implement the call."""
        import re

        text = f"{type(error).__name__}: {error}"
        if re.search(_DEVICE_FAULT, text):
            return False
        if "unsupported" in self.terms and re.search(self.terms["unsupported"], text):
            return True
        return isinstance(error, NotImplementedError) or bool(re.search(_UNSUPPORTED, str(error)))

    def fallbacks_in(self, text: str) -> tuple[str, ...]:
        """Returns the distinct CPU fallbacks that warnings or output report.

        Each is the operator's name if the profile's pattern has a group for it, and otherwise the whole line.
        """
        import re

        found, pattern = [], self.terms.get("fallback_warning")
        for line in text.splitlines():
            if match := (pattern and re.search(pattern, line)) or re.search(_FALLBACK, line):
                found.append(match[1] if match.lastindex and match[1] else line)
        return tuple(dict.fromkeys(found))

    def fallback_counts(self) -> dict[str, int]:
        """Returns how often each operator has fallen back so far, for a backend that does not warn."""
        if "fallback_counts" not in self.terms:
            return {}
        counts = self.evaluate("fallback_counts")
        try:
            return {str(operator): int(count) for operator, count in counts.items()}
        except (AttributeError, TypeError, ValueError):
            problem = f"contract.fallback_counts must map operators to counts, and gave {counts!r:.100}"
            raise ContractError(problem) from None

    def fallbacks_since(self, before: Mapping[str, int]) -> tuple[str, ...]:
        """Returns the operators that have fallen back since `fallback_counts` returned `before`."""
        return tuple(name for name, count in self.fallback_counts().items() if count > before.get(name, 0))

    def detector(self, device: str, on_reset: Callable[[Any, str], None]) -> UseDetector | None:
        """Returns what observes the device's use in this process, or None if nothing can.

        The backend must be loaded. `on_reset` gets the module and name of each function that resets counters.
        """
        if "use_function" in self.terms:
            return _CallDetector(self)
        if "use_counter" in self.terms:
            return _CounterDetector(lambda: self.evaluate("use_counter"))
        module = getattr(sys.modules.get("torch"), device, None)
        return None if module is None else _AllocatorDetector(module, on_reset)


@functools.cache
def current() -> BackendContract:
    """Returns the contract of this process."""
    if not (text := os.environ.get(VARIABLE)):
        return BackendContract({})
    import json

    try:
        return BackendContract(json.loads(text))
    except (ValueError, AttributeError):
        raise ContractError(f'{VARIABLE} must be a JSON object, such as {{"load": "torch_xla"}}') from None


@functools.cache
def _compiled(code: str, key: str, kind: str) -> Any:
    return compile(code.strip(), f"<contract.{key}>", kind)


def _active_modes() -> tuple[list[Any], list[Any]]:
    """Returns this thread's function modes and dispatch modes, the outermost first."""
    core = getattr(sys.modules["torch"], "_C", None)
    if core is None:
        return [], []
    return (
        [core._get_function_stack_at(at) for at in range(core._len_torch_function_stack())],
        [core._get_dispatch_stack_at(at) for at in range(core._len_torch_dispatch_stack())],
    )


def _set_modes(function: list[Any], dispatch: list[Any]) -> None:
    core = sys.modules["torch"]._C
    while core._len_torch_function_stack():
        core._pop_torch_function_stack()
    while core._len_torch_dispatch_stack():
        core._pop_torch_dispatch_stack(None)
    for mode in function:
        core._push_on_torch_function_stack(mode)
    for mode in dispatch:
        core._push_on_torch_dispatch_stack(mode)


class UseDetector:
    """Detects work on the device. It never raises, because a backend's fault must not break the suite."""

    problem = ""
    """Why the profile's way to observe the device failed, if it did."""

    def read(self) -> tuple[int, ...]:
        """Returns numbers of which at least one grows when the device is used."""
        raise NotImplementedError

    def is_open(self) -> bool | None:
        """Returns whether this process has opened the device, or None if that is not known."""
        return True if any(self.read()) else None

    def prepare(self) -> None:
        """Makes the next use visible, however small it is."""

    def memory_in_use(self) -> int | None:
        """Returns the bytes that this process holds on all its chips, or None if that is not known."""
        return None


class _CounterDetector(UseDetector):
    """Reads the profile's `use_counter`, and goes on counting when a test sets that counter back to zero."""

    def __init__(self, counter: Callable[[], Any]) -> None:
        self._counter = counter
        self._last = self._before_reset = 0

    def read(self) -> tuple[int, ...]:
        try:
            count = int(self._counter() or 0)
        except Exception as error:
            self.problem = str(error)
        else:
            if count < self._last:
                self._before_reset += self._last
            self._last = count
        return (self._before_reset + self._last,)


class _CallDetector(UseDetector):
    """Counts the calls of the profile's `use_function`."""

    def __init__(self, contract: BackendContract) -> None:
        self._calls = 0
        owner_name, _, name = contract.terms["use_function"].rpartition(".")
        try:
            owner = contract._run("use_function", owner_name, "eval")
            original = getattr(owner, name)

            @functools.wraps(original)
            def counted(*args: Any, **kwargs: Any) -> Any:
                self._calls += 1
                return original(*args, **kwargs)

            stored = vars(owner).get(name)
            is_static = isinstance(stored, (staticmethod, classmethod))
            setattr(owner, name, staticmethod(counted) if is_static else counted)
        except Exception as error:
            self.problem = str(error)

    def read(self) -> tuple[int, ...]:
        return (self._calls,)


class _AllocatorDetector(UseDetector):
    """Reads the allocator counters in `torch.<device>`. A backend may lack any of them, or be half loaded."""

    def __init__(self, module: Any, on_reset: Callable[[Any, str], None]) -> None:
        # The functions are looked up now, because a test may replace them with mocks later.
        names = ("is_initialized", "device_count", "memory_allocated", "max_memory_allocated", "memory_stats")
        self._functions = {name: getattr(module, name, None) for name in (*names, "reset_peak_memory_stats")}
        for name in dir(module):
            if name.startswith("reset_") and "memory" in name:
                on_reset(module, name)

    def _call(self, name: str, *arguments: int) -> Any:
        function = self._functions[name]
        with contextlib.suppress(Exception):
            return function(*arguments) if function else None
        return None

    def is_open(self) -> bool | None:
        answer = self._call("is_initialized")
        return None if answer is None else bool(answer)

    def _chips(self) -> range:
        """Returns the chips whose counters can be read without opening the device."""
        return range(0 if self.is_open() is False else self._call("device_count") or 1)

    def read(self) -> tuple[int, ...]:
        allocations = peak = 0
        for chip in self._chips():
            with contextlib.suppress(Exception):
                allocations += int(self._call("memory_stats", chip)["allocation.all.allocated"])
            with contextlib.suppress(Exception):
                peak += int(self._call("max_memory_allocated", chip))
        return allocations, peak

    def memory_in_use(self) -> int | None:
        sizes = [self._call("memory_allocated", chip) for chip in self._chips()]
        return sum(sizes) if all(isinstance(size, int) for size in sizes) else None

    def prepare(self) -> None:
        """Resets the peak of a backend that does not count its allocations."""
        allocations, peak = self.read()
        if peak and not allocations:
            for chip in self._chips():
                self._call("reset_peak_memory_stats", chip)
