"""Explains a failed check, and writes a script that reproduces it with only torch."""

import base64
import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves

from nightrig.agent import contract
from nightrig.parity import backend, modes, settings
from nightrig.parity.calls import (
    Call,
    OnCpu,
    Placement,
    differentiable,
    fetch,
    leaves,
    named_tensors,
    random_like,
    returned,
)
from nightrig.parity.findings import ParityResult, ParityStatus
from nightrig.parity.rule import dtype_name

_HEADLINES = {
    ParityStatus.WRONG: "wrong result",
    ParityStatus.ERROR: "error",
    ParityStatus.UNSUPPORTED: "unsupported call",
    ParityStatus.INCOMPARABLE: "nothing to compare",
}


@dataclass(frozen=True)
class CheckedCall:
    """A call together with its result and the way it was run."""

    call: Call
    finding: ParityResult
    device: str
    backward: bool
    mode: str = modes.EAGER

    @backend.cpu_side()
    def explain(self, label: str) -> str:
        """Saves a reproducer named after `label`, and returns the message for the failed test."""
        headline = f"{_HEADLINES[self.finding.status]} on {self.device}"
        lines = [
            f"{headline} in {self.call.name}: {self.finding.message}",
            f"call: {describe_call(self.call)}",
        ]
        if script := reproducer(self):
            path = script_path(label)
            path.write_text(script, encoding="utf-8")
            lines.append(f"reproduce: {command_for(path)}")
        return "\n".join(lines)


_MAX_BYTES = 32 << 20
_SHOWN_ELEMENTS = 12
_SCRIPT = """\
{heading}
#
# Usage: python THIS_FILE [DEVICE]. It exits with 1 while the device is wrong, and with 0 once it is right.
import base64
import io
import sys

import torch

saved = torch.load(io.BytesIO(base64.b64decode({data!r})), weights_only=True)
device = sys.argv[1] if len(sys.argv) > 1 else {device!r}
{load}device = torch.device(device)


def call({parameters}):
{body}


def place(tensor, on_device):
    target = device if on_device else "cpu"
    if tensor.layout != torch.strided:
        return tensor.to(target)
    memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    if tensor.is_contiguous() and memory.numel() == tensor.numel():
        return tensor.to(target).detach()  # As in the check: a lazy device compiles a view into its kernel.
    return memory.to(target).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def is_right(name, actual, expected, allowed, dtype):
    if (actual.shape, actual.dtype) != (expected.shape, dtype):
        print(name, "is", actual.dtype, actual.shape, "and should be", dtype, expected.shape)
        return False
    actual = actual.to_dense().to(expected.dtype)
    right = (actual == expected) | (actual.isnan() & expected.isnan())
    if allowed is not None:
        right |= (actual - expected).abs() <= allowed
    for at in map(tuple, (~right).nonzero()[:10].tolist()):
        print(name, "at", list(at), "is", actual[at].item(), "and should be", expected[at].item())
    return bool(right.all())


torch.backends.cudnn.allow_tf32 = False
constants = [place(*each) for each in saved["constants"]]
inputs = [place(*each) for each in saved["inputs"]]
{execution}
results = {{name: result.detach().cpu() for name, result in results.items()}}  # A lazy device computes now.
with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # Compare without the backend.
    verdicts = [is_right(name, results[name], *wanted) for name, wanted in saved["wanted"].items()]
print("right" if all(verdicts) else "wrong")
sys.exit(not all(verdicts))
"""
_FORWARD = """\
with torch.no_grad():
    results = {function}(*inputs)"""
_BACKWARD = """\
leaves = {{name: inputs[index].requires_grad_() for name, index in {leaves!r}.items()}}
outputs = {function}(*inputs)
shapes = [[list(each.shape) for each in tensors] for tensors in (outputs, saved["upstream"])]
if shapes[0] != shapes[1]:
    sys.exit("the outputs have the shapes {{}} and should have {{}}".format(*shapes))
upstream = [place(gradient, True).to(output) for gradient, output in zip(saved["upstream"], outputs)]
gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
results = dict(zip(leaves, gradients))"""
_UNTIL_ERROR = """\
for index in {leaves!r}.values():
    inputs[index].requires_grad_()
{function}(*inputs)
results = {{}}"""


def describe_call(call: Call) -> str:
    """Returns the call on one line, with each tensor's dtype and shape, and the values of small ones."""
    arguments = [*map(_brief, call.args), *(f"{key}={_brief(each)}" for key, each in call.kwargs.items())]
    return f"{call.name}({', '.join(arguments)})"


def _brief(value: Any) -> str:
    if isinstance(value, OnCpu):
        return f"{_brief(value.value)} on the CPU"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_brief, value))}]"
    if not isinstance(value, Tensor):
        return textwrap.shorten(repr(value), 200)
    text = f"{dtype_name(value.dtype)}{list(value.shape)}"
    if value.layout != torch.strided:
        return f"{text} {value.layout}"
    if not value.is_contiguous():
        text += f" strides {list(value.stride())}"
    if value.numel() > _SHOWN_ELEMENTS:
        return text
    shown = (f"{each:.9g}" if isinstance(each, float) else str(each) for each in value.flatten().tolist())
    return f"{text} {{{', '.join(shown)}}}"


@backend.cpu_side()
def reproducer(checked: CheckedCall) -> str | None:
    """Returns a script that reproduces a failed check. To write it, the call is run again.

    Returns None if fixed values cannot show the failure, as with a random result, or if they exceed 32 MiB.
    """
    wanted = {}
    for each in checked.finding.comparisons:
        if each.expected is not None:
            dtype = each.expected.dtype if each.allowed is None else getattr(torch, each.dtype)
            wanted[each.name] = (each.expected, each.allowed, dtype)
    try:
        trace = _Trace(checked, checked.device)
    except Exception:  # The device no longer accepts tensors.
        return None
    expected = trace
    if checked.backward:
        # The upstream gradients must fit the CPU's outputs, because the device's may have wrong shapes.
        call = checked.call
        expected = _Trace(
            replace(checked, call=replace(call, function=call.reference or call.function)), "cpu"
        )
        if trace.completed and len(trace.outputs) < len(expected.outputs):
            # The device dropped the graph of an output. Only the CPU's trace knows which one.
            return _script(checked, _Trace(checked, "cpu"), expected.outputs, wanted)
    if not wanted and checked.finding.status is not ParityStatus.ERROR:
        return None
    return _script(checked, trace, expected.outputs, wanted)


@backend.cpu_side()
def crash_reproducer(call: Call, device: str, backward: bool, mode: str = modes.EAGER) -> str | None:
    """Returns a script that shows whether a call finishes, or None. It is made without using the device."""
    finding = ParityResult(ParityStatus.ERROR, "The process died or was stopped during this call.")
    checked = CheckedCall(call, finding, device, backward, mode)
    with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
        trace = _Trace(checked, "cpu")
        return _script(checked, trace, trace.outputs, {}) if trace.completed else None
    return None


def script_path(label: str) -> Path:
    return settings.artifacts() / f"repro-{settings.file_name(label)}.py"


def command_for(path: Path) -> str:
    """Returns the command that runs a script."""
    # A job's folder is moved after the run, so give the path relative to the job's log.
    return f"python artifacts/{path.name}" if path.parent.name == "artifacts" else f"python {path}"


class _Trace:
    """Runs a call's function on one device, and keeps its torch calls up to the first exception."""

    def __init__(self, checked: CheckedCall, device: str) -> None:
        call = checked.call
        with backend.device_side(device):
            args, kwargs = Placement(device).arguments(call, gradients=checked.backward)
        if isinstance(call.kwargs.get("device"), str):
            kwargs["device"] = torch.device(device)  # The script replaces a device, but not a string.
        self.inputs = dict(named_tensors(args, kwargs))
        first_names: dict[int, str] = {}  # A tensor that is passed twice is saved once.
        for name, tensor in self.inputs.items():
            first_names.setdefault(id(tensor), name)
        self.distinct_names = list(first_names.values())
        self.tracer = SourceTracer([self.inputs[name] for name in self.distinct_names], device)
        self.results = {f"{name} after the call": tensor for name, tensor in self.inputs.items()}
        self.outputs: list[Tensor] = []
        """The outputs that the backward pass starts from."""
        self.completed = False
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with backend.device_side(device), torch.set_grad_enabled(checked.backward), self.tracer:
                result = call.function(*args, **kwargs)
                self.outputs = differentiable(call, result) if checked.backward else []
            self.results |= returned(result)
            self.completed = True


def _script(checked: CheckedCall, trace: _Trace, outputs: list[Tensor], wanted: dict[str, Any]) -> str | None:
    """Returns the script for a trace, or None if it is too large. `outputs` shape the upstream gradients."""
    call, tracer = checked.call, trace.tracer
    function = "call"
    if checked.mode != modes.EAGER:
        function = f"torch.compile(call, backend={modes.backend_of(checked.mode)!r})"
    if checked.backward:
        gradients = {
            f"gradient of {name}": tracer.parameters.index(tracer.source(tensor))
            for name, tensor in trace.inputs.items()
            if tensor.requires_grad
        }
        execution = (_BACKWARD if trace.completed else _UNTIL_ERROR).format(
            function=function, leaves=gradients
        )
        ending = tracer.source(trace.outputs)
    else:
        # With nothing to compare, return every result: a lazy device runs a call only when one is read.
        names = [name for name in trace.results if name in wanted or not wanted]
        pairs = (f"{name!r}: {tracer.source(trace.results[name])}" for name in names)
        execution = _FORWARD.format(function=function)
        ending = f"{{{', '.join(pairs)}}}"
    originals = call.tensors()
    kept = [each for each in tree_leaves((call.args, call.kwargs)) if isinstance(each, OnCpu)]
    on_cpu = {id(tensor) for _, tensor in leaves("", kept)}
    saved = {
        "inputs": [
            (originals[name].detach(), id(originals[name]) not in on_cpu) for name in trace.distinct_names
        ],
        "constants": tracer.constants,
        "upstream": list(call.upstream or random_like(outputs)),
        "wanted": wanted,
    }
    data = io.BytesIO()
    torch.save(saved, data)
    if data.tell() > _MAX_BYTES:
        return None
    heading = [*describe_call(call).splitlines(), *checked.finding.message.splitlines()]
    load = textwrap.indent(contract.current().load_code, "    ")
    return _SCRIPT.format(
        heading="\n".join(f"# {line}" for line in heading),
        device=checked.device,
        load=load and f'if device != "cpu":\n{load}\n',
        parameters=", ".join(tracer.parameters),
        body=textwrap.indent("\n".join([*tracer.lines, f"return {ending}"]), "    "),
        data=base64.b64encode(data.getvalue()).decode(),
        execution=execution,
    )


class SourceTracer(TorchFunctionMode):
    """Records the torch calls that a function makes, as lines of Python source.

    The lines use the names `device` and `constants`, which lists the tensors that are neither inputs nor
    results of a call.
    """

    def __init__(self, inputs: Sequence[Tensor], device: str) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.constants: list[tuple[Tensor, bool]] = []
        """Each with whether it was on the device."""
        self._device_type = torch.device(device).type
        self._names: dict[int, str] = {}
        self._defined: set[str] = set()
        self._alive: list[object] = []  # An id is unique only while its object is alive.
        self.parameters = [self._name(tensor) for tensor in inputs]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = (
            [*map(self._traced, args)],
            {key: self._traced(each) for key, each in (kwargs or {}).items()},
        )
        arguments = [*map(self.source, args), *(f"{key}={self.source(each)}" for key, each in kwargs.items())]
        self.lines.append(f"{_path(func)}({', '.join(arguments)})")
        result = func(*args, **kwargs)
        several = isinstance(result, (list, tuple)) and any(isinstance(each, Tensor) for each in result)
        if isinstance(result, Tensor):
            self.lines[-1] = f"{self._name(result)} = {self.lines[-1]}"
        elif several:
            names = (self._name(each) if isinstance(each, Tensor) else "_" for each in result)
            self.lines[-1] = f"[{', '.join(names)}] = {self.lines[-1]}"
        # A query such as `shape` needs no line, because later lines contain its answer.
        elif result is not None:
            self.lines.pop()
        return result

    def _traced(self, value: Any) -> Any:
        """Wraps an argument that is a function, so that its first call is written down as a definition."""
        if not isinstance(value, (FunctionType, torch.nn.Module)):
            return value

        def wrapper(*tensors: Tensor) -> Any:
            if name in self._defined:
                return value(*tensors)
            self._defined.add(name)
            head, outer, self.lines = f"def {name}({', '.join(map(self._name, tensors))}):", self.lines, []
            try:
                with self:
                    result = value(*tensors)
                self.lines.append(f"return {self.source(result)}")
                return result
            finally:
                outer[-1:-1] = [head, *(f"    {line}" for line in self.lines)]
                self.lines = outer

        name = self._names[id(wrapper)] = f"function{len(self._names)}"
        self._alive.append(wrapper)
        return wrapper

    def source(self, value: Any) -> str:
        """Returns a Python expression for `value`."""
        if isinstance(value, Tensor):
            if id(value) not in self._names:
                self._names[id(value)] = f"constants[{len(self.constants)}]"
                self._alive.append(value)
                with backend.device_side(value.device.type):
                    self.constants.append((fetch(value), value.device.type != "cpu"))
            return self._names[id(value)]
        if isinstance(value, list):
            return f"[{', '.join(map(self.source, value))}]"
        if isinstance(value, tuple):
            items = ", ".join(map(self.source, value))
            return f"({items},)" if len(value) == 1 else f"({items})"
        if isinstance(value, slice):
            return f"slice{self.source((value.start, value.stop, value.step))}"
        if isinstance(value, torch.device):
            return "device" if value.type == self._device_type else repr(str(value))
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
        return self._names.get(id(value)) or repr(value)

    def _name(self, tensor: Tensor) -> str:
        self._alive.append(tensor)
        return self._names.setdefault(id(tensor), f"t{len(self._names)}")


def _path(function: Callable[..., Any]) -> str:
    """Returns the dotted name by which a script can call `function`."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return f"torch.ops.{function}"
    if public := resolve_name(function):
        return str(public)
    owner = function.__qualname__.partition(".")[0]
    if owner in ("Tensor", "TensorBase"):
        return f"torch.Tensor.{function.__name__}"
    return f"{'torch._VF' if owner == '_VariableFunctionsClass' else function.__module__}.{function.__name__}"
