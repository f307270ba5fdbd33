"""`explain` and `run --explain`, as a user runs them."""

import os
import shutil
import subprocess
import sys

import pytest

from support.project import Folder
from support.sim import sim_environment

STATEFUL = """
import builtins, os
STATE = []
def test_first(): pass
def test_pollutes(): STATE.append(1)
def test_victim(): assert not STATE and not hasattr(builtins, "never"), os.environ["TOKEN"]
def test_imported(): assert not hasattr(builtins, "patched")
"""

MODELS = """
import os, torch

X = torch.linspace(-2, 2, 48).reshape(6, 8)

def check(function):
    def gradient(device):
        x = X.to(device, copy=True).requires_grad_()
        function(x).sum().backward()
        return x.grad.cpu()
    torch.testing.assert_close(gradient(os.environ["DEVICE"]), gradient("cpu"))

def test_one(): check(torch.nn.GELU())
def test_two(): check(lambda x: torch.nn.functional.gelu(x.t()) * 2)
def test_crash(): check(torch.tanh)
def test_healthy(): check(torch.relu)
"""


@pytest.mark.slow
def test_order_and_imports_are_found_and_kept_with_the_run(tmp_path, wheelhouse):
    project = Folder(tmp_path, wheelhouse)
    project.settings(secrets=["TOKEN"])
    project.env["TOKEN"] = "a-secret-value"
    other = "import builtins\nbuiltins.patched = True\ndef test_other(): pass\n"
    project.suite("state", {"test_a.py": STATEFUL, "test_b.py": other})
    project.matrix("state")
    project.explains = True
    run = project.run("--out", "night")
    assert (run.code, run.job["explanations"]) == (1, []), run

    def explain(where, test):
        return project.nightrig(
            "explain", where, "--test", f"test_a.py::{test}", "--json", "--runtime", "local"
        )

    found = explain("night", "test_victim")
    assert found.code == 0, found
    assert {
        key: found.json[key] for key in ("format", "test", "kind", "operators", "after", "reproducer")
    } == {
        "format": 1,
        "test": "test_a.py::test_victim",
        "kind": "order",
        "operators": [],
        "after": ["test_a.py::test_pollutes"],
        "reproducer": "",
    }
    written = [file for file in (project.path / "runs").rglob("*") if file.is_file()]
    assert written
    assert not any(b"a-secret-value" in file.read_bytes() for file in written)
    assert "did not fail" in explain("night", "test_first").err

    archive = shutil.make_archive(str(tmp_path / "artifact"), "zip", project.path / "night")
    foreign = explain(archive, "test_imported")
    assert (foreign.json["after"], "may be someone else's" in foreign.err) == (["test_b.py"], True), foreign

    report = project.nightrig("report", "night", "--out", "again", "--json")
    assert (report.code, [each["kind"] for each in report.job["explanations"]]) == (1, ["order"]), report


def first_night(project, faults):
    """Returns a run of the models with these faults, and its explanations by the test's name."""
    project.suite("models", MODELS, env={"DEVICE": "{{ device }}"})
    project.matrix("models", device="sim", torch="2.13.0", faults=faults, ulps=2)
    project.explains = True
    run = project.run("--store", "store", "--out", "first", "--explain", "1h")
    return run, {each["test"].split("::")[1]: each for each in run.job["explanations"]}


@pytest.mark.slow
def test_a_wrong_value_and_a_crash_get_their_own_operators(tmp_path, wheelhouse, torch_wheelhouse):
    project = Folder(tmp_path / "project", wheelhouse, torch_wheelhouse)
    first, found = first_night(project, "scale:gelu_backward,segfault:tanh_backward")
    assert (first.code, {test: each["operators"] for test, each in found.items()}) == (
        1,
        {"test_one": ["gelu_backward"], "test_two": ["gelu_backward"], "test_crash": ["tanh_backward"]},
    ), first
    assert sorted(each["runs"] for each in found.values()) == [3, 5, 5]
    assert found["test_crash"]["evidence"][0]["fault"] == "crashes"
    assert found["test_crash"]["reproducer"]
    assert "2 operators explain 3 of 3 failures" in first.err


def test_a_run_names_its_operator_and_the_next_night_keeps_it(tmp_path, wheelhouse, torch_wheelhouse):
    project = Folder(tmp_path / "project", wheelhouse, torch_wheelhouse)
    faults = "scale:gelu_backward"
    first, found = first_night(project, faults)
    assert (first.code, {test: each["operators"] for test, each in found.items()}) == (
        1,
        {"test_one": ["gelu_backward"], "test_two": ["gelu_backward"]},
    ), first
    assert sorted(each["runs"] for each in found.values()) == [3, 5]
    stored = project.path / "store" / first.json["id"]
    for text in (first.err, *((stored / name).read_text() for name in ("summary.md", "report.html"))):
        assert "1 operator explains 2 of 2 failures" in text
        assert "torch.ops.aten.gelu_backward.default(" in text
    assert "`gelu_backward` is wrong" in (stored / "junit.xml").read_text()

    (script,) = stored.glob("jobs/*/reproducers/repro-gelu_backward-*.py")
    assert len(script.read_text().splitlines()) <= 12
    env = os.environ | sim_environment(tmp_path) | {"NIGHTRIG_SIM_FAULTS": faults}
    assert (
        "not close"
        in subprocess.run([sys.executable, script], env=env, capture_output=True, text=True).stderr
    )

    second = project.run("--store", "store", "--out", "second")
    assert {(each["run"], each["carried"]) for each in second.job["explanations"]} == {
        (first.json["id"], True)
    }
    assert (second.code, len(second.job["explanations"])) == (1, 2), second
    assert not (project.path / "second" / "explaining").exists()
