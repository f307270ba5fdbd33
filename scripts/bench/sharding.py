"""Sleeping tests with skewed durations on 8 simulated chips, against the best split that there can be.

The first run records the durations and the second is measured. Both are checked for a chip leased twice.
"""

import itertools
import json
import random
import time
from pathlib import Path

from measure import row
from scratch import nightrig, project

CHIPS = 8
BEST = 60
"""Seconds. The tests are made by cutting 8 spans of this length, so no split can beat it and one meets it."""

SUITE = """
import json, os, time, pytest

@pytest.mark.parametrize("number, seconds", list(enumerate(json.loads(os.environ["DURATIONS"]))))
def test_sleeps(number, seconds):
    start = time.time()
    time.sleep(seconds)
    with open(os.environ["SPANS"], "a") as spans:
        spans.write(json.dumps([os.environ["NIGHTRIG_SIM_VISIBLE_DEVICES"], start, time.time()]) + "\\n")
"""


def durations() -> list[float]:
    chance, pieces = random.Random(0), []
    for _ in range(CHIPS):
        left = float(BEST)
        while left > 0:
            pieces.append(min(left, round(0.3 * chance.paretovariate(0.8), 2)))
            left = round(left - pieces[-1], 2)
    chance.shuffle(pieces)
    return pieces


def run(folder: Path) -> tuple[float, float]:
    """Seconds for the whole command, and from the first test's start to the last one's end."""
    (folder / "spans").write_text("")
    start = time.perf_counter()
    nightrig("run", "--runtime", "local", cwd=folder)
    wall = time.perf_counter() - start
    spans = sorted(map(json.loads, (folder / "spans").read_text().splitlines()))
    assert len({chip for chip, _, _ in spans}) == CHIPS
    assert not any(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(spans)), (
        "a chip was leased twice"
    )
    return wall, max(end for _, _, end in spans) - min(begin for _, begin, _ in spans)


with project({"tests/test_sleeps.py": SUITE}) as folder:
    env = {"DURATIONS": json.dumps(durations()), "SPANS": str(folder / "spans")}
    suite = {"source": {"path": "tests"}, "pytest": [], "shards": "auto", "uses_device": False, "env": env}
    (folder / "pipelines").mkdir()
    (folder / "pipelines" / "sleeps.yaml").write_text(json.dumps(suite))
    (folder / "matrix.yaml").write_text("matrix: {sim: {torch: 2.13.0, suite: sleeps}}")
    run(folder)
    wall, testing = run(folder)
row("8 chips, first test to last, against the best split", testing, BEST, 1.1)
row("the same, with start-up and each shard's preflight", wall, BEST, 1.1)
