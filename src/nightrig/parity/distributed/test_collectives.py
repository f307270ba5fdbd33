"""The `distributed-smoke` suite, which runs each check of `collectives` on all the job's chips."""

import os
from collections.abc import Callable, Iterator

import pytest

from nightrig.agent import contract
from nightrig.agent.text import named_ranks
from nightrig.parity.distributed import collectives
from nightrig.parity.distributed.pool import RankPool

_CPU_RANKS = 2
_OTHER_CHECKS = (
    collectives.all_reduce_max,
    collectives.all_reduce_large,
    collectives.all_reduce_in_subgroup,
    collectives.broadcast,
    collectives.all_gather,
    collectives.reduce_scatter,
    collectives.all_to_all,
    collectives.send_and_recv,
)


@pytest.fixture(scope="module")
def ranks() -> Iterator[RankPool]:
    device = os.environ.get("NIGHTRIG_DEVICE", "cpu")
    size = _CPU_RANKS if device == "cpu" else contract.current().device_function(device, "device_count")()
    if size < 2:
        pytest.fail(f"too few chips: collectives need at least 2, and this job has {size}", pytrace=False)
    pool = RankPool(device, size)
    yield pool
    pool.close()


def _verify(ranks: RankPool, check: Callable[..., collectives.Compared], *arguments: object) -> None:
    problems = ranks.run(collectives.problem, check, *arguments)
    if wrong := [rank for rank, problem in enumerate(problems) if problem]:
        right = [rank for rank, problem in enumerate(problems) if not problem]
        headline = f"wrong values on {named_ranks(wrong)} after {check.__name__}"
        headline += f", and right ones on {named_ranks(right)}" if right else ""
        pytest.fail("\n".join([headline, *(f"rank {rank}: {problems[rank]}" for rank in wrong)]), False)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_all_reduce(ranks: RankPool, dtype: str) -> None:
    _verify(ranks, collectives.all_reduce, dtype)


@pytest.mark.parametrize("check", _OTHER_CHECKS)
def test_collective(ranks: RankPool, check: Callable[..., collectives.Compared]) -> None:
    _verify(ranks, check)


def test_ddp_step(ranks: RankPool) -> None:
    _verify(ranks, collectives.ddp_step)
