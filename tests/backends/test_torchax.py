"""The shipped `jax` profile, on a real backend that others wrote."""

import re
import shutil
import zipfile
from pathlib import Path

import msgspec

from nightrig.values.explanation import Watch
from support.project import Folder, outcomes

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "examples" / "tutorial"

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

# The tutorial's two failures: a real bug of torchax, and the mistake that the reader makes.
WATCHED = """
import json, os, jax, pytest, test_layers
from nightrig.parity.watching.watcher import Watcher, WatchingMode

CULPRITS = {"test_batch_norm_learns_the_mean": "native_batch_norm", "test_feed_forward": "gelu"}

@pytest.mark.parametrize("test, operator", CULPRITS.items())
def test_the_watcher_finds_and_moves(test, operator, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.nn, "gelu", lambda x, _, gelu=jax.nn.gelu: gelu(x))
    settings = json.loads(os.environ["WATCH"])
    with pytest.raises(AssertionError), WatchingMode(Watcher(settings, "jax", str(tmp_path))):
        getattr(test_layers, test)()
    notes = [json.loads(line) for file in tmp_path.glob("*.notes") for line in file.open()]
    (blamed,) = [note for note in notes if note["kind"] in ("wrong", "raises")]
    assert blamed["operator"] == operator and "test_layers.py:" in blamed["line"]
    with WatchingMode(Watcher(settings | {"on_cpu": [operator]}, "jax", str(tmp_path))):
        getattr(test_layers, test)()
"""


def test_only_the_known_bugs_fail_in_plain_tests_the_tutorial_and_smoke(tmp_path, wheelhouse, jax_wheelhouse):
    project = Folder(tmp_path, wheelhouse, *jax_wheelhouse)
    layers = (TUTORIAL / "tests" / "test_layers.py").read_text()
    known = "test_layers.py::test_batch_norm_learns_the_mean"
    project.write("known.yaml", {"known": [{"tests": known, "fails_with": "AssertionError [...]"}]})
    project.suite(
        "tensors",
        {"test_suite.py": TENSORS, "test_layers.py": layers, "test_watched.py": WATCHED},
        install="numpy",
        env={"TEST_DEVICE": "jax", "WATCH": msgspec.json.encode(Watch()).decode()},
        min_device_tests=8,
        baseline="known.yaml",
    )
    project.matrix("tensors", "smoke", device="jax", torch="2.13.0")
    run = project.run()
    assert run.code == 0, run
    tensors, smoke = (
        next(job for job in run.json["jobs"] if name in job["id"]) for name in ("tensors", "smoke")
    )
    assert tensors["counts"] == {"passed": 9, "failed": 1} and outcomes(tensors)[known] == "failed"
    assert "9 passed, 8 of them on the device" in run.err
    assert {test["id"]: test.get("status") for test in smoke["tests"]}["training"] == "known"


def test_the_tutorial_builds_its_own_backend_and_its_edit_applies(tmp_path, jax_wheelhouse):
    project = Folder(tmp_path)
    shutil.copytree(TUTORIAL, tmp_path, dirs_exist_ok=True)
    assert "(torchax from source)" in project.nightrig("plan").out
    page = (ROOT / "docs" / "tutorial.md").read_text()
    (wheel,) = jax_wheelhouse[1].glob(f"torchax-{re.search(r'torchax==(.+)', page)[1]}-*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "backend")
    file = tmp_path / "backend" / "torchax" / "ops" / "jaten.py"
    original = file.read_text()
    mistake, repair = re.findall(r"^\$ (sed .*)", page, re.MULTILINE)
    assert project.shell(mistake).code == 0 and file.read_text() != original
    assert project.shell(repair).code == 0 and file.read_text() == original
