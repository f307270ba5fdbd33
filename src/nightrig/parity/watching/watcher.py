"""The dispatch mode that compares a test's operator calls with the CPU, or computes them there.

The variable NIGHTRIG_WATCH holds its settings, a `values.explanation.Watch` as JSON.
"""

import _thread
import contextlib
import functools
import json
import linecache
import os
import re
import sys
from collections.abc import Hashable
from types import FrameType
from typing import Any

import torch
from nightrig_startup import Unpatched  # type: ignore[import-not-found]
from torch.utils._python_dispatch import TorchDispatchMode

from nightrig import agent
from nightrig.agent import contract
from nightrig.parity.checking import describe_error
from nightrig.parity.recording.recorder import enter_in_all_threads, signature
from nightrig.parity.watching.comparing import judge_results, parity_call
from nightrig.parity.watching.notes import NoteWriter, note_line
from nightrig.parity.watching.operators import DeviceCall, Operator

MAX_CALL_SITES = 20_000
"""The table of distinct calls is emptied when it has this many entries."""
_FORWARD_LINES = 1 << 16
"""How many recent autograd nodes remember the line that made them."""
_STALL_STATUS = 124
_OWN_FRAMES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__), "<")
_AGENT = os.path.dirname(agent.__file__) + os.sep
_LIBRARY_FOLDER = re.compile(r".*/(site|dist)-packages/")

_decode = json.JSONDecoder().decode

SourceLine = tuple[str, int]


def _only_passes_the_call_on(frame: FrameType) -> bool:
    """Returns True for a frame of torch, of the watcher, or of a function mode such as torchax's."""
    return frame.f_code.co_filename.startswith(_OWN_FRAMES) or frame.f_code.co_name == "__torch_function__"


class _CallSite:
    """Counts the calls that have the same operator, source line, shapes, dtypes and strides."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.running_line = note_line(kind="running", **fields)
        self.count = 0


class Watcher:
    """Handles the calls of one process. All its threads share it."""

    def __init__(self, settings: dict[str, Any], device_type: str, folder: str) -> None:
        self._settings = settings
        self._device_type = device_type
        self._folder = folder
        self._source = os.path.join(os.path.realpath(os.environ.get("NIGHTRIG_SOURCE", ".")), "")
        self._operator = functools.cache(functools.partial(Operator, device_type=device_type))
        self._forward_lines: dict[int, tuple[int, SourceLine]] = {}
        self._sites: dict[Hashable, _CallSite] = {}
        self._noted: set[tuple[str, str]] = set()
        self._test = ""
        self._faults = 0
        """Grows with each call that raises, and with each call of an operator that was found wrong."""
        self._writer: NoteWriter | None = None
        os.register_at_fork(after_in_child=lambda: setattr(self, "_writer", None))

    @property
    def writer(self) -> NoteWriter:
        """This process's files. A process that never uses the device gets none."""
        if self._writer is None:
            self._writer = NoteWriter(self._folder)
            if self._settings["stall"]:
                _thread.start_new_thread(self._exit_on_stall, (self._writer,))
        return self._writer

    def _exit_on_stall(self, writer: NoteWriter) -> None:
        while writer.running.longest_seconds() < self._settings["stall"]:
            Unpatched.sleep(0.2)
        os._exit(_STALL_STATUS)

    def handle(self, mode: TorchDispatchMode, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operator = self._operator(function)
        call = DeviceCall(operator, args, kwargs)
        device = call.device() if operator.computes else None
        if device is None or device.type != self._device_type:
            return function(*args, **kwargs)
        line, node = self._origin()
        if line[0].startswith(_AGENT):  # The agent's own checks of the device are no part of the test.
            return function(*args, **kwargs)
        site = self._site_of(call, line, node)
        if operator.is_among(self._settings["on_cpu"]):
            return self._substitute(mode, call, site, device)
        return self._observe(mode, call, site, device)

    def _substitute(self, mode: TorchDispatchMode, call: DeviceCall, site: _CallSite, device: Any) -> Any:
        """Computes the call on the CPU. If the CPU cannot, the device runs it after all."""
        on_cpu = call.copied_to_cpu()
        if site.count == 1 and site.fields["call"] in self._settings["save"]:
            self._save(call, on_cpu)
        try:
            result = on_cpu.run_on_cpu()
        except Exception as error:
            self._note("kept", site, message=describe_error(error))
            return self._run_on_device(mode, call, site)
        return call.take_results(on_cpu, result, device)

    def _observe(self, mode: TorchDispatchMode, call: DeviceCall, site: _CallSite, device: Any) -> Any:
        """Runs the call on the device, and notes if it raises, or if its results break the rule.

        A composite operator is not blamed when one of the operators that it called was at fault.
        """
        inputs = call.copied_to_cpu() if self._is_compared(call, site) else None
        faults_before = self._faults
        try:
            result = self._run_on_device(mode, call, site)
            if inputs and not (call.operator.composite_key and self._faults != faults_before):
                self._compare(call, inputs, result, site, device)
        except Exception as error:
            if not (call.operator.composite_key and self._faults != faults_before):
                self._blame_for_error(call, inputs, site, error)
            raise
        if ("wrong", call.operator.name) in self._noted:
            self._faults += 1
        return result

    def _is_compared(self, call: DeviceCall, site: _CallSite) -> bool:
        """Chooses the 1st, 2nd, 4th, 8th... call of each site, which keeps a long loop fast."""
        compare = self._settings["compare"]
        if compare == "none" or ("wrong", call.operator.name) in self._noted:
            return False
        if call.is_random:  # Comparing takes many draws, which changes the test's own numbers.
            self._note("random", site)
            return call.operator.is_among(self._settings["draw"]) and site.count == 1
        return compare == "all" or not site.count & (site.count - 1)

    def _run_on_device(self, mode: TorchDispatchMode, call: DeviceCall, site: _CallSite) -> Any:
        operator = call.operator
        with self.writer.running.during(site.running_line):
            if operator.composite_key is None:
                return call.run()
            with mode:
                return operator.function._op_dk(operator.composite_key, *call.args, **call.kwargs)

    def _compare(
        self, call: DeviceCall, inputs: DeviceCall, result: Any, site: _CallSite, device: Any
    ) -> None:
        # A lazy device computes only when the result is read, and may crash or raise then.
        with self.writer.running.during(site.running_line):
            verdict = judge_results(call, inputs, result, str(device))
        if verdict.kind == "wrong":
            self._note("wrong", site, call=call.describe(), message=verdict.message)
            self._save(call, inputs)
        elif verdict.kind != "equal":
            self._note(verdict.kind, site)

    def _blame_for_error(
        self, call: DeviceCall, inputs: DeviceCall | None, site: _CallSite, error: Exception
    ) -> None:
        """Notes the error, unless the CPU refuses the call too."""
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            inputs = inputs or call.copied_to_cpu()
            inputs.copied_to_cpu().run_on_cpu()
            self._faults += 1
            self._note("raises", site, message=describe_error(error))
            self._save(call, inputs)

    def _save(self, call: DeviceCall, inputs: DeviceCall) -> None:
        with contextlib.suppress(Exception):  # The explanation then has no script.
            self.writer.save_call(call.operator.name, parity_call(call, inputs))

    def _site_of(self, call: DeviceCall, line: SourceLine, node: str) -> _CallSite:
        if (test := os.environ.get("NIGHTRIG_WATCHED_TEST", "")) != self._test:
            self._test, self._sites, self._noted = test, {}, set()
        operator = call.operator
        key = operator, line, node, signature(call.args, []), signature(call.kwargs.items(), [])
        site = self._sites.get(key)
        if site is None:
            if len(self._sites) >= MAX_CALL_SITES:
                self._sites = {}
            fields = {
                "test": _decode(test) if test else "",
                "operator": operator.name,
                "call": call.describe(),
                "line": self._line_text(line),
                "backward": node,
                "composite": operator.composite_key is not None,
            }
            site = self._sites[key] = _CallSite(fields)
            self._note("seen", site)
        site.count += 1
        return site

    def _origin(self) -> tuple[SourceLine, str]:
        """Returns the line that made the call or its forward call, and the backward node if any."""
        node: Any = torch._C._current_autograd_node()
        if node is not None:
            number = node._sequence_nr()
            known, line = self._forward_lines.get(number % _FORWARD_LINES, (None, ("", 0)))
            return line if known == number else ("", 0), node.name()
        frame: FrameType | None = sys._getframe()
        while frame is not None and _only_passes_the_call_on(frame):
            frame = frame.f_back
        line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        # Autograd makes an operator's node just before the operator runs.
        number = torch._C._autograd._get_sequence_nr() - 1
        if self._forward_lines.get(number % _FORWARD_LINES, (None,))[0] != number:
            self._forward_lines[number % _FORWARD_LINES] = number, line
        return line, ""

    def _line_text(self, line: SourceLine) -> str:
        file, number = line
        name = _LIBRARY_FOLDER.sub("", file).removeprefix(self._source)
        return (
            f"{name}:{number}: {linecache.getline(file, number).strip()}".removesuffix(": ") if file else ""
        )

    def _note(self, kind: str, site: _CallSite, **fields: str) -> None:
        """Writes the first note of this kind for the site's operator in the current test."""
        if (key := (kind, site.fields["operator"])) not in self._noted:
            self._noted.add(key)
            self.writer.write(note_line(kind=kind, **site.fields | fields))


class WatchingMode(TorchDispatchMode):
    """Passes each operator call to a `Watcher`."""

    supports_higher_order_operators = True

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watcher = watcher

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Turns off torch's guard against Dynamo, which would import it and slow down every call."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets `torch.compile` go on compiling. Under other modes it runs the function eagerly."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        has_subclass = any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types)
        # A backend's own mode, such as torchax's, must get the calls on its tensor subclass.
        if has_subclass and not contract.current().has_dispatch_mode:
            return NotImplemented  # A subclass such as DTensor goes first; its plain calls come back here.
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            return self._watcher.handle(self, func, args, kwargs or {})


def _note_compiling(watcher: Watcher) -> None:
    """Makes the watcher write a note when Dynamo compiles something, without importing Dynamo before that."""
    original = torch.compile

    @functools.cache
    def register() -> None:
        from torch._dynamo.callback import on_compile_start

        on_compile_start(lambda *_: note())

    @functools.cache
    def note() -> None:
        watcher.writer.write(note_line(kind="compiled"))

    @functools.wraps(original)
    def compile_and_note(*args: Any, **kwargs: Any) -> Any:
        register()
        return original(*args, **kwargs)

    torch.compile = compile_and_note


def _hide_from_dynamo(function: Any) -> None:
    """Keeps Dynamo from compiling the function, and all that it calls."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def start() -> None:
    settings = json.loads(os.environ["NIGHTRIG_WATCH"])
    folder = os.path.join(os.environ["NIGHTRIG_ARTIFACTS"], settings["folder"])
    os.makedirs(folder, exist_ok=True)
    watcher = Watcher(settings, os.environ["NIGHTRIG_DEVICE"], folder)
    _note_compiling(watcher)
    with contextlib.suppress(AttributeError):  # Versions of torch without it do not compile under a mode.
        _hide_from_dynamo(WatchingMode.__torch_dispatch__)
    enter_in_all_threads(lambda: WatchingMode(watcher))
