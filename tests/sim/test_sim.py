"""A process has room for one such backend, so the device is only ever loaded in subprocesses."""

import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.sim import BACKEND, sim_environment

INSIDE = Path(__file__).with_name("inside")


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **variables):
        env = {**os.environ, **sim_environment(tmp_path), "OMP_NUM_THREADS": "1", **variables}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run


def test_checks_on_the_device(python):
    files = sorted(INSIDE.glob("check_*.py"))
    done = python("-m", "pytest", "-q", "--noconftest", "-p", "no:cacheprovider", "-c", os.devnull, *files)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


def test_variables_choose_chips_rounding_and_faults(python):
    program = """if True:
        import nightrig_sim, torch
        assert torch.sim.device_count() == 2
        x = torch.rand(99)
        assert not torch.equal(x.sim().exp().cpu(), x.exp())
        x.sim().relu()
        torch.sim.set_device(1)
        print(torch.sim.get_device_name(), flush=True)
        import resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x.sim().relu()
    """
    done = python(
        "-c",
        program,
        NIGHTRIG_SIM_VISIBLE_DEVICES="3,5",
        NIGHTRIG_SIM_ULPS="2",
        NIGHTRIG_SIM_FAULTS="segfault:relu:chip=5",
    )
    assert done.stdout == "nightrig simulated accelerator (chip 5)\n", done.stderr
    assert done.returncode == -signal.SIGSEGV


def test_hidden_chips_cannot_be_used(python):
    program = "import torch; print(torch.sim.is_available()); torch.ones(1, device='sim')"
    done = python("-c", program, NIGHTRIG_SIM_VISIBLE_DEVICES="")
    assert done.stdout == "False\n"
    assert "invalid device ordinal 0, with 0 chips visible" in done.stderr


def test_a_bad_fault_stops_torch_from_loading(python):
    done = python("-c", "import torch", NIGHTRIG_SIM_FAULTS="scale:gellu")
    assert done.returncode == 1
    assert "bad simulated fault 'scale:gellu': there is no operator aten::gellu" in done.stderr


def test_its_wheel_carries_the_entry_point(tmp_path, wheelhouse):
    build = [sys.executable, "-m", "uv", "build", "-q", "--wheel", "--no-index", "-f", wheelhouse]
    subprocess.run([*build, "--python", sys.executable, "-o", tmp_path, BACKEND], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        points = next(name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert "[torch.backends]\nnightrig_sim = nightrig_sim:_autoload" in wheel.read(points).decode()
        assert "nightrig_sim/kernel.py" in wheel.namelist()
    assert "torch.backends" not in (BACKEND.parents[1] / "pyproject.toml").read_text()


@pytest.mark.slow
def test_a_program_that_ends_with_backward_exits_cleanly(python):
    """On one core, autograd's thread is usually still at work when the interpreter begins to exit."""
    program = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import torch
        torch.rand(100).sim().requires_grad_().tanh().sum().backward()
    """
    assert [python("-c", program).returncode for _ in range(3)] == [0, 0, 0]


MANY_COLLECTIVES = """
import signal, torch, torch.distributed as dist, torch.multiprocessing as mp, os

def rank(number):
    signal.alarm(120)
    dist.init_process_group("hccl", init_method=f"file://{os.getcwd()}/group", rank=number, world_size=2)
    for step in range(2000):
        own = torch.full((2,), float(step + number), device="sim")
        gathered = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(gathered, own)
        dist.broadcast(own, 0)
    assert [each[0].item() for each in (*gathered, own)] == [step, step + 1, step]
    dist.destroy_process_group()

mp.start_processes(rank, nprocs=2, start_method="fork")
"""


def test_collectives_in_quick_succession_do_not_deadlock(python):
    done = python("-c", MANY_COLLECTIVES, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
