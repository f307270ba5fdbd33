"""The backend contract, on a stand-in backend that has no entry point, no `torch.<device>` and no node."""

import json
import shutil
import sys

import pytest

from nightrig.agent.contract import BackendContract, ContractError
from nightrig.config.project import Project
from nightrig.values.device import Contract
from nightrig.values.events import Check, Result
from support.agent import Attempt
from support.index import Index, torch, wheel
from support.project import Folder, outcomes

TORCH = """
import types
kernels = {}
def ones(size, device):
    if device != "cpu":
        kernels[device]()
    tensor = types.SimpleNamespace(item=lambda: size, cpu=lambda: tensor, sum=lambda: tensor)
    return tensor
class _Aten:
    def __getattr__(self, name):
        return types.SimpleNamespace(default=lambda tensor: kernels["missing"](name) or tensor)
ops = types.SimpleNamespace(aten=_Aten())
_C = types.SimpleNamespace(
    _get_privateuse1_backend_name=lambda: "toy",
    _len_torch_function_stack=int,
    _len_torch_dispatch_stack=int,
)
"""
BACKEND = """
import torch
launches = 0
fallbacks = {}
def launch():
    global launches
    launches += 1
def missing(name):
    fallbacks[name] = fallbacks.get(name, 0) + 1
def enable():
    torch.kernels.update(toy=lambda: launch(), missing=missing)
"""
LOAD = "import toyback; toyback.enable()"
TESTS = """
import subprocess, sys, torch, toyback
def child(code): subprocess.run([sys.executable, "-c", code], check=True)
def test_yes_here(): torch.ones(1, "toy"), torch.ones(1, "toy")
def test_no_cpu(): torch.ones(1, "cpu")
def test_yes_after_reset():
    toyback.launches = 0
    torch.ones(1, "toy")
def test_yes_child(): child("import torch; torch.ones(1, 'toy')")
def test_yes_child_that_imports_the_backend_first(): child("import toyback, torch; torch.ones(1, 'toy')")
def test_no_child(): child("import torch")
"""


def attempt(folder, **contract):
    site = {
        "torch.py": TORCH,
        "toyback.py": BACKEND,
        "torch-9.dist-info/METADATA": "Name: torch\nVersion: 9\n",
    }
    files = {f"site/{name}": text for name, text in site.items()} | {"test_a.py": TESTS}
    files["site/torch.py"] += "__version__ = '9'"
    order = {"device": "toy", "backend": "toyback", "torch": "9", "env": {"PYTHONPATH": "site"}}
    return Attempt(folder, files, contract=Contract(**contract), **order).run()


@pytest.mark.parametrize("use", [{"use_counter": "toyback.launches"}, {"use_function": "toyback.launch"}])
def test_every_process_loads_the_backend_and_its_use_is_seen(tmp_path, use):
    done = attempt(tmp_path, load=LOAD, **use)
    assert list(done.outcomes.values()) == ["passed"] * 6, done.log
    assert all(result.used_device == ("test_yes" in result.id) for result in done.all(Result))


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        ({}, "no counter shows it"),
        ({"use_counter": "toyback.typo"}, "contract.use_counter raised AttributeError"),
        ({"use_function": "torch.ones"}, "also counts work on the CPU"),
    ],
)
def test_a_detector_that_fails_its_probe_neither_accuses_nor_vouches(tmp_path, use, reason):
    done = attempt(tmp_path, load=LOAD, **use)
    assert (done.verdict, {result.used_device for result in done.all(Result)}) == ("pass", {None})
    assert reason in done.log


def test_code_that_fails_to_load_is_a_failed_check(tmp_path):
    check = attempt(tmp_path, load="import toyback; toyback.enabel()").one(Check)
    assert check.name == "backend-import" and "enabel" in check.message


def test_a_module_s_name_stands_for_its_import():
    loads = ("", "torch_xla", " vendor.torch\n", "import a; a.on()")
    codes = [BackendContract({"load": load}).load_code for load in loads]
    assert codes == ["", "import torch_xla", "import vendor.torch", "import a; a.on()"]


def test_warnings_and_errors_are_recognized_as_the_profile_describes_them(tmp_path):
    npu = BackendContract({"fallback_warning": Project(tmp_path).device("npu").contract.fallback_warning})
    missing = "CAUTION: The operator 'aten::histc' is not currently supported on the NPU backend"
    assert npu.fallbacks_in(f"x\n{missing} and will fall back to run on the CPU.\n" * 2) == ("aten::histc",)
    assert npu.fallbacks_in(f"{missing}.") == ()

    warning = "The operator 'aten::erf' is not currently supported on the ocl backend"
    ocl = BackendContract({"fallback_warning": "The operator '(.+?)' is not .* on the ocl backend"})
    assert (ocl.fallbacks_in(warning), BackendContract({}).fallbacks_in(warning)) == (("aten::erf",), ())

    jax, error = BackendContract({"unsupported": "has no lowering"}), Exception("aten::i0 has no lowering")
    assert jax.is_unsupported(error) and not BackendContract({}).is_unsupported(error)
    assert not jax.is_unsupported(RuntimeError("INTERNAL ASSERT FAILED: it has no lowering"))


def test_a_device_module_may_have_only_synchronize_and_none_is_an_error(monkeypatch):
    waits = []
    ocl = type("ocl", (), {"synchronize": lambda *chip: waits.append(chip)})
    monkeypatch.setitem(sys.modules, "torch", type("torch", (), {"ocl": ocl}))
    backend = BackendContract({})
    backend.synchronize("ocl")
    backend.synchronize(backend.select_chip("ocl", 1))
    assert waits == [(), ("ocl:1",)]
    with pytest.raises(ContractError, match=r"set contract\.synchronize"):
        backend.synchronize("xla")


@pytest.fixture
def vendor(tmp_path, wheelhouse):
    """A project whose index has the stand-ins. The backend's releases of the 3rd to the 5th do not import."""
    with Index() as index:
        index.add_release("9.0.0", code=TORCH)
        for day in range(1, 9):
            code = "raise ImportError('no such overload')" if 3 <= day <= 5 else BACKEND
            index.add(wheel("toyback", f"1.0.dev2026010{day}", code=code))
        index.add(wheel("numpy", "2"))
        project = Folder(tmp_path / "project", wheelhouse)
        project.env |= {
            "PIP_NO_INDEX": "0",
            "PIP_INDEX_URL": index.indexes["default"],
            "PIP_EXTRA_INDEX_URL": "",
        }
        project.indexes = index.indexes
        yield project


def test_a_new_vendor_gets_a_profile_and_doctor_leads_to_a_whole_contract(vendor, tmp_path):
    site = tmp_path / "site"
    for file in (
        torch("9.0.0", code=TORCH),
        wheel("toyback", "1.0.dev20260108", code=f"import extra\n{BACKEND}"),
    ):
        shutil.unpack_archive(file.save(tmp_path), site, "zip")
    shutil.unpack_archive(wheel("extra", "3").save(vendor.path / "wheels"), site, "zip")
    assert vendor.nightrig("init", "--backend", "toyback", env={"PYTHONPATH": str(site)}).code == 0
    profile = vendor.path / "images" / "toy.yaml"
    text = profile.read_text()
    assert all(
        part in text for part in ('["extra==3"]', '"9.0.0": "1.0.dev20260108"', "load: import toyback")
    )
    vendor.settings(wheelhouses=[*vendor.host["wheelhouses"], "wheels"])
    with (vendor.path / "matrix.yaml").open("a") as matrix:
        matrix.write(f"indexes: {json.dumps(vendor.indexes)}\n")

    def lines():
        found = vendor.nightrig("doctor", "--runtime", "local", "--json").json["findings"]
        return {f["detail"].split()[1].rstrip(":"): f["state"] for f in found if f["check"] == "contract"}

    assert lines() == {"load": "ok", "type": "problem"}
    profile.write_text(text := text.replace("load: import toyback", f"load: {LOAD}"))
    unsaid = {"synchronize": "warning", "use": "warning", "fallback": "warning"}
    assert lines() == {"load": "ok", "type": "ok", **unsaid}
    more = "  synchronize: pass\n  use_counter: toyback.launches\n  fallback_counts: toyback.fallbacks\n"
    profile.write_text(text.replace("contract:\n", f"contract:\n{more}"))
    assert lines() == dict.fromkeys(("load", "type", "synchronize", "use_counter", "fallback_counts"), "ok")


def test_bisect_finds_the_release_that_broke_a_backend_and_the_one_that_fixed_it(vendor, tmp_path):
    profile = {"type": "toy", "backend": {"package": "toyback", "module": "toyback"}}
    vendor.write("images/toy.yaml", profile | {"contract": {"load": LOAD}, "host": {"chip_count": 1}})
    vendor.suite(
        "s", "import unittest\nclass T(unittest.TestCase):\n    def test_a(self): pass\n", unittest=[]
    )
    vendor.matrix("s", device="toy", torch="9.0.0", backend="1.0.dev20260104", indexes=vendor.indexes)
    run = vendor.run("--out", "night")
    assert outcomes(run.job) == {"nightrig::backend-import": "failed"}, run

    def ends(good):
        words = ("night", "--test", "nightrig::backend-import", "--repeat", "1", "--json", "--good", good)
        done = vendor.nightrig("bisect", *words)
        assert f"contract load: {LOAD}" in done.err, done  # The preview shows all code that the lock runs.
        culprit = done.json["culprit"]
        return culprit["name"], culprit["last_good"][-1], culprit["first_bad"][-1], culprit["notes"]

    assert ends("toyback==1.0.dev20260101") == ("toyback", "2", "3", [])
    note = "The good release is the newer one, so 1.0.dev20260106 has the fix."
    assert ends("ToyBack==1.0.dev20260108") == ("toyback", "6", "5", [note])
