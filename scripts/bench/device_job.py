"""Measures a job with one test that imports torch and uses `sim`, against bare pytest.

The first run prepares the environment and is not measured. The peer is that environment's own pytest.
"""

from functools import partial

from measure import medians, row
from scratch import job_python, nightrig, project, quietly

TEST = """
import torch

def test_one():
    assert torch.ones(4, device="sim").sum().item() == 4
"""

files: dict[str, object] = {
    "matrix.yaml": {"matrix": {"sim": {"torch": "2.13.0", "suite": "one"}}},
    "pipelines/one.yaml": {"source": {"path": "tests"}, "pytest": []},
    "tests/test_one.py": TEST,
    "peer/test_one.py": TEST,
}
with project(files) as folder:
    pytest = job_python(folder, "one").with_name("pytest")
    ours = partial(nightrig, "run", "--runtime", "local", cwd=folder)
    peer = partial(quietly, pytest, "--junitxml=out.xml", cwd=folder / "peer")
    medians(ours, peer, rounds=1)
    row("a one-test job on `sim`, against bare pytest", *medians(ours, peer, rounds=7), 1.5)
