"""The pull-request workflow, run by act: a backend's change against a red night that has a flaky test."""

import json
import os
import shutil

import pytest

from nightrig.paths import PACKAGE
from support.act import Act
from support.index import torch
from support.project import Folder

WORKFLOW = PACKAGE / "starter" / ".github" / "workflows" / "pull-request.yml"

TORCH = """
import torch_acme
class acme: pass
class ones:
    def __init__(self, size, device):
        self.size = size
        if device != "cpu": torch_acme.launch()
    def sum(self): return self
    def item(self): return self.size
"""
BACKEND = """
import os
launches = 0
OPERATORS = ["add", "mul", "sort", "topk", "fft", "gelu"]
def launch():
    global launches
    launches += 1
def run(name):
    if name == "fft": raise ValueError("red on main")
    launch()
"""
OPERATORS = """
import pytest, torch, torch_acme
@pytest.mark.parametrize("name", torch_acme.OPERATORS)
def test_op(name): torch_acme.run(name)
"""
FLAKY = """
import os, pathlib, torch, torch_acme
def test_steady(): torch_acme.launch()
def test_flaky():
    counter = pathlib.Path(os.environ["COUNTER"])
    counter.write_text(counter.read_text() + "x")
    assert len(counter.read_text()) % 2
"""
WORSE = """
    if name == "add": raise ArithmeticError("wrong sum")
    if name == "mul": import pytest; pytest.skip("not now")
    if name == "sort": return
    if name == "fft": os._exit(7)
"""
GH = """#!/bin/sh
case "$1 $2" in
api*) echo "$APPROVALS" ;;
"run list") echo 1 ;;
"run download") cp -r "$NIGHTS" nights ;;
esac
"""


@pytest.fixture
def pull_request(tmp_path, wheelhouse):
    project = Folder(tmp_path / "repository", wheelhouse, tmp_path / "wheels")
    torch("2.12.0+cpu", TORCH).save(tmp_path / "wheels")
    setup = 'import setuptools\nsetuptools.setup(name="torch-acme", version="1.0", py_modules=["torch_acme"])'
    project.write("backend/setup.py", setup)
    project.write("backend/torch_acme.py", BACKEND)
    backend = {
        "package": "torch-acme",
        "module": "torch_acme",
        "path": "backend",
        "build_requires": ["setuptools"],
    }
    profile = {"type": "acme", "default_index": "cpu", "host": {"simulated_chips": 2}, "backend": backend}
    contract = {"load": "import torch_acme", "use_counter": "torch_acme.launches"}
    project.write("images/acme.yaml", profile | {"contract": contract})
    counter = tmp_path / "counter"
    counter.write_text("")
    project.suite("operators", OPERATORS)
    project.suite("flaky", FLAKY, env={"COUNTER": str(counter)})
    project.matrix("operators", "flaky", device="acme", torch="2.12.0")
    night = project.run("--store", tmp_path / "store", "--out", tmp_path / "night")
    assert (night.code, night.json["counts"]) == (1, {"passed": 7, "failed": 1}), night
    assert night.json["jobs"][0]["passed_on_device"] == 5, night
    shutil.copytree(tmp_path / "night", tmp_path / "nights" / f"run-{night.json['id']}-try1")
    project.write("../bin/gh", GH).chmod(0o755)
    act = Act(project, WORKFLOW, tmp_path)

    def run(backend, head="team/backend", approvals=0):
        """Gives act's exit code, its log and the gate's run.json, if there is one."""
        counter.write_text("x")  # The flaky test fails next.
        shutil.copytree(project.path / "backend", tmp_path / "change", dirs_exist_ok=True)
        (tmp_path / "change" / "torch_acme.py").write_text(backend)
        shutil.rmtree(act.artifacts)
        act.artifacts.mkdir()
        event = {"number": 1, "head": {"repo": {"full_name": head}}, "base": {"sha": "a" * 40}}
        (tmp_path / "event.json").write_text(json.dumps({"pull_request": event}))
        code, log = act.run(
            *(
                "pull_request",
                "--eventpath",
                tmp_path / "event.json",
                "--env",
                "GITHUB_REPOSITORY=team/backend",
            ),
            variables=[f"NIGHTRIG_STORE={tmp_path / 'store'}"],
            PATH=f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}",
            CHANGED=str(tmp_path / "change"),
            NIGHTS=str(tmp_path / "nights"),
            APPROVALS=str(approvals),
        )
        reports = list(act.artifacts.glob("gate-report-*/run.json"))
        return code, log, json.loads(reports[0].read_text()) if reports else None

    return run


def test_a_fork_is_tested_only_after_approval_and_a_harmless_change_passes(pull_request):
    code, log, run = pull_request(BACKEND + "# a comment", head="someone/backend")
    assert (code, run, "Nobody approved" in log, "Get the change" in log) == (1, None, True, False), log[
        -6000:
    ]
    code, log, run = pull_request(BACKEND + "# a comment", head="someone/backend", approvals=1)
    assert (code, run and run["verdict"]) == (0, "pass"), log[-9000:]
    assert run["counts"] == {"passed": 6, "failed": 2}


@pytest.mark.slow
def test_each_worsening_fails_and_the_store_is_only_read(pull_request, tmp_path):
    before = sorted((tmp_path / "store").rglob("*"))
    changed = BACKEND.replace("def run(name):", "def run(name):" + WORSE).replace('"topk", ', "")
    code, log, run = pull_request(changed)
    assert (code, run and run["verdict"]) == (1, "fail"), log[-9000:]
    kinds = {"add": "broken", "mul": "skipped", "sort": "left_device", "topk": "vanished", "fft": "crashed"}
    worse = {f"test_suite.py::test_op[{name}]": kind for name, kind in kinds.items()}
    assert [job["worse"] for job in run["jobs"]] == [worse, {}]
    assert len(list(tmp_path.glob("artifacts/gate-wheels-*/builds/*.json"))) == 1
    assert sorted((tmp_path / "store").rglob("*")) == before
