"""Measures how long a crash in a large file of PyTorch's operator tests delays the next test.

By default the file is generated. It has the shape of PyTorch's `test/test_ops.py`, and takes its operators
from the installed torch. To use the real one, set TEST_OPS to its path, in a source that fits that torch.
"""

import importlib.metadata
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import row

from nightrig.values.events import Collected

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.agent import Attempt
from support.sim import sim_environment

CRASHES = 3
CRASH_IN_EVERY_TEST = """
import ctypes, os, time

def pytest_runtest_setup():
    with open(os.environ["FAULT_TMP"] + "/crashes", "a") as file:
        print(time.time(), file=file)
    ctypes.string_at(0)
"""
HEAD = """
from torch.testing._internal.common_device_type import OpDTypes, instantiate_device_type_tests, ops
from torch.testing._internal.common_methods_invocations import op_db, python_ref_db
from torch.testing._internal.common_utils import TestCase

class TestCommon(TestCase):
"""
OPERATORS = ["python_ref_db"] * 4 + ["op_db, dtypes=OpDTypes.any_one"] * 20


def generated() -> str:
    tests = (
        f"    @ops({operators})\n    def test_{letter}(self, device, dtype, op): pass\n"
        for letter, operators in zip("abcdefghijklmnopqrstuvwx", OPERATORS, strict=True)
    )
    return f"{HEAD}{''.join(tests)}\ninstantiate_device_type_tests(TestCommon, globals())\n"


def crash_times(job: Attempt) -> list[float]:
    """Returns when each test crashed since the last call."""
    log = job.tmp / "crashes"
    times = list(map(float, log.read_text().split()))
    log.unlink()
    return times


def main(folder: Path) -> None:
    real = os.environ.get("TEST_OPS")
    sim = sim_environment(folder)
    sim["PYTHONPATH"] += f"{os.pathsep}{folder}"
    (folder / "crash_in_every_test.py").write_text(CRASH_IN_EVERY_TEST)
    arguments = ("-p", "crash_in_every_test", Path(real).name if real else "test_ops.py")
    job = Attempt(
        folder / "job",
        {"test_ops.py": generated()},
        inherited=sim | {"PYTORCH_TESTING_DEVICE_ONLY_FOR": "sim"},
        pytest=arguments,
        max_crashes=CRASHES,
        device="sim",
        backend="nightrig_sim",
        torch=importlib.metadata.version("torch"),
    )
    source = Path(real).absolute().parent if real else job.source
    job.env["NIGHTRIG_SOURCE"] = str(source)
    subprocess.run(job.command, env=job.env, check=True)
    crashes = crash_times(job)
    assert len(crashes) == CRASHES, job.log
    recovery = statistics.median(later - earlier for earlier, later in itertools.pairwise(crashes))

    started = time.time()  # pytest comes second, so that it finds every file compiled.
    command = [Path(sys.executable).with_name("pytest"), "-q", *arguments]
    subprocess.run(command, cwd=source, env=job.env, capture_output=True)
    tests = f"{job.one(Collected).total:,} operator tests"
    name = f"from a crash to the next test among {tests}, against pytest's start to its first test"
    row(name, recovery, crash_times(job)[0] - started, 0.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
