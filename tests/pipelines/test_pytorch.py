import json
import os
import subprocess
import sys

import pytest

from nightrig.config.project import Project
from support.project import outcomes
from support.sim import sim_environment

DEVICE_TYPES = """
import os, torch

class PrivateUse1TestBase:
    pass

def get_desired_device_type_test_bases():
    wanted = os.environ.get("PYTORCH_TESTING_DEVICE_ONLY_FOR", "cpu,npu").split(",")
    return [device for device in wanted if device == "cpu" or hasattr(torch, device)]
"""
TESTS = """
import torch
from torch.testing._internal import common_device_type

def test_plain(): pass

for device in common_device_type.get_desired_device_type_test_bases():
    for number in range(50):
        globals()[f"test_{number}_{device}"] = lambda device=device: torch.ones(1, device=device) and None
"""
LABELLED_TESTS = """
import enum, torch

Label = enum.Enum("Label", "GENERIC ACCELERATOR CUDA NPU")

class Base:
    def test_it_npu(self): torch.ones(1, device="npu")

for label in Label:
    globals()[f"Test{label.name}"] = type(label.name, (Base,), {"hw_classification": label})

class TestNoLabel(Base): pass
"""
SOURCE = {
    "pytest.ini": "[pytest]\naddopts = --capture=sys -p no:warnings",
    "torch/__init__.py": "raise ImportError('this torch is not built')",
    "tools/__init__.py": "",
    "test/conftest.py": """
        import os, pytest

        assert pytest.version_tuple < (9,)
        assert not os.path.exists("torch")
    """,
    "test/test_complex.py": TESTS,
    "test/test_view_ops.py": TESTS,
}

CLASS_NAMES = """
import json, os
from torch.testing._internal import common_device_type as generic, common_utils

def classes(name):
    scope = {name: type(name, (common_utils.TestCase,), {"test_it": lambda self, device: None})}
    generic.instantiate_device_type_tests(scope[name], scope)
    return [f"{key}::{test}" for key, value in scope.items() for test in dir(value) if "test_it" in test]

before = classes("TestA") + classes("TestB")
__import__(os.environ["PYTEST_PLUGINS"])
print(json.dumps([before, classes("TestA") + classes("TestB")]))
"""


@pytest.fixture(scope="module")
def old_pytest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pytest8")
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "pytest<9"], check=True
    )
    return folder


@pytest.fixture
def run_at(rig, old_pytest):
    """Runs the smoke suite on a torch built from a commit with these files, which is no longer the newest."""

    def run(files):
        repository = rig.upstream("pytorch/pytorch", files)
        commit = repository.git("rev-parse", "HEAD")
        repository.commit({"test/conftest.py": "raise ImportError('these tests need a newer torch')"})
        rig.torch(git_version=commit, files={"torch/testing/_internal/common_device_type.py": DEVICE_TYPES})
        rig.packages("expecttest", "hypothesis", "numpy", "psutil", "pyyaml", "scipy")
        rig.settings(wheelhouses=[*rig.host["wheelhouses"], str(old_pytest)])
        return rig.shipped("pytorch-smoke", "npu")

    return run


def test_the_device_tests_of_the_wheels_own_commit_run_unless_labelled_for_other_hardware(run_at):
    run = run_at(SOURCE | {"test/test_complex.py": TESTS + LABELLED_TESTS})
    assert run.code == 0, run
    assert set(outcomes(run.job)) == {
        f"test/test_{file}.py::test_{number}_npu" for file in ("complex", "view_ops") for number in range(50)
    } | {f"test/test_complex.py::Test{name}::test_it_npu" for name in ("ACCELERATOR", "NPU", "NoLabel")}


def test_plain_tests_do_not_stand_in_for_device_classes_that_vanished(run_at):
    plain = "\n".join(f"def test_{number}(): pass" for number in range(100))
    run = run_at(SOURCE | {"test/test_complex.py": plain, "test/test_view_ops.py": plain})
    assert run.code == 1 and "min_tests" in str(run.job["reasons"]), run


def test_a_private_use_backends_test_ids_do_not_depend_on_what_was_imported_before(rig, tmp_path):
    suite = Project(rig.path).suite("pytorch")
    subprocess.run(["bash", "-ec", *suite.setup], cwd=tmp_path, check=True)
    sim = sim_environment(tmp_path)
    sim["PYTHONPATH"] += os.pathsep + suite.env["PYTHONPATH"]
    env = os.environ | suite.env | sim | {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "sim"}
    printed = subprocess.check_output([sys.executable, "-c", CLASS_NAMES], cwd=tmp_path, env=env)
    without_plugin, with_plugin = json.loads(printed)
    assert without_plugin == ["TestAPRIVATEUSE1::test_it_sim", "TestBSIM::test_it_sim"]
    assert with_plugin == ["TestAPRIVATEUSE1::test_it_sim", "TestBPRIVATEUSE1::test_it_sim"]
