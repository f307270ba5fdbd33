"""The watcher on the simulated device. One process tries all the cases, since torch is slow to import."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

from nightrig.paths import PACKAGE
from nightrig.values.explanation import Watch
from support.sim import sim_environment

PROGRAM = """
import copy, itertools, json, os, pathlib, sys, threading
sys.modules["numpy"] = None
import torch
from torch import nn
from nightrig_sim import planted
from nightrig.parity.watching.watcher import Watcher, WatchingMode

def train(device):
    torch.manual_seed(0)
    block = [nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True)]
    model = nn.Sequential(*block, nn.Flatten(), nn.SiLU(), nn.Linear(12, 2))
    x = torch.randn(4, 2, 4, 4)
    model, x = model.to(device), x.to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    model(x).square().mean().backward()
    optimizer.step()
    view = torch.ones(4, 4, device=device)
    view[:, 1].exp_()
    return [each.cpu() for each in (*model.state_dict().values(), view, torch.rand(2))]

def mixed(device):
    return [(torch.ones(3, device=device) * torch.ones(3)).cpu()]

def late(device):
    x = torch.ones(3, device=device)
    return [sum(x.cos() for _ in range(300)).cpu()]

numbers = itertools.count()

def watched(function, faults, on_cpu):
    folder = pathlib.Path(str(next(numbers)))
    folder.mkdir()
    watcher = Watcher(json.loads(sys.argv[1]) | {"on_cpu": on_cpu}, "sim", str(folder))
    try:
        with planted(faults), WatchingMode(watcher):
            actual = function("sim")
        torch.testing.assert_close(actual, function("cpu"), rtol=1e-4, atol=1e-5)
        passed = True
    except Exception:
        passed = False
    notes = [json.loads(line) for file in folder.glob("*.notes") for line in file.open()]
    blamed = {note["operator"]: note for note in notes if note["kind"] in ("wrong", "raises")}
    seen = [note["operator"] for note in notes if note["kind"] == "seen"]
    return {"passed": passed, "blamed": blamed, "seen": seen, "sites": len(watcher._sites)}

found = {}
for function, faults in [(train, each) for each in sys.argv[2:]] + [(mixed, ""), (late, "")]:
    first = watched(function, faults, [])
    moved = watched(function, faults, list(first["blamed"]) or first["seen"] + ["mul"])
    found[faults or function.__name__] = first | {"cured": moved["passed"]}
print(json.dumps(found))
"""

CULPRITS = {
    "scale:sigmoid": "sigmoid",
    "scale:native_batch_norm": "native_batch_norm",
    "nan:convolution_backward": "convolution_backward",
    "element:relu_": "relu_",
    "scale:exp_:when=noncontiguous": "exp_",
    "scale:mm:when=backward": "mm",
    "missing:addmm": "addmm",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watcher")
    env = os.environ | sim_environment(folder) | {"NIGHTRIG_SIM_ULPS": "2"}
    env["PYTHONPATH"] += f"{os.pathsep}{PACKAGE / 'agent' / 'startup'}"
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", msgspec.json.encode(Watch()).decode(), "", *CULPRITS]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_watcher(found):
    blamed = {faults: (each["passed"], list(each["blamed"]), each["cured"]) for faults, each in found.items()}
    assert blamed == {
        "train": (True, [], True),
        **{faults: (False, [operator], True) for faults, operator in CULPRITS.items()},
        "mixed": (False, [], False),  # Moving `mul` must not cure a test that forgot to move a tensor.
        "late": (True, [], True),
    }
    note = found["scale:sigmoid"]["blamed"]["sigmoid"]
    assert note["call"] == "aten.sigmoid.default(float32[4, 12] strides (12, 1))"
    assert (note["backward"], "model(x).square()" in note["line"]) == ("SiluBackward0", True)
    assert found["late"]["sites"] < 10
