"""Explains a failed check, and writes a script that shows it again with torch alone."""

import base64
import contextlib
import io
import textwrap
import warnings
from typing import Any

import torch
from torch import Tensor

from nightrig.parity import modes
from nightrig.parity.calls import Call, OnCpu, Side, named_tensors
from nightrig.parity.findings import Finding, Status
from nightrig.parity.rule import dtype_name
from nightrig.parity.runs import differentiable, random_like, returned
from nightrig.parity.transcript import Transcript

_MOST_BYTES = 32 << 20
_SHOWN_ELEMENTS = 12
_SCRIPT = """\
{heading}
#
# Usage: python THIS_FILE [DEVICE]. It exits with 1 while the device is wrong, and with 0 once it is right.
import base64
import io
import sys

import torch

device = torch.device(sys.argv[1] if len(sys.argv) > 1 else {device!r})


def call({parameters}):
{body}


def place(tensor, on_device):
    target = device if on_device else "cpu"
    if tensor.layout != torch.strided:
        return tensor.to(target)
    memory = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
    return memory.to(target).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()


def is_right(name, actual, expected, allowed, dtype):
    if (actual.shape, actual.dtype) != (expected.shape, dtype):
        print(name, "is", actual.dtype, actual.shape, "and should be", dtype, expected.shape)
        return False
    actual = actual.detach().cpu().to_dense().to(expected.dtype)
    right = (actual == expected) | (actual.isnan() & expected.isnan())
    if allowed is not None:
        right |= (actual - expected).abs() <= allowed
    for at in map(tuple, (~right).nonzero()[:10].tolist()):
        print(name, "at", list(at), "is", actual[at].item(), "and should be", expected[at].item())
    return bool(right.all())


saved = torch.load(io.BytesIO(base64.b64decode({data!r})), weights_only=True)
torch.backends.cudnn.allow_tf32 = False
constants = [place(*each) for each in saved["constants"]]
inputs = [place(*each) for each in saved["inputs"]]
{execution}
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
upstream = [place(gradient, True).to(output) for gradient, output in zip(saved["upstream"], outputs)]
gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
results = dict(zip(leaves, gradients))"""


def describe_call(call: Call) -> str:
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


def reproducer(
    call: Call, finding: Finding, device: str, *, backward: bool = False, mode: str = modes.EAGER
) -> str | None:
    """A script for a failed `check_call` with the same arguments, which runs the call once more.

    None if no fixed values can show the failure, as with a random result, or if they take over 32 MiB.
    """
    wanted = {
        each.name: (
            each.expected,
            each.allowed,
            getattr(torch, each.dtype) if each.allowed is not None else each.expected.dtype,
        )
        for each in finding.comparisons
        if each.expected is not None
    }
    if not wanted and finding.status is not Status.ERROR:
        return None
    try:
        args, kwargs = Side(device).arguments(call, gradients=backward)
    except Exception:  # the device takes no tensors any more
        return None
    placed = dict(named_tensors(args, kwargs))
    originals = call.tensors()
    names = list({id(tensor): name for name, tensor in reversed(placed.items())}.values())[::-1]
    transcript = Transcript([placed[name] for name in names], device)
    ends: list[Tensor] = []
    results = {f"{name} after the call": tensor for name, tensor in placed.items()}
    with contextlib.suppress(Exception), warnings.catch_warnings(), torch.set_grad_enabled(backward):
        warnings.simplefilter("ignore")
        with transcript:
            result = call.function(*args, **kwargs)
            ends = differentiable(call, result) if backward else []
        results |= returned(result)
    function = "call" if mode == modes.EAGER else f"torch.compile(call, backend={modes.backend_of(mode)!r})"
    if backward:
        leaves = {
            f"gradient of {name}": transcript.parameters.index(transcript.source(tensor))
            for name, tensor in placed.items()
            if tensor.requires_grad
        }
        execution, ending = _BACKWARD.format(function=function, leaves=leaves), transcript.source(ends)
    else:
        pairs = (f"{name!r}: {transcript.source(results[name])}" for name in wanted if name in results)
        execution, ending = _FORWARD.format(function=function), f"{{{', '.join(pairs)}}}"
    saved = {
        "inputs": [(originals[name].detach(), placed[name].device.type != "cpu") for name in names],
        "constants": transcript.constants,
        "upstream": list(call.upstream or random_like(ends)),
        "wanted": wanted,
    }
    data = io.BytesIO()
    torch.save(saved, data)
    if data.tell() > _MOST_BYTES:
        return None
    return _SCRIPT.format(
        heading="\n".join(
            f"# {line}" for line in (*describe_call(call).splitlines(), *finding.message.splitlines())
        ),
        device=device,
        parameters=", ".join(transcript.parameters),
        body=textwrap.indent("\n".join([*transcript.lines, f"return {ending}"]), "    "),
        data=base64.b64encode(data.getvalue()).decode(),
        execution=execution,
    )
