import importlib.metadata
import sys

import pytest

from nightrig.values.events import Check, End, Facts, Infrastructure, Met, Problem, Result, RunnerStarted
from nightrig.values.suite import Command, Timeouts
from support.faults import FAULT, FILE, between
from support.sim import sim_environment

TORCH = """
import os, sys, time, types
__version__ = "9.0"
state = os.environ.get("STATE", "")
peak = allocations = 0
opened_by = None
open(os.environ["FAULT_TMP"] + "/imports", "a").write("torch ")
def _reset(chip=0):
    global peak
    peak = 0
def ones(size, device):
    global peak, allocations, opened_by
    peak, allocations, opened_by = max(peak, size), allocations + 1, os.getpid()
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
    memory_stats=lambda chip: {"allocation.all.allocated": torch.allocations},
    is_initialized=lambda: torch.opened_by == os.getpid(),
)
for name in os.environ.get("LACKS", "").split():
    delattr(torch.toy, name)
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


def used(done):
    return {result.id.rpartition("::")[2]: result.used_device for result in done.all(Result)}


EVERY_WAY = """
import multiprocessing, threading, torch
def use(*_): torch.ones(1, device="toy")
torch.ones(99, device="toy")

@pytest.fixture(autouse=True)
def around_every_test():
    use()
    yield
    use()
@pytest.fixture(scope="module")
def shared(): use()
@pytest.fixture(scope="module")
def pool():
    with multiprocessing.get_context("fork").Pool(1, use) as pool:
        pool.apply(int)
        yield pool
@pytest.fixture
def inner(): use()
@pytest.fixture
def own(inner): pass

def test_yes_body(): use()
def test_no_shared_fixture(request): request.getfixturevalue("shared")
def test_yes_own_fixture(own): pass
def test_yes_thread():
    thread = threading.Thread(target=use)
    thread.start()
    thread.join()
def test_yes_child(): subprocess.run([sys.executable, "-c", "import torch; torch.ones(1, device='toy')"])
def test_no_child(): subprocess.run([sys.executable, "-c", "import torch"])
def test_no_worker(pool): pool.apply(int)
def test_yes_worker(pool): pool.apply(use)
def test_no_after_worker(): time.sleep(0.3)
def test_yes_reset():
    use()
    torch.toy.reset_peak_memory_stats()
def test_no_failure(): assert False
def test_no_after_probe(): pass
"""


def test_each_test_says_whether_it_used_the_device(toy):
    found = used(toy(EVERY_WAY))
    assert len(found) == 14 and found == {test: test.startswith("test_yes") for test in found}


def test_unittest_counts_a_test_and_its_set_up_but_no_shared_fixture(toy):
    body = """
    import torch, unittest
    def use(*_): torch.ones(1, device="toy")
    setUpModule = use
    class A(unittest.TestCase):
        setUpClass = tearDownClass = use
        def test_no(self): pass
    class B(unittest.TestCase):
        setUp = use
        def test_set_up(self): pass
    """
    assert used(toy(body, unittest=(FILE,))) == {"test_no": False, "test_set_up": True}


def test_a_touch_on_import_or_before_a_skip_satisfies_nothing(toy):
    done = toy(f"{ALLOCATE}\ndef test_skip(): {ALLOCATE}; pytest.skip()")
    assert done.one(End).device_used is False and not done.all(Met)


@pytest.mark.parametrize(
    ("lacks", "observable"),
    [
        ("memory_stats", True),
        ("max_memory_allocated device_count is_initialized", True),
        ("memory_stats reset_peak_memory_stats", False),
        ("memory_stats max_memory_allocated", False),
    ],
)
def test_either_counter_is_enough_and_none_is_no_accusation(toy, lacks, observable):
    done = toy(f"import torch\ntorch.ones(9, 'toy')\ndef test_use(): {ALLOCATE}", env={"LACKS": lacks})
    assert list(used(done).values()) == ([False, True, False] if observable else [None] * 3)
    assert done.one(End).device_used is (observable or None)
    assert ("cannot be observed" in done.log) != observable


@pytest.mark.parametrize(("body", "imports"), [("import torch", 1), ("", 2)])
def test_the_first_check_imports_no_torch_twice_and_leaves_the_device_closed(toy, body, imports):
    done = toy(f"{body}\ndef test_closed(): import torch; assert not torch.opened_by")
    assert done.verdict == "pass" and len(done.all(RunnerStarted)) == 1
    assert len((done.tmp / "imports").read_text().split()) == imports


@pytest.mark.parametrize(
    ("fault", "order"),
    [
        ("os._exit(1)", {}),
        ("time.sleep(90)", {"timeout": Timeouts(test=1)}),
        ("os._exit(1)", {"pytest": (FAULT,), "retries": 1}),
    ],
)
def test_nothing_runs_after_a_crash_that_took_the_chip(toy, fault, order):
    done = toy(f"def test_fault():\n if first_time('dead'): {fault}", **order)
    assert "does not work" in done.one(Infrastructure).message
    assert done.all(Result)[-1].id == FAULT and done.tries[FAULT] in (["crashed"], ["timeout"])


@pytest.mark.parametrize("takes_the_chip", [False, True])
def test_device_tests_get_the_check_inside_their_import_of_torch(toy, takes_the_chip):
    body = f"""
    import torch
    sys.modules["torch.testing._internal.common_device_type"] = torch
    open(os.environ["FAULT_TMP"] + "/imports", "a").write("suite ")
    def test_fault():
        if {takes_the_chip}: first_time("dead")
        os._exit(1)
    def test_closed(): assert not torch.opened_by
    """
    done = toy(body)
    last = ["torch"] * 2 if takes_the_chip else ["suite"]  # Fresh processes confirm a failed check.
    assert (done.tmp / "imports").read_text().split() == ["torch", "suite", "torch", *last]
    assert bool(done.all(Infrastructure)) == takes_the_chip
    assert list(done.outcomes.values()) == ["passed", "crashed", *["passed"] * (0 if takes_the_chip else 2)]


@pytest.mark.parametrize("takes_the_chip", [False, True])
def test_the_crash_of_a_forked_test_is_followed_by_a_check(toy, takes_the_chip):
    body = f"def test_fault():\n if {takes_the_chip}: first_time('dead')\n os._exit(1)"
    option = "def pytest_addoption(parser): parser.addoption('--forked', action='store_true')"
    done = toy(body, files={"site/pytest_forked.py": option}, pytest=("-p", "pytest_forked", "--forked"))
    assert bool(done.all(Infrastructure)) == takes_the_chip == (f"{FILE}::test_last" not in done.outcomes)


def test_our_probes_are_not_the_suites_use_of_the_device(toy):
    done = toy("import torch\ndef test_fault(): assert False", toolkit="echo 1.2")
    assert not done.one(End).device_used and len(done.all(RunnerStarted)) == 1
    facts = {name: fact for event in done.all(Facts) for name, fact in event.facts.items()}
    assert facts.items() >= {"device_name": "Toy 1", "toolkit": "1.2", "torch": "9.0"}.items()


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
    body = f"{ALLOCATE}\ndef test_fault(): {poison}; assert False\ndef test_next(): assert not torch.state"
    done = toy(body, fatal=("EZ99 (ECC)",), timeout=Timeouts(test=2))
    assert list(done.outcomes.values()) == ["passed", "failed", "passed", "passed"]
    assert "left the device unusable" in done.text(FAULT)


def test_a_chip_that_stays_broken_is_infrastructure(toy):
    done = toy(f"{ALLOCATE}\ndef test_fault(): first_time('dead'); torch.state = 'poisoned'; assert False")
    assert "fresh process" in done.one(Infrastructure).message and f"{FILE}::test_last" not in done.outcomes
    assert "came out as 0" in toy(env={"STATE": "poisoned"}).one(Infrastructure).message


@pytest.mark.parametrize("importer", ["nothing.py", "conftest.py", "test_import.py"])
@pytest.mark.parametrize(
    ("backend", "words"),
    [("raise ImportError('lib' + 'hccl.so')", "libhccl.so"), ("import os; os.abort()", "ABRT")],
)
def test_a_backend_that_does_not_load_is_a_failed_check(toy, backend, words, importer):
    done = toy(files={"site/torch_toy.py": backend, importer: "import torch"})
    assert not done.all(Problem)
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
    assert (
        done.one(End).device_used
        and len(done.all(RunnerStarted)) == 2
        and done.all(Facts)[1].facts["device_name"]
    )
    assert list(used(done).values()) == [False, True, True, False]


def test_a_chip_that_vanishes_without_a_crash_is_noticed_at_the_end(toy):
    commands = {
        "uses": Command(f'python -c "{ALLOCATE}"; touch $FAULT_TMP/dead'),
        "falls back": Command("true"),
    }
    done = toy(commands=commands)
    assert done.outcomes == {"uses": "passed", "falls back": "passed"}
    assert done.one(Infrastructure).tests == ("falls back",)
    assert "toy does not work in a fresh process" in done.one(Infrastructure).message
