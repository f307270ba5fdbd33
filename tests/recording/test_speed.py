"""No test here depends on how long anything really takes."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch

from nightrig.config.project import Project
from nightrig.parity.cli import run
from nightrig.parity.speed import measure, timing, workloads
from nightrig.parity.speed.measure import selected
from nightrig.parity.speed.timing import RelativeSpeed, TimedWork, TimeEstimate, take_samples
from support.recordings import EXAMPLES, environment

FILE = str(EXAMPLES / "speed" / "workloads.py")


def noisy(seconds, spread, seed):
    generator = random.Random(seed)
    return [seconds * generator.lognormvariate(0, spread) for _ in range(25)]


def test_a_few_interrupted_samples_move_neither_median_nor_spread():
    assert TimeEstimate.of([0.002] * 20 + [0.5] * 3) == TimeEstimate(0.002, 0)
    assert TimeEstimate.of(noisy(1, 0.1, 0) + noisy(1, 0.1, 1)).spread == pytest.approx(0.1, rel=0.3)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "within noise"), (1.5, "slower"), (0.6, "faster")])
def test_verdicts_hold_over_many_runs(factor, verdict):
    pairs = ((noisy(factor, 0.05, seed), noisy(1, 0.05, -seed)) for seed in range(1, 200))
    assert {RelativeSpeed.of(*map(TimeEstimate.of, pair)).verdict for pair in pairs} == {verdict}


def test_a_slowdown_counts_only_beyond_both_the_limit_and_the_noise():
    quiet, loud = (
        RelativeSpeed.of(TimeEstimate(1.3, spread), TimeEstimate(1, spread)) for spread in (0.01, 0.1)
    )
    assert (quiet.exceeds(0.1), quiet.exceeds(0.3), loud.exceeds(0.1)) == (True, False, False)


class LazyDevice:
    """Its calls return at once, and take their time when it is synchronised. The first is slow."""

    def __init__(self, seconds):
        self.seconds, self.now, self.queued, self.calls = seconds, 0.0, 0.0, 0

    def batch(self, count):
        self.queued += 7.0  # Preparation, such as the forward pass before a backward one.

        def run():
            self.queued += count * self.seconds + (0 if self.calls else 60)
            self.calls += count

        return run

    def synchronize(self):
        self.now, self.queued = self.now + self.queued, 0.0


def test_samples_leave_out_warm_up_and_preparation_and_wait_for_the_device():
    device = LazyDevice(0.001)
    (samples,) = take_samples([TimedWork(device.batch, device.synchronize)], lambda: device.now)
    assert samples == pytest.approx([0.001] * timing.ROUNDS[0])
    assert device.calls >= timing.WARM_UPS + 5 * len(samples)


@pytest.fixture
def speed(monkeypatch, capsys):
    """Runs the command. Each work is run once, and its samples are the next of those given."""

    def command(seconds, *args):
        given = iter(seconds)

        def take(works):
            for work in works:
                work.batch(1)()
            return [[next(given)] * 7 for _ in works]

        monkeypatch.setattr(measure, "take_samples", take)
        monkeypatch.setattr(os, "environ", environment())
        code = run(["speed", "--device", "cpu", "--file", FILE, "--only", "cumsum", *map(str, args)])
        return code, *capsys.readouterr()

    return command


def test_the_table_gives_speed_relative_to_the_reference(speed, tmp_path):
    code, out, _ = speed([0.001, 0.004, 0.002, 0.001], "--out", tmp_path)
    assert code == 0 and "4.00x" in out
    assert json.loads((tmp_path / "speed.table.json").read_text())["rows"] == [
        ["cumsum forward float32 eager", "1", "0.0%", "cpu", "4", "4.00x", "4.00 to 4.00", "faster"],
        ["cumsum backward float32 eager", "2", "0.0%", "cpu", "1", "0.50x", "0.50 to 0.50", "slower"],
    ]


def test_a_slowdown_since_the_last_run_fails_if_asked_and_if_it_repeats(speed, tmp_path):
    speed([0.001] * 4, "--out", tmp_path)
    against_last = "--previous", tmp_path, "--max-slowdown", "20%"
    assert speed([0.002, 0.002], "--previous", tmp_path)[0] == 0
    assert speed([0.002, 0.001, 0.001], *against_last)[0] == 0
    code, _, err = speed([0.001, 0.002, 0.002], *against_last)
    assert code == 1 and "cumsum backward float32 eager takes 2 ms, against 1 ms (last run)" in err
    assert "no earlier run" in speed([1, 1], *against_last, "--dtype", "bfloat16")[1]


def test_one_mode_is_compared_with_another(speed):
    code, out, _ = speed([1, 2, 1, 2], "--mode", "compile:aot_eager", "--against", "eager")
    assert code == 0 and out.count("compile:aot_eager") == out.count("2.00x") == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--max-slowdown", "0.1"], "such as 10%"),
        (["--against", "gpu"], "not one of cpu, last"),
        (["--against", "last"], "needs --previous"),
        (["--only", "matmul"], "matches none of feed_forward, cumsum"),
        (["--file", "absent.py"], "does not exist"),
        (["--previous", "absent"], "holds no table"),
    ],
)
def test_bad_settings_are_named(speed, args, message):
    code, _, err = speed([], *args)
    assert (code, message in err) == (2, True)


@pytest.mark.parametrize("name", selected("", ""))
def test_each_shipped_workload_has_a_gradient(name):
    function, *inputs = getattr(workloads, f"time_{name}")()
    assert function(*(each.requires_grad_(torch.is_floating_point(each)) for each in inputs)).requires_grad


def test_the_suite_fails_a_broken_workload_and_keeps_the_others_rows(sim, tmp_path):
    suite = Project(tmp_path).suite("speed")
    env = {
        **sim,
        **suite.env,
        "NIGHTRIG_DEVICE": "sim",
        "NIGHTRIG_SIM_FAULTS": "missing:gelu_backward",
        "NIGHTRIG_SPEED_FILE": FILE,
        "NIGHTRIG_ARTIFACTS": str(tmp_path),
        "NIGHTRIG_PREVIOUS": str(tmp_path / "absent"),
    }
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *suite.pytest]
    done = subprocess.run(command, env=environment(env), cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 3 passed" in done.stdout
    table = json.loads((tmp_path / "speed.table.json").read_text())
    assert table["title"] == "Speed on sim"
    assert [row[-1] for row in table["rows"]] == ["no earlier run"] * 3
