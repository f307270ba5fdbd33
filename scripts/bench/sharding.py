"""Sleeping tests with skewed durations on 8 simulated chips, against the best split that there can be.

A run whose tests do not sleep prepares the environments, and its history is then deleted. So the first night
has no history, and the second has that of the first. Both are checked for a chip that is leased twice.
"""

import itertools
import json
import random
import shutil
from pathlib import Path

from measure import Seconds, row, timed
from scratch import nightrig, project, write_files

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


def run(folder: Path, seconds: list[float]) -> tuple[Seconds, float]:
    """Returns the time of the whole command, and that from the first test's start to the last one's end."""
    env = {"DURATIONS": json.dumps(seconds), "SPANS": str(folder / "spans")}
    suite = {"source": {"path": "tests"}, "pytest": [], "shards": "auto", "uses_device": False, "env": env}
    write_files(folder, {"pipelines/sleeps.yaml": suite, "spans": ""})
    wall = timed(lambda: nightrig("run", "--runtime", "local", "--store", "store", cwd=folder))
    spans = sorted(map(json.loads, (folder / "spans").read_text().splitlines()))
    assert len(spans) == len(seconds)
    assert not any(a[0] == b[0] and b[1] < a[2] for a, b in itertools.pairwise(spans)), (
        "a chip was leased twice"
    )
    return wall, max(end for _, _, end in spans) - min(begin for _, begin, _ in spans)


matrix = {"matrix": {"sim": {"torch": "2.13.0", "suite": "sleeps"}}}
with project({"tests/test_sleeps.py": SUITE, "matrix.yaml": matrix}) as folder:
    run(folder, [0] * CHIPS)
    shutil.rmtree(folder / "store")
    for night in ("without history", "with history"):
        wall, testing = run(folder, durations())
        row(f"{CHIPS} chips {night}, first test to last, against the best split", testing, BEST, 1.1)
        row("the same, the whole command", wall, BEST, 1.1)
