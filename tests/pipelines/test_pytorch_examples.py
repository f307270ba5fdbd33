import pytest

from nightrig.config.project import Project
from support import index
from support.project import outcomes

SCRIPT = """#!/bin/bash
root=$(pwd)/$(dirname "$0")
cd "$root/$1" 2>/dev/null || exit 0
uv pip install -r requirements.txt $PIP_INSTALL_ARGS || exit 1
echo "Running example: $1"
uv run main.py "$USE_ACCEL" || exit 1
cd "$root" && git checkout fast_neural_style/images/output-images/amber-candy.jpg
"""
EXAMPLE = """
import sys, torch

assert torch.__version__ == "2.13.0+cpu"
device = "npu" if sys.argv[1] == "True" and hasattr(torch, "npu") else "cpu"
torch.ones(1, device=device)
print(f"Using device: {device}\\nUsing {device} device\\nTrain Epoch: 1")
"""


@pytest.fixture(autouse=True)
def upstream(rig):
    rig.matrix("pytorch-examples")
    files = {"run_python_examples.sh": SCRIPT, "fast_neural_style/images/output-images/amber-candy.jpg": ""}
    for name in Project(rig.path).suite("pytorch-examples").commands:
        files |= {f"{name}/main.py": EXAMPLE, f"{name}/requirements.txt": "torch\ntorchvision"}
    files["regression/requirements.txt"] = "torch<2.6"
    index.torch("2.5.1+cpu").save(rig.wheels)
    repository = rig.upstream("pytorch/examples", files)
    (repository.folder / "run_python_examples.sh").chmod(0o755)
    repository.git("commit", "-qam", "make the script executable")
    return repository


def test_an_example_that_asks_for_an_old_torch_runs_on_the_chosen_one(rig):
    run = rig.shipped("pytorch-examples-smoke", "cpu")
    assert (run.code, outcomes(run.job)) == (0, {"dcgan": "passed", "regression": "passed"}), run


def test_an_accelerator_gets_its_own_examples_and_a_fall_back_to_the_cpu_fails(rig, upstream):
    upstream.commit({"vae/main.py": EXAMPLE.replace('"True"', '"1"')})
    run = rig.shipped("pytorch-examples", "npu")
    results = outcomes(run.job)
    assert (run.code, results.pop("vae")) == (1, "failed"), run
    assert list(results.values()) == ["passed"] * 8, run
    assert "regression" not in results
