"""What nightrig costs when there is nothing to do: starting, planning, and an unchanged job.

The job has torch 2.13.0 in its environment and one trivial test. Docker is measured when `scripts/services`
has been started.
"""

import os
import sys
from functools import partial
from pathlib import Path

from measure import medians, row
from scratch import nightrig, project, quietly

ROOT = Path(__file__).parents[2]


def starting() -> None:
    bare, helping, planning = medians(
        partial(quietly, sys.executable, "-c", "import yaml", cwd=ROOT),
        partial(nightrig, "--help", cwd=ROOT),
        partial(nightrig, "plan", cwd=ROOT),
        rounds=15,
    )
    row("`--help`, against Python with `import yaml`", helping, bare, 8)
    row("`plan` on the shipped matrix, against the same", planning, bare, 8)


def planning_many() -> None:
    axes = {"torch": "nightly", "suite": "einops", **{name: list("0123456789") for name in "wxyz"}}
    with project({"matrix.yaml": {"matrix": {"npu": axes}}}) as folder:
        assert len(nightrig("plan", cwd=folder).splitlines()) == 10_000
        row("`plan` of 10,000 jobs, against 2 s", *medians(partial(nightrig, "plan", cwd=folder)), 2, 1)


def unchanged(runtime: str, allowance: float) -> None:
    files = {
        "matrix.yaml": {"matrix": {"cpu": {"torch": "2.13.0", "suite": "one"}}},
        "pipelines/one.yaml": {"source": {"path": "tests"}, "pytest": []},
        "tests/test_one.py": "def test_one(): pass",
    }
    with project(files) as folder:
        ours = partial(nightrig, "run", "--runtime", runtime, cwd=folder)
        ours()
        quietly(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "bare", cwd=folder)
        quietly(sys.executable, "-m", "uv", "pip", "install", "--python", "bare", "pytest", cwd=folder)
        peer = partial(quietly, folder / "bare/bin/pytest", "--junitxml=out.xml", "tests", cwd=folder)
        warm, bare = medians(ours, peer, rounds=9)
    wall = warm if runtime == "local" else float(warm)  # The CPU time of a container is not measured.
    row(
        f"an unchanged job, {runtime}, against bare pytest (+{allowance} s)", wall, bare, 1 + allowance / bare
    )


starting()
planning_many()
unchanged("local", 1)
if os.environ.get("NIGHTRIG_TEST_BASE_IMAGE"):
    unchanged("docker", 2)
