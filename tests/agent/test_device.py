import importlib.metadata
import sys

import pytest

from nightrig.values.events import Check, End, Facts, Infrastructure, Met, Process, Result
from nightrig.values.suite import Command, Timeouts
from support.faults import FAULT, FILE, between
from support.sim import sim_environment

TORCH = """
import os, sys, time, types
__version__ = "9.0"
state = os.environ.get("STATE", "")
peak = 0
def _reset():
    global peak
    peak = 0
def ones(size, device):
    global peak
    peak = max(peak, size)
    time.sleep(90 * (state == "hung"))
    total = types.SimpleNamespace(item=lambda: 0 if state == "poisoned" else size)
    return types.SimpleNamespace(sum=lambda: total)
if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":
    import torch_toy
"""
BACKEND = """
import os, types, torch
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
torch.toy = types.SimpleNamespace(
    device_count=lambda: 1,
    get_device_name=lambda chip: "Toy 1",
    max_memory_allocated=lambda chip: torch.peak,
    reset_peak_memory_stats=torch._reset,
)
if os.path.exists(os.environ["FAULT_TMP"] + "/dead"):
    torch.state = "poisoned"
"""
METADATA = "site/torch-9.0.dist-info/METADATA"
SITE = {"site/torch.py": TORCH, "site/torch_toy.py": BACKEND, METADATA: "Name: torch\nVersion: 9.0\n"}
ALLOCATE = "import os, time, torch; torch.ones(1, device='toy')"


@pytest.fixture
def toy(run):
    def on_toy(body="", files=(), env=(), **order):
        files = {**SITE, FILE: between(body), **dict(files)}
        env = {"PYTHONPATH": "site", **dict(env)}
        return run(files, env=env, **{"device": "toy", "backend": "torch_toy", "torch": "9.0", **order})

    return on_toy


def test_our_probes_are_not_the_suites_use_of_the_device(toy):
    done = toy("import torch\ndef test_fault(): assert False", toolkit="echo 1.2")
    assert not done.one(End).device_used and len(done.all(Process)) == 1
    assert done.one(Facts).facts.items() >= {"device_name": "Toy 1", "toolkit": "1.2", "torch": "9.0"}.items()


@pytest.mark.parametrize("after", ["", "torch.toy.reset_peak_memory_stats()", "os._exit(0)"])
def test_a_commands_use_of_the_device_is_seen(toy, after):
    assert toy(commands={"c": Command(f'python -c "{ALLOCATE}; {after}"')}).one(End).device_used


def test_use_after_a_probe_and_by_a_child_with_autoload_restored(toy):
    body = """
    import torch
    def test_fault(): assert False
    def test_use():
        subprocess.run([sys.executable, "-c", "import torch; torch.toy"], check=True)
        torch.ones(1, device="toy")
    """
    done = toy(body)
    assert done.outcomes[f"{FILE}::test_use"] == "passed" and done.one(End).device_used
    met = done.events.index(Met(device_used=True))
    assert [event.id for event in done.events[met:] if isinstance(event, Result)][-2] == f"{FILE}::test_use"


@pytest.mark.parametrize(
    "poison",
    ["torch.state = 'poisoned'", "torch.state = 'hung'", "torch.state = 'odd'; print('E' + 'Z99 (ECC)')"],
)
def test_poison_costs_one_test(toy, poison):
    body = f"import torch\ndef test_fault(): {poison}; assert False\ndef test_next(): assert not torch.state"
    done = toy(body, fatal=("EZ99 (ECC)",), timeout=Timeouts(test=2))
    assert list(done.outcomes.values()) == ["passed", "failed", "passed", "passed"]
    assert "left the device unusable" in done.text(FAULT)


def test_a_chip_that_stays_broken_is_infrastructure(toy):
    done = toy("import torch\ndef test_fault(): first_time('dead'); torch.state = 'poisoned'; assert False")
    assert "fresh process" in done.one(Infrastructure).message and f"{FILE}::test_last" not in done.outcomes
    assert "came out as 0" in toy(env={"STATE": "poisoned"}).one(Infrastructure).message


@pytest.mark.parametrize(
    ("backend", "words"),
    [("raise ImportError('lib' + 'hccl.so')", "libhccl.so"), ("import os; os.abort()", "ABRT")],
)
def test_a_backend_that_does_not_load_is_a_failed_check(toy, backend, words):
    done = toy(files={"site/torch_toy.py": backend})
    assert done.one(Check).name == "backend-import" and words in done.one(Check).message and not done.outcomes


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"torch": "8.0"}, "before the tests"),
        (
            {"body": f"def test_swap(): open({METADATA!r}, 'w').write('Name: torch\\nVersion: 2')"},
            "torch 2 is",
        ),
        (
            {"body": "import torch", "files": {"torch.py": "__version__ = '3'"}},
            "during the tests, torch 3 had been imported",
        ),
    ],
)
def test_another_torch_is_caught(toy, case, words):
    assert words in toy(device="cpu", backend="", **case).one(Check).message


def test_the_simulated_backend(run, tmp_path):
    body = """
    import torch
    def test_fault(): torch.ones(2, device="sim").tanh(); assert False
    def test_next(): assert torch.ones(2, device="sim").sum().item() == 2
    """
    done = run(
        {FILE: between(body)},
        python=sys.executable,
        inherited=sim_environment(tmp_path),
        env={"NIGHTRIG_SIM_FAULTS": "poison:tanh"},
        device="sim",
        backend="nightrig_sim",
        torch=importlib.metadata.version("torch"),
    )
    assert list(done.outcomes.values()) == ["passed", "failed", "passed", "passed"], done.log
    assert done.one(End).device_used and len(done.all(Process)) == 2 and done.one(Facts).facts["device_name"]
