"""The shipped `jax` profile, on a real backend that others wrote."""

from support.project import Folder

TENSORS = """
import torch
from nightrig.agent import contract

X = torch.linspace(0.1, 2, 12).reshape(3, 4)

def test_on_device_arithmetic():
    torch.testing.assert_close((X.to("jax").exp() @ X.T.to("jax")).to("cpu"), X.exp() @ X.T)
    contract.current().synchronize("jax")

def test_on_device_64_bits():
    assert torch.full((2,), 2**40, dtype=torch.int64, device="jax").sum().item() == 2**41

def test_on_device_missing_operator():
    try:
        torch.special.airy_ai(X.to("jax"))
    except Exception as error:
        assert contract.current().is_unsupported(error)
    else:
        assert False

def test_cpu_without_the_global_modes():
    with contract.current().backend_modes(False):
        assert torch.where(X > 0, X, 0).equal(X)
"""


def test_plain_tensor_tests_pass_and_smoke_meets_only_the_known_bug(tmp_path, wheelhouse, jax_wheelhouse):
    project = Folder(tmp_path, wheelhouse, *jax_wheelhouse)
    project.suite("tensors", TENSORS, install="numpy", min_device_tests=3)
    project.matrix("tensors", "smoke", device="jax", torch="2.13.0")
    run = project.run()
    assert run.code == 0, run
    tensors, smoke = (
        next(job for job in run.json["jobs"] if name in job["id"]) for name in ("tensors", "smoke")
    )
    assert tensors["counts"] == {"passed": 4} and "4 passed, 3 of them on the device" in run.err
    assert {test["id"]: test.get("status") for test in smoke["tests"]}["training"] == "known"
