"""A job with one test that imports torch and uses `sim`, against bare pytest in the same environment.

The first run prepares the environment and is not measured. The peer is that environment's own pytest. Both
sides may keep their bytecode. CPU time covers each side's whole tree of processes.
"""

import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from measure import row
from scratch import nightrig, project, quietly

ROUNDS = 9
LIMIT = 1.5
TEST = """
import pathlib, sys, torch

def test_one():
    assert torch.ones(4, device="sim").sum().item() == 4
    pathlib.Path({record!r}).write_text(sys.executable)
"""


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(action: Callable[[], object]) -> tuple[float, float]:
    """Returns the wall time and the CPU time of a command."""
    wall, cpu = time.perf_counter(), cpu_seconds()
    action()
    return time.perf_counter() - wall, cpu_seconds() - cpu


def main(folder: Path) -> None:
    record = folder / "python.txt"
    (folder / "tests/test_one.py").write_text(TEST.format(record=str(record)))
    ours = partial(nightrig, "run", "--runtime", "local", "--device", "sim", cwd=folder)
    ours()
    peer = partial(quietly, record.read_text(), "-m", "pytest", "--junitxml=out.xml", cwd=folder / "peer")
    (folder / "peer/test_one.py").write_text(TEST.format(record=str(record)))
    peer()
    rounds = [(timed(ours), timed(peer)) for _ in range(ROUNDS)]
    for column, name in enumerate(("a one-test job on `sim`, against bare pytest", "the same, CPU time")):
        medians = (statistics.median(each[side][column] for each in rounds) for side in (0, 1))
        row(name, *medians, LIMIT)


files: dict[str, object] = {
    "matrix.yaml": {"matrix": {"sim": {"torch": "2.13.0", "suite": "one"}}},
    "pipelines/one.yaml": {"source": {"path": "tests"}, "pytest": []},
    "tests/test_one.py": "",
    "peer/test_one.py": "",
}
with project(files) as temporary:
    main(temporary)
