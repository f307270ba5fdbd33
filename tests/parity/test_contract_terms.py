"""The checks obey a profile's contract. The CPU, under the name `cpu:0`, plays a backend like torchax."""

import json
import sys
import types

import pytest
import torch
from torch.overrides import TorchFunctionMode

from nightrig.agent import contract
from nightrig.parity.calls import Call
from nightrig.parity.checking import check_call
from nightrig.parity.findings import ParityStatus
from nightrig.parity.reproducer import CheckedCall, reproducer
from nightrig.parity.speed.measure import SpeedOptions, measure

DEVICE = "cpu:0"
TERMS = {
    "load": "import vendor; vendor.enable()",
    "synchronize": "vendor.calls.append('synchronize')",
    "unsupported": "has no lowering",
    "fallback_counts": "vendor.fallbacks",
}


class Vendor(TorchFunctionMode):
    """Changes every tensor's calls while it is on, as a global mode does."""

    def __init__(self):
        super().__init__()
        self.fallbacks, self.calls = {"aten::earlier": 1}, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.erf:
            raise LookupError("aten::erf has no lowering")
        if func is torch.i0:
            self.fallbacks["aten::i0"] = self.fallbacks.get("aten::i0", 0) + 1
            self.calls.append("i0")
        return (torch.cos if func is torch.sin else func)(*args, **(kwargs or {}))


def switch_off():
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()


@pytest.fixture
def vendor(monkeypatch):
    mode = Vendor()
    module = types.SimpleNamespace(enable=mode.__enter__, fallbacks=mode.fallbacks, calls=mode.calls)
    monkeypatch.setitem(sys.modules, "vendor", module)
    monkeypatch.setenv(contract.VARIABLE, json.dumps(TERMS))
    contract.current.cache_clear()
    yield module
    switch_off()
    contract.current.cache_clear()


def check(function):
    return check_call(Call(function.__name__, function, [torch.ones(3)]), DEVICE)


def test_the_reference_is_computed_outside_the_backends_modes(vendor):
    assert check(torch.sin).status is ParityStatus.WRONG
    assert check(torch.cos).status is ParityStatus.PASSED


def test_the_profile_says_what_is_unsupported_and_what_fell_back(vendor):
    assert check(torch.erf).status is ParityStatus.UNSUPPORTED
    assert [check(each).fallbacks for each in (torch.i0, torch.cos, torch.i0)] == [
        ("aten::i0",),
        (),
        ("aten::i0",),
    ]


@pytest.mark.parametrize(("arguments", "fails"), [([], True), (["cpu"], False)])
def test_a_reproducer_loads_the_backend_only_for_the_device(vendor, monkeypatch, arguments, fails):
    script = reproducer(CheckedCall(Call("sin", torch.sin, [torch.ones(3)]), check(torch.sin), DEVICE, False))
    switch_off()
    monkeypatch.setattr(sys, "argv", ["repro.py", *arguments])
    with pytest.raises(SystemExit) as stop:
        exec(script, {})
    assert stop.value.code == fails


def test_a_backend_that_may_be_lazy_is_synchronized_after_each_timed_call(vendor, monkeypatch, capsys):
    monkeypatch.delenv("NIGHTRIG_ARTIFACTS", raising=False)
    measure("i0", "forward", SpeedOptions(DEVICE, {"i0": lambda: (torch.i0, torch.ones(3))}))
    assert vendor.calls.count("i0") > 3
    assert vendor.calls == ["synchronize", "i0", "synchronize"] * vendor.calls.count("i0")
    assert "on the CPU: aten::i0" in capsys.readouterr().err
