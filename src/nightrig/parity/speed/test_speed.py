"""The `speed` suite, which has one test for each workload and direction."""

import pytest

from nightrig.parity.speed.measure import DIRECTIONS, NoGradient, SpeedOptions, measure, slowdown_message

OPTIONS = SpeedOptions.from_environment()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("workload", OPTIONS.workloads)
def test_speed(workload: str, direction: str) -> None:
    try:
        row = measure(workload, direction, OPTIONS)
    except NoGradient as reason:
        pytest.skip(str(reason))
    if problem := slowdown_message(row, OPTIONS):
        pytest.fail(problem, pytrace=False)
