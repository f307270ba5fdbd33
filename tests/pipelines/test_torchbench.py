import pytest

from support.project import outcomes

SOURCE = {
    "conftest.py": "raise SystemExit('the machine is not tuned')",
    "torchbenchmark/__init__.py": """
        import subprocess, sys, threading

        class ModelTask:
            lock = threading.Lock()

            def __init__(self):
                assert self.lock.acquire(blocking=False), "an earlier test still holds its task"

            def __del__(self):
                self.lock.release()

            def run(self, model, device):
                code = f"import sys, torch; torch.ones(1, {device!r}); assert not sys.dont_write_bytecode"
                subprocess.run([sys.executable, "-c", code], check=True)
                assert model not in open("broken.txt").read()
    """,
    "broken.txt": "",
    "test.py": """
        import gc, itertools, os, unittest
        import torch, torchbenchmark

        class TestBenchmark(unittest.TestCase):
            def setUp(self):
                gc.collect()

        models = ["lennard_jones", "phlippe_resnet", "pyhpc_equation_of_state", "resnet18"]
        devices = ["cpu", *filter(None, [os.getenv("ACCELERATOR")])]
        kinds = ["example", "train", "eval", "check_device"]
        for model, kind, device in itertools.product(models, kinds, devices):
            def test(self, name=f"{model}_{kind}", device=device):
                task = torchbenchmark.ModelTask()
                task.run(name, device)

            setattr(TestBenchmark, f"test_{model}_{kind}_{device}", test)
    """,
}


@pytest.fixture(autouse=True)
def upstream(rig):
    rig.packages("numpy", "psutil", "pyyaml")
    return rig.upstream("pytorch/benchmark", SOURCE)


def test_workers_reach_the_device_and_one_failure_stays_one(rig, upstream):
    upstream.commit({"broken.txt": "lennard_jones_eval"})
    rig.settings(forward=["PYTHONDONTWRITEBYTECODE"])
    run = rig.shipped("torchbench-smoke", "npu", env={"PYTHONDONTWRITEBYTECODE": "1"})
    results = outcomes(run.job)
    assert results.pop("test.py::TestBenchmark::test_lennard_jones_eval_npu") == "failed", run
    assert list(results.values()) == ["passed"] * 8, run
    assert all(test.endswith("_npu") for test in results)
    assert not run.job.get("reasons"), run


def test_a_filter_that_selects_nothing_is_not_green(rig, upstream):
    upstream.commit({"test.py": (upstream.folder / "test.py").read_text().replace("ACCELERATOR", "DEVICE")})
    run = rig.shipped("torchbench-smoke", "npu")
    assert run.code == 1 and "min_tests" in str(run.job["reasons"]), run
