"""The CPU plays the device. A mode breaks its `torch.amax`, for the check and for the script alike."""

import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode

from nightrig.parity.calls import Call
from nightrig.parity.checking import check_call
from nightrig.parity.reproducer import CheckedCall, reproducer


class Broken(TorchFunctionMode):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (self.kernel if func is torch.amax else func)(*args, **(kwargs or {}))


def refusing(x):
    raise RuntimeError("bad dim")


def passes(script):
    try:
        exec(script, {})
    except SystemExit as stop:
        return not stop.code
    except RuntimeError:
        return False


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "kernel",
    [lambda x: x * 1, lambda x: x.amax() * 2, refusing],
    ids=["wrong shape", "wrong value", "error"],
)
def test_a_reproducer_fails_on_the_broken_device_and_passes_on_the_cpu(monkeypatch, kernel, backward):
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    x = torch.tensor([[1.0, 2], [4, 3]], requires_grad=True)
    call = Call("amax", lambda x: torch.amax(x), [x], reference=lambda x: x.amax())
    with Broken(kernel):
        finding = check_call(call, "cpu", backward=backward)
        script = reproducer(CheckedCall(call, finding, "cpu", backward))
        assert finding.failed and not passes(script)
    assert passes(script)


@pytest.mark.parametrize("distance", [torch.nn.PairwiseDistance(p=3), lambda a, b: (a - b).abs().sum(-1)])
def test_a_function_among_the_arguments_is_written_out(monkeypatch, distance):
    monkeypatch.setattr(sys, "argv", ["repro.py"])
    loss = torch.nn.functional.triplet_margin_with_distance_loss
    args, kwargs = list(torch.randn(3, 4, 5)), {"distance_function": distance, "margin": 100.0}
    call = Call("triplet", lambda *args, **kwargs: torch.amax(loss(*args, **kwargs)), args, kwargs, loss)
    with Broken(lambda x: x * 2):
        script = reproducer(CheckedCall(call, check_call(call, "cpu"), "cpu", False))
        assert not passes(script)
    assert passes(script)
