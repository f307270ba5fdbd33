"""After a crash, a runner collects only a batch of the waiting tests, and loses none by it."""

import importlib.metadata
import random
import sys

import pytest

from nightrig.agent.batches import Batches
from nightrig.agent.runners.narrowing import WantedNames
from nightrig.values.events import Problem, RunnerStarted
from support.sim import sim_environment

MANY = """
import gc, os, unittest

class Suite(unittest.TestCase):
    def __init__(self, name):
        super().__init__(name)
        BUILT.add(name)
    @classmethod
    def setUpClass(cls):
        assert gc.get_threshold()[0] <= 2000
        with open(os.environ["FAULT_TMP"] + "/built", "a") as file:
            print(len(BUILT - {"runTest"}), file=file)

BUILT = set()
for number in range(1100):
    setattr(Suite, f"test_n{number:04}", lambda self, n=number: os._exit(1) if n == 9 else None)
"""


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_each_test_runs_once_and_only_a_batch_is_built(run, runner):
    done = run({"test_many.py": MANY}, **{runner: ()})
    assert list(done.tries.values()) == [["passed"]] * 9 + [["crashed"]] + [["passed"]] * 1090
    assert (done.tmp / "built").read_text().split() == ["1100", "1000", "90"] and not done.all(Problem)


def test_a_batch_grows_with_the_tests_between_two_crashes():
    batches, sizes = Batches(), []
    for batches.started, batches.early_ends in ((0, 0), (10, 1), (3000, 1), (3000, 6), (3000, 300)):
        sizes.append(len(batches.take(map(str, range(50_000)))))
    assert sizes == [50_000, 1000, 12_000, 2000, 1000]


@pytest.mark.parametrize("seed", range(20))
def test_no_prefix_of_a_wanted_name_is_passed_over(seed):
    draw = random.Random(seed)
    names = ["_".join(["test", *draw.choices(["a", "ab", "1", "23", "4x", ""], k=4)]) for _ in range(5)]
    wanted = WantedNames(f"file.py::Suite::{name}{draw.choice(['', '#2'])}" for name in names)
    for name in names:
        prefixes = (name[:place] for place, letter in enumerate(name) if letter == "_")
        assert name in wanted and all(map(wanted.any_starts_with, prefixes))
    assert "test_other" not in wanted and not wanted.any_starts_with("test_other")


THREE = """
import os, unittest

class Suite(unittest.TestCase):
    def test_a(self): os._exit(1)
    def test_b(self): pass
"""
NEEDS_ALL = "assert len(unittest.TestLoader().getTestCaseNames(Suite)) == 2"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [(NEEDS_ALL, ()), ("", ("test_it.py::Suite::test_a", "test_it.py::Suite::test_b"))],
)
def test_whole_files_are_collected_if_a_batch_does_not_work(run, text, arguments):
    done = run({"test_it.py": THREE + text}, pytest=arguments)
    assert list(done.tries.values()) == [["crashed"], ["passed"]] and not done.all(Problem)
    assert len(done.all(RunnerStarted)) == 3 and "collecting whole files" in done.log


DEVICE_TESTS = """
import os, torch
from torch.testing._internal.common_device_type import dtypes, instantiate_device_type_tests
from torch.testing._internal.common_utils import TestCase, parametrize

class TestA(TestCase):
    @parametrize("name", ["one", "two"])
    def test_early(self, device, name):
        if name == "two": os._exit(1)

class TestB(TestCase):
    @dtypes(torch.int8, torch.int16)
    @parametrize("size", [1, 2])
    def test_late(self, device, dtype, size):
        assert self._testMethodName == f"test_late_size_{size}_sim_{str(dtype)[6:]}"
        assert not hasattr(TestAPRIVATEUSE1, "test_early_name_two_sim")

    def test_makes_its_own_tests(self):
        scope = {"TestC": type("TestC", (TestCase,), {"test_c": parametrize("n", [1, 2])(lambda self, n: 0)})}
        instantiate_device_type_tests(scope["TestC"], scope, only_for="sim")
        assert hasattr(*scope.values(), "test_c_n_2_sim")

instantiate_device_type_tests(TestA, globals(), only_for="sim")
instantiate_device_type_tests(TestB, globals(), only_for="sim")
"""


@pytest.mark.slow
def test_torch_generates_only_the_batch_and_keeps_its_names(run, tmp_path):
    done = run(
        {"test_it.py": DEVICE_TESTS},
        python=sys.executable,
        inherited=sim_environment(tmp_path),
        device="sim",
        backend="nightrig_sim",
        torch=importlib.metadata.version("torch"),
    )
    assert list(done.outcomes.values()) == ["passed", "crashed", *["passed"] * 5], done.log
    assert len(done.all(RunnerStarted)) == 2
