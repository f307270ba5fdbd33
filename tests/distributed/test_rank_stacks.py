"""Which rank is the odd one, and which skips are for too few chips."""

import random
import signal

import pytest

from nightrig.agent.crashes.rank_stacks import compare
from nightrig.agent.rank_log import Rank
from nightrig.agent.rank_results import skipped_for_chips
from nightrig.agent.text import named_ranks

INNERMOST = {
    "w": ("/env/torch/distributed/distributed_c10d.py", "all_reduce"),
    "b": ("/env/torch/distributed/distributed_c10d.py", "barrier"),
    "s": ("/env/torch_npu/npu/utils.py", "synchronize"),
    "i": ("/usr/lib/python3.11/multiprocessing/connection.py", "_recv"),
    "x": ("/suite/model.py", "forward"),
    "y": ("/suite/model.py", "loss"),
}


def thread(number, letter):
    file, function = INNERMOST[letter]
    return (
        f"Thread {number:#018x} (most recent call first):\n"
        f'  File "{file}", line 7 in {function}\n  File "/suite/train.py", line 3 in main\n\n'
    )


def ranks(*states):
    """A state has one letter of INNERMOST for each thread. `-` has exited, and `!` has crashed."""
    found = []
    for number, state in enumerate(states):
        dump = "".join(thread(number * 9 + at, each) for at, each in enumerate(state) if each in INNERMOST)
        found.append(Rank(number, 100 + number, dump, signal.SIGSEGV if "!" in state else 0))
    return found


@pytest.mark.parametrize(
    ("states", "start"),
    [
        ("w x w w", "rank 1 of 4 differs: rank 1 in forward (model.py); ranks 0, 2, 3 in all_reduce"),
        ("w w w b", "rank 3 of 4 differs: rank 3 in barrier"),
        ("x x w x", "rank 2 of 4 differs"),
        ("w x", "rank 1 of 2 differs"),
        ("x s", "rank 0 of 2 differs"),
        ("iw ixw", "rank 1 of 2 differs: rank 1 in forward"),
        ("w -", "rank 1 of 2 differs: rank 1 gave no stack, or had exited"),
        ("- x", "rank 1 of 2 differs"),
        ("i w", "rank 0 of 2 differs: rank 0 idle"),
        ("i i i i i w w x", "rank 7 of 8 differs"),
        ("w x w y w", "ranks 1, 3 of 5 differ"),
        ("x !y x", "rank 1 of 3 differs: rank 1 ended with SIGSEGV"),
        ("w w", "no rank differs: ranks 0, 1 in all_reduce"),
        ("w b", "the 2 ranks are at 2 different places"),
        ("x y", "the 2 ranks are at 2 different places"),
    ],
)
def test_the_odd_rank(states, start):
    assert compare(ranks(*states.split())).headline.startswith(start)


def test_idle_ranks_have_no_part_in_a_hang():
    assert [compare(ranks(*states)) for states in ("", "ii", "i-")] == [None] * 3


def test_only_a_ranks_last_dump_counts():
    waiting, stuck = ranks("w", "x")
    assert compare([waiting, stuck._replace(dump=thread(9, "w") + stuck.dump)]).pid == stuck.pid


def test_every_rank_is_shown_once_and_its_number_does_not_decide():
    draw = random.Random(0)
    for _ in range(200):
        states = draw.choices("wbsixy-", k=draw.randint(2, 16))
        if found := compare(ranks(*states)):
            for state in set(states):
                name = named_ranks([rank for rank, each in enumerate(states) if each == state]).capitalize()
                assert sum(
                    line.startswith((f"{name}, ", f"{name} (odd)")) for line in found.text.splitlines()
                )
            assert found.text.count("Rank") == len(set(states))
            assert found.text.count("(odd)") == compare(ranks(*states[::-1])).text.count("(odd)")


def test_runs_of_ranks_are_shortened():
    names = [named_ranks(numbers) for numbers in ([3], [0, 1], [0, 2, 3, 4, 7])]
    assert names == ["rank 3", "ranks 0, 1", "ranks 0, 2-4, 7"]


FOR_CHIPS = """Need at least 2 CUDA devices
Need at least 4 ASCEND devices
Multi-NPU 2 condition not satisfied
requires 4 GPUs, found 2
Not enough accelerator devices
fewer than 2 devices detected
NCCL test requires 2+ GPUs
only one GPU detected
multi-GPU not supported
test requires multiple accelerators
Skipped due to small world size."""
FOR_OTHER_REASONS = """CUDA is not available.
Need at least 1 CUDA device
Insufficient npu memory
not enough GPU memory
needs a compute capability 7.5 GPU
Test skipped for ROCm
test is slow"""


def test_reasons_of_skips():
    assert [reason for reason in FOR_CHIPS.splitlines() if not skipped_for_chips(reason)] == []
    assert [reason for reason in FOR_OTHER_REASONS.splitlines() if skipped_for_chips(reason)] == []
