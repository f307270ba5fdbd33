"""Turns a saved call into a short script that needs only torch and the backend.

It runs in the job as `python -m nightrig.parity.watching.scripts CALL_FILE FAULT OUTPUT_FILE`. A script is
kept only if it was seen to fail on the device and to pass on the CPU. Calls may crash or hang, so the
device is used only in child processes, where the backend allows that.
"""

import faulthandler
import json
import keyword
import math
import os
import resource
import signal
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nightrig.agent import contract
from nightrig.parity.calls import Call, OnCpu, Placement, leaves
from nightrig.parity.checking import check_call
from nightrig.parity.reproducer import CheckedCall, SourceTracer, reproducer
from nightrig.parity.watching.comparing import CallVerdict, judge_results
from nightrig.parity.watching.notes import load_call
from nightrig.parity.watching.operators import DeviceCall, Operator
from nightrig.parity.watching.shrinking import FEW_ELEMENTS, evenly_spaced, shrink

SHRINKING_SECONDS = 20
HANG_SECONDS = 10
"""A single call that takes this long counts as hanging."""
_CHILD_SECONDS = 120
_MAX_LITERAL_ELEMENTS = 512

_CONTEXTS = {
    "plain": "result = {operator}({arguments})",
    "backward": """\
results, start = [], torch.ones((), requires_grad=True)  # It fails only during a backward pass.
start.register_hook(lambda _: results.append({operator}({arguments})))
start.backward()
result = results[0]""",
    "compiled": """\
result = torch.compile(lambda: {operator}({arguments}), backend="aot_eager")()  # Only compiled, it fails.""",
}
"""The ways in which a script can make the call, the simplest first."""

_SCRIPT = """\
import sys
import torch
{load}
def call(device):
{body}

device = sys.argv[1] if len(sys.argv) > 1 else {device!r}
{check}
"""
_COMPARISON = """\
actual, expected = call(device).cpu(), call("cpu")
torch.testing.assert_close(actual, expected, rtol=0, atol={:.2g}, equal_nan=True)"""


class _TooManyValues(Exception):
    """A tensor is too large to be written out in a script."""


class _ChildEnd(NamedTuple):
    status: int
    """0 if the function returned, 1 if it raised, and minus the signal if one ended the process."""
    value: Any = None


def _works_after_fork(device: str) -> bool:
    """Returns False for a backend with its own mode. torchax starts JAX's threads as it loads that mode."""
    return device == "cpu" or not contract.current().has_dispatch_mode


def _in_child(function: Callable[[], object], device: str, seconds: int = _CHILD_SECONDS) -> _ChildEnd:
    """Calls the function in a forked child. The time to open the device does not count towards `seconds`.

    If a child could not use the device, the function runs in this process.
    """
    if not _works_after_fork(device):
        try:
            return _ChildEnd(0, function())
        except (Exception, SystemExit):
            return _ChildEnd(1)
    with tempfile.TemporaryFile("w+") as answer:
        if (child := os.fork()) == 0:
            status = 1
            try:
                faulthandler.disable()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.alarm(_CHILD_SECONDS)
                torch.ones(1).to(device)
                signal.alarm(seconds)
                print(json.dumps(function()), file=answer, flush=True)
                status = 0
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        answer.seek(0)
        return _ChildEnd(status, None if status else json.load(answer))


class ScriptWriter:
    """Looks for a script for one call. `fault` is `wrong`, `raises`, `crashes` or `hangs`."""

    def __init__(self, call: Call, fault: str, device: str) -> None:
        self._call, self._fault, self._device = call, fault, device
        self._operator = Operator(call.function, device)
        self._seconds = HANG_SECONDS if fault == "hangs" else _CHILD_SECONDS

    def verified_script(self) -> str:
        """Returns the first script that fails on the device and passes on the CPU, or an empty string."""
        if self._fault in ("crashes", "hangs") and not _works_after_fork(self._device):
            return ""
        for context in _CONTEXTS:
            for script in self._scripts(context):
                on_device = _in_child(partial(_execute, script, self._device), self._device, self._seconds)
                if (
                    self._is_the_fault(on_device)
                    and not _in_child(partial(_execute, script, "cpu"), "cpu").status
                ):
                    return script
        return ""

    def _is_the_fault(self, end: _ChildEnd) -> bool:
        if self._fault in ("crashes", "hangs"):
            return end.status not in (0, 1) and (end.status == -signal.SIGALRM) == (self._fault == "hangs")
        return end.status == 1

    def _scripts(self, context: str) -> list[str]:
        if self._fault not in ("crashes", "hangs"):
            return _in_child(partial(self._scripts_from_results, context), self._device).value or []

        def dies(call: Call) -> bool:
            if not _is_accepted(call):
                return False
            return self._is_the_fault(
                _in_child(partial(self._run, call, context), self._device, self._seconds)
            )

        seconds = HANG_SECONDS if self._fault == "hangs" else SHRINKING_SECONDS
        return list(self._short_script(shrink(self._call, dies, seconds), context, CallVerdict("wrong")))

    def _scripts_from_results(self, context: str) -> list[str]:
        """Returns scripts for a call that gives a wrong result or raises, the shortest first."""
        first = self._outcome(self._call, context)
        if first is None:
            return []

        def fails_alike(call: Call) -> bool:
            outcome = self._outcome(call, context)
            return outcome is not None and outcome.value == first.value

        call = shrink(self._call, fails_alike, SHRINKING_SECONDS)
        scripts = list(self._short_script(call, context, self._outcome(call, context) or first))
        if context == "plain" and (finding := check_call(call, self._device)).failed:
            scripts += filter(None, [reproducer(CheckedCall(call, finding, self._device, backward=False))])
        return scripts

    def _outcome(self, call: Call, context: str) -> CallVerdict | None:
        """Returns how the call shows the fault, or None. For an error, `value` is the start of its text."""
        if not _is_accepted(call):
            return None
        try:
            verdict = CallVerdict(*self._run(call, context))
        except Exception as error:
            words = "".join(filter(str.isalpha, f"{type(error).__name__}{error}"))
            return CallVerdict("wrong", value=words[:60]) if self._fault == "raises" else None
        return verdict if verdict.kind == self._fault else None

    def _run(self, call: Call, context: str) -> CallVerdict:
        placed = DeviceCall(self._operator, *Placement(self._device).arguments(call, gradients=False))
        inputs = placed.copied_to_cpu()
        names: dict[str, Any] = {"torch": torch, "function": call.function, "placed": placed}
        exec(_CONTEXTS[context].format(operator="function", arguments="*placed.args, **placed.kwargs"), names)
        return judge_results(placed, inputs, names["result"], self._device)

    def _short_script(self, call: Call, context: str, verdict: CallVerdict) -> Iterator[str]:
        """Yields a script with the call's values in its text, unless they are too many."""
        lines, arguments = [], []
        named = [*zip(self._operator.argument_names, call.args, strict=False), *call.kwargs.items()]
        for position, (name, value) in enumerate(named):
            try:
                source = _source(value)
            except _TooManyValues:
                return
            if any(isinstance(leaf, Tensor) for _, leaf in leaves(name, value)):
                variable = f"{name}_" if keyword.iskeyword(name) or name in ("result", "start") else name
                lines.append(f"{variable} = {source}")
                source = variable
            arguments.append(source if position < len(call.args) else f"{name}={source}")
        lines.append(
            _CONTEXTS[context].format(operator=f"torch.ops.{call.name}", arguments=", ".join(arguments))
        )
        if self._fault == "wrong":
            lines.append(f"return {verdict.value or 'result'}")
            check = _COMPARISON.format(verdict.allowed if math.isfinite(verdict.allowed) else 0)
        else:
            lines.append("return result")
            check = _copy_results([str(each.type) for each in self._operator.function._schema.returns])
        load = contract.current().load_code
        body = textwrap.indent("\n".join(lines), "    ")
        yield _SCRIPT.format(load=load and f"{load}\n", body=body, device=self._device, check=check)


def _copy_results(types: list[str]) -> str:
    """Returns the line that prints results of these types. A lazy device computes only when they are read."""
    if types == ["Tensor"]:
        return "print(call(device).cpu())"
    if len(types) > 1 or types == ["List[Tensor]"]:
        return "print([each.cpu() for each in call(device) if torch.is_tensor(each)])"
    return "print(call(device))"


def _is_accepted(call: Call) -> bool:
    """Returns whether the CPU accepts the call. Its kernels do not check every size, and so may crash."""

    def run() -> None:
        args, kwargs = Placement().arguments(call, gradients=False)
        call.function(*args, **kwargs)

    return _in_child(run, "cpu", HANG_SECONDS).status == 0


def _execute(script: str, device: str) -> None:
    sys.argv[1:] = [device]
    try:
        exec(script, {"__name__": "__main__"})
    except SystemExit as stop:
        if stop.code:
            raise


def _source(value: Any, on_device: bool = True) -> str:
    """Returns the expression for an argument. A tensor keeps its strides."""
    if isinstance(value, OnCpu):
        return _source(value.value, on_device=False)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_source(item, on_device) for item in value)}]"
    if isinstance(value, torch.device):
        return "device"
    if not isinstance(value, Tensor):
        return SourceTracer([], "cpu").source(value)
    moved = ".to(device)" if on_device else ""
    if value.is_contiguous():
        return f"{_values_source(value)}{moved}"
    order = sorted(range(value.dim()), key=value.stride, reverse=True)
    if value.permute(order).is_contiguous():
        inverse = ", ".join(str(order.index(dim)) for dim in range(value.dim()))
        return f"{_values_source(value.permute(order))}{moved}.permute({inverse})"
    memory = value.as_strided([value.untyped_storage().nbytes() // value.element_size()], [1], 0)
    layout = f"{list(value.shape)}, {list(value.stride())}, {value.storage_offset()}"
    return f"{_values_source(memory)}{moved}.as_strided({layout})"


def _values_source(tensor: Tensor) -> str:
    """Returns an expression for a contiguous CPU tensor with these values."""
    dtype = "" if tensor.dtype in (torch.float32, torch.int64, torch.bool) else f", dtype={tensor.dtype}"
    if not tensor.numel():
        return f"torch.zeros({list(tensor.shape)}, dtype={tensor.dtype})"
    if tensor.numel() > FEW_ELEMENTS and tensor.is_floating_point():
        first, last = (float(f"{each:.2g}") for each in tensor.flatten()[[0, -1]].tolist())
        if math.isfinite(first + last) and torch.equal(tensor, evenly_spaced(first, last, tensor)):
            cast = f".to({tensor.dtype})" if dtype else ""
            return f"torch.linspace({first}, {last}, {tensor.numel()}).reshape({list(tensor.shape)}){cast}"
    if tensor.numel() > _MAX_LITERAL_ELEMENTS:
        raise _TooManyValues

    def shortest(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(shortest, value))
        if not isinstance(value, float):
            return value
        forms = (float(f"{value:.{digits}g}") for digits in (2, 4, 9))
        return next((form for form in forms if torch.tensor(form, dtype=tensor.dtype).item() == value), value)

    return f"torch.tensor({SourceTracer([], 'cpu').source(shortest(tensor.tolist()))}{dtype})"


def main(call_file: str, fault: str, output: str) -> None:
    torch.set_num_threads(1)  # A forked child cannot use its parent's thread pool.
    if script := ScriptWriter(load_call(call_file), fault, os.environ["NIGHTRIG_DEVICE"]).verified_script():
        Path(output).write_text(script, encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
