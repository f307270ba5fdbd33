"""The `speed` suite: a test for each workload and direction."""

import pytest

from nightrig.parity.speed.measure import DIRECTIONS, NoGradient, complaint, measure
from nightrig.parity.speed.options import Options

OPTIONS = Options.from_environment()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("workload", OPTIONS.workloads)
def test_speed(workload: str, direction: str) -> None:
    try:
        row = measure(workload, direction, OPTIONS)
    except NoGradient as reason:
        pytest.skip(str(reason))
    if problem := complaint(row, OPTIONS):
        pytest.fail(problem, pytrace=False)
