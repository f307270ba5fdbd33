"""Real ranks, as PyTorch's launchers start them: the agent names the one that hangs or crashes.

Most ranks here are forked, since a spawned one imports torch again. The agent treats both alike.
"""

import pytest

from nightrig.values import events
from nightrig.values.suite import Command, Timeouts
from support.agent import Attempt
from support.sim import sim_environment

pytestmark = pytest.mark.xdist_group("launchers")

ON_SIM = """
import ctypes, datetime, multiprocessing, os, signal, time, unittest
import torch, torch.distributed as dist
from nightrig_sim import planted
from torch.testing._internal import common_distributed as common

def join(rank, size, file, backend="hccl", seconds=600):
    limit = datetime.timedelta(seconds=seconds)
    dist.init_process_group(backend, f"file://{file}", rank=rank, world_size=size, timeout=limit)

def reduce(faults="", device="sim", group=None):
    tensor = torch.ones(4, device=device)
    with planted(faults):
        dist.all_reduce(tensor, group=group)
    assert tensor.tolist() == [dist.get_world_size()] * 4

class Upstream(common.MultiProcessTestCase):
    world_size = 3

    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def join(self, backend="hccl"):
        join(self.rank, self.world_size, self.file_name, backend)

    def test_a_healthy(self):
        self.join()
        reduce()
        reduce(device="cpu", group=dist.new_group(backend="gloo"))

    def test_b_segfault(self):
        self.join()
        reduce("segfault:all_reduce:rank=2")

    def test_c_crash_that_rank_0_does_not_notice(self):
        self.join()
        reduce()
        if self.rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

    def test_d_fallback(self):
        self.join("gloo")
        reduce()

    @common.skip_if_lt_x_gpu(8)
    def test_e_too_few_chips(self):
        pass

    def test_f_too_few_chips_inside_a_rank(self):
        raise unittest.SkipTest("Multi-NPU 8 condition not satisfied")

    def test_g_other_skip(self):
        raise unittest.SkipTest("bfloat16 is not supported")

def spawn(work, size, folder):
    torch.multiprocessing.start_processes(work, (size, folder / "store"), size, start_method="fork")

def stuck():
    time.sleep(600)

def never_joins(rank, size, file):
    if rank == 0:
        stuck()
    join(rank, size, file, seconds=1)

def test_h_rank_never_joins(tmp_path):
    spawn(never_joins, 2, tmp_path)

def hangs(rank, size, file):
    join(rank, size, file)
    reduce("hang:all_reduce:rank=1")

def test_i_hang(tmp_path):
    spawn(hangs, 4, tmp_path)
"""

TRAINING = """
import datetime, time, torch, torch.distributed as dist

def load_batch():
    time.sleep(600)

dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=3))
if dist.get_rank() == 1:
    load_batch()
dist.all_reduce(torch.ones(1), group=group)
"""


@pytest.fixture(scope="module")
def on_sim(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return Attempt(
        folder,
        {"test_ranks.py": ON_SIM},
        env=sim_environment(folder) | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        device="sim",
        uses_collectives=True,
        timeout=Timeouts(test=12),
    ).run()


def result_of(attempt, letter):
    (result,) = [each for each in attempt.all(events.Result) if f"::test_{letter}_" in each.id]
    return result


def crash_of(attempt, result):
    (crash,) = [each for each in attempt.all(events.Crash) if each.name == result.crash]
    return crash


def test_a_gloo_group_beside_the_devices_own_is_no_fallback(on_sim):
    assert result_of(on_sim, "a").outcome == "passed", on_sim.log


def test_a_crash_names_its_rank_and_not_the_peer_that_reported_it(on_sim):
    result = result_of(on_sim, "b")
    assert (result.outcome, result.message.splitlines()[0]) == ("crashed", "rank 2 ended with SIGSEGV")
    stack = crash_of(on_sim, result).python_stack
    assert stack.startswith("Rank 2, ended with SIGSEGV") and "in test_b_segfault" in stack


def test_a_crash_fails_a_test_that_torch_would_pass(on_sim):
    result = result_of(on_sim, "c")
    assert (result.outcome, result.message) == ("crashed", "rank 1 ended with SIGKILL")


def test_avoiding_the_chips_is_a_failure_and_another_skip_is_not(on_sim):
    assert [(each.outcome, each.message) for each in (result_of(on_sim, letter) for letter in "def")] == [
        ("failed", "the ranks fell back to gloo, and never used hccl"),
        ("failed", "skipped for too few chips: Need at least 8 CUDA devices"),
        ("failed", "skipped for too few chips: Multi-NPU 8 condition not satisfied"),
    ]
    assert result_of(on_sim, "g").outcome == "skipped"


def test_a_rank_that_never_joins_is_named_after_its_peer_gives_up(on_sim):
    result = result_of(on_sim, "h")
    assert result.outcome == "timeout", result
    assert "rank 0 of 2 differs: rank 0 in stuck (test_ranks.py)" in result.message.splitlines()[0]


def test_a_hang_names_the_odd_rank_and_shows_the_others_once(on_sim):
    result = result_of(on_sim, "i")
    assert result.outcome == "timeout"
    assert result.message.endswith(
        "rank 1 of 4 differs: rank 1 in before (faults.py); ranks 0, 2, 3 in wait (collectives.py)"
    )
    crash = crash_of(on_sim, result)
    assert crash.signature == "timeout in before (faults.py)"
    assert crash.python_stack.startswith("Rank 1 (odd)") and crash.python_stack.count(" in hangs\n") == 2
    assert (on_sim.out / "crashes" / crash.name / "all-threads.txt").read_text().count(" in hangs\n") == 4


@pytest.mark.slow
def test_torchrun_and_a_collectives_own_time_limit(tmp_path):
    command = "python -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
    command += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 train.py"
    attempt = Attempt(
        tmp_path,
        {"train.py": TRAINING},
        commands={"train": Command(command)},
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    result = attempt.run().result("train")
    assert result.outcome == "timeout", attempt.log
    assert "rank 1 of 2 differs: rank 1 in load_batch (train.py)" in result.message


WITH_UPSTREAMS_HELPERS = """
import torch, torch.distributed as dist
from torch.testing._internal import common_distributed as common

class Upstream(common.DistributedTestBase):
    world_size = 2

    @common.requires_accelerator_dist_backend()
    @common.skip_if_lt_x_gpu(2)
    def test_ddp(self):
        group = self.create_pg("sim")
        assert (dist.get_backend(), torch.sim.current_device()) == ("hccl", self.rank)
        layer = torch.nn.Linear(1, 1).to(self.rank)
        model = torch.nn.parallel.DistributedDataParallel(layer, [self.rank], process_group=group)
        model(torch.full((1, 1), 2.0 * self.rank)).sum().backward()
        assert (layer.weight.grad.device.type, layer.weight.grad.item()) == ("sim", 1)
"""


@pytest.mark.slow
def test_the_plugin_lets_spawned_ranks_count_the_devices_chips(tmp_path):
    env = {"PYTEST_PLUGINS": "nightrig.parity.distributed.pytorch_plugin", "GLOO_SOCKET_IFNAME": "lo"}
    attempt = Attempt(
        tmp_path,
        {"test_ranks.py": WITH_UPSTREAMS_HELPERS},
        env=sim_environment(tmp_path) | env,
        device="sim",
        uses_collectives=True,
    )
    result = attempt.run().result("test_ranks.py::Upstream::test_ddp")
    assert result.outcome == "passed", attempt.log
