import signal
import subprocess
import sys
import time
from functools import partial

import pytest

from support.recordings import PARITY, call, environment, parity, rows, tensor, write_recording


def replay(recording, out, sim, faults="", *more, flag="--out"):
    env = {**sim, "NIGHTRIG_SIM_FAULTS": faults}
    return parity("replay", recording, "--device", "sim", flag, out, *more, env=env)


def unary(*names):
    return [call(f"aten.{name}.default", tensor(10, 10 + index)) for index, name in enumerate(names)]


def test_a_healthy_device_passes_a_training_step(training, sim, tmp_path):
    done = replay(training, tmp_path, sim)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {row["operator"].split(".")[1] for row in rows(tmp_path) if row["status"] != "passed"} == {
        "empty",
        "empty_like",
    }
    assert {row["phase"] for row in rows(tmp_path)} == {"forward", "backward"}
    assert 0 < max(float(row["error / allowed"]) for row in rows(tmp_path, "details.csv")) <= 1


def test_planted_operators_are_named_and_a_killed_replay_resumes_to_the_same_files(training, sim, tmp_path):
    faults = "scale:gelu_backward:by=1.001,element:convolution,nan:native_layer_norm_backward"
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    done = replay(training, whole, sim, faults, "--device-ids", "0,1")
    assert done.returncode == 1
    assert {row["operator"].split(".")[1] for row in rows(whole) if row["status"] == "wrong"} == {
        "gelu_backward",
        "convolution",
        "native_layer_norm_backward",
    }
    assert "wrong: aten.gelu_backward.default (backward), 1 of 1 calls" in done.stdout
    assert {row["chip"] for row in rows(whole)} == {"0", "1"}

    # A call late in the recording hangs, so the kill always finds the replay unfinished.
    env = environment({**sim, "NIGHTRIG_SIM_FAULTS": f"{faults},hang:gelu_backward"})
    command = [*PARITY, "replay", training, "--device", "sim", "--device-ids", "0-1", "--out", resumed]
    journal = resumed / "journal.jsonl"
    with subprocess.Popen([*command, "--timeout", "30"], env=env, stderr=subprocess.DEVNULL) as first:
        while not journal.exists() or journal.read_bytes().count(b"\n") < 100:
            assert first.poll() is None
            time.sleep(0.01)
        first.kill()
    kept = journal.read_bytes()
    assert kept.count(b"\n") < len(rows(whole))
    journal.write_bytes(kept + b'{"call": 3, "sta')

    assert replay(training, resumed, sim, faults, "--device-ids", "0,1", flag="--resume").returncode == 1
    for name in ("results.csv", "details.csv"):
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()
    assert journal.read_bytes().startswith(kept)
    assert journal.read_bytes().count(b"\n") == 1 + len(rows(whole))

    (script,) = (whole / "repro").glob("aten.gelu_backward.*")
    env = environment({**sim, "NIGHTRIG_SIM_FAULTS": faults})
    assert subprocess.run([sys.executable, script], env=env, capture_output=True).stdout.endswith(b"wrong\n")


@pytest.mark.slow
def test_a_dead_hung_or_poisoned_worker_costs_one_call(sim, tmp_path):
    names = ("sin", "abs", "cos", "abs", "tan", "abs", "erf", "exp", "abs")
    recording = write_recording(tmp_path / "in", *unary(*names))
    faults = "segfault:sin,poison:cos,hang:tan,missing:erf,fallback:exp"
    done = replay(recording, tmp_path / "out", sim, faults, "--timeout", "4s")
    results = rows(tmp_path / "out")
    assert [row["status"] for row in results] == [
        *("crashed", "passed", "error", "passed", "timeout", "passed", "unsupported", "passed", "passed")
    ]
    assert done.returncode == 1
    assert results[0]["message"] == "the worker was killed by SIGSEGV; see logs/chip-0.log"
    assert "Segmentation fault" in (tmp_path / "out" / "logs" / "chip-0.log").read_text()
    assert "fell back to the CPU: CAUTION: The operator 'aten::exp'" in done.stdout
    assert "5 passed (1 with a CPU fallback)" in done.stdout and "CPU fallback" in results[7]["message"]
    scripts = {path.name.split(".")[1]: path for path in (tmp_path / "out" / "repro").iterdir()}
    assert scripts.keys() == {"sin", "cos", "tan"}
    env = environment({**sim, "NIGHTRIG_SIM_FAULTS": faults})
    assert subprocess.run([sys.executable, scripts["sin"]], env=env).returncode == -signal.SIGSEGV


@pytest.mark.slow
def test_ids_count_within_the_visible_chips_and_an_unusable_chip_drops_no_call(sim, tmp_path):
    recording = write_recording(tmp_path / "in", *unary(*["sin"] * 6))
    leased = {**sim, "NIGHTRIG_SIM_VISIBLE_DEVICES": "4,5,broken"}
    done = replay(recording, tmp_path / "out", leased, "nan:sin:chip=5", "--device-ids", "0-2")
    results = rows(tmp_path / "out")
    assert len(results) == 6
    assert {(row["chip"], row["status"]) for row in results} == {("0", "passed"), ("1", "wrong")}
    assert "chip 2 of sim cannot be used" in done.stderr
    refused = replay(recording, tmp_path / "other", leased, "", "--device-ids", "3")
    assert (refused.returncode, "there is no chip 3" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_what_the_program_kept_on_the_cpu_stays_there(sim, tmp_path):
    program = (
        "import torch; x = torch.rand(100).to('sim').requires_grad_();"
        "torch.minimum(x, torch.tensor(0.5)); torch.minimum(x, x); x.tanh().sum().backward(); x.cpu()"
    )
    assert (
        parity("record", "--out", tmp_path / "in", "--", sys.executable, "-c", program, env=sim).returncode
        == 0
    )
    replay(tmp_path / "in", tmp_path / "out", sim, "mixed:minimum")
    statuses = {row["call"]: row["status"] for row in rows(tmp_path / "out")}
    assert statuses["aten.rand.default.0"] == "skipped"
    assert statuses["aten.tanh_backward.default.0"] == "passed"  # From the device's backward thread.
    assert statuses["aten.minimum.default.1"] == "passed"
    assert [name for name, status in statuses.items() if status not in ("passed", "skipped")] == [
        "aten.minimum.default.0"
    ]


def test_comparing_nothing_is_not_green_and_no_cell_is_a_formula(tmp_path):
    recording = write_recording(
        tmp_path / "in",
        {**call("=1+1", tensor(3)), "where": " @SUM(A1)\x1b[2J\n::error::x", "phase": "-2"},
        call("aten.empty_like.default", tensor(3)),
        call("aten.mm.default", tensor(2, 3), tensor(2, 3)),
        call("aten.abs.default", tensor(0)),
        call("aten.abs.default", tensor(1 << 20, 1 << 20)),
    )
    done = parity("replay", recording, "--device", "cpu", "--out", tmp_path / "out")
    results = rows(tmp_path / "out")
    assert (done.returncode, "no call could be compared" in done.stderr) == (3, True)
    assert [row["status"] for row in results] == ["not comparable"] * 5
    assert [results[0][key] for key in ("call", "phase", "where")] == [
        *("'=1+1.0", "'-2", "'@SUM(A1)\\x1b[2J ::error::x")
    ]
    assert "more than 2,147,483,648 elements" in results[4]["message"]

    for change, expected in (
        (("--out", tmp_path / "out"), "continue it with --resume"),
        (("--resume", tmp_path / "in"), "holds no replay"),
        (("--resume", tmp_path / "out", "--rtol", "0.1"), "had another tolerance"),
    ):
        refused = parity("replay", recording, "--device", "cpu", *change)
        assert (refused.returncode, expected in refused.stderr) == (2, True)
    write_recording(recording, *unary("sin"))
    assert (
        "had another recording"
        in parity("replay", recording, "--device", "cpu", "--resume", tmp_path / "out").stderr
    )


def test_without_a_device_every_call_is_listed_as_not_run(tmp_path):
    recording = write_recording(tmp_path / "in", *unary("sin", "cos"))
    done = parity("replay", recording, "--device", "npu", "--out", tmp_path / "out")
    assert (done.returncode, "no chip is usable" in done.stderr) == (3, True)
    assert [row["status"] for row in rows(tmp_path / "out")] == ["not run"] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_cancelling_writes_the_files_and_says_how_to_resume(tmp_path, number):
    recording = write_recording(tmp_path / "in", *unary("sin"))
    command = [*PARITY, "replay", recording, "--device", "cpu", "--out", tmp_path / "out"]
    # A shell starts a background job, such as this test run may be, with SIGINT ignored.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        command, env=environment(), stderr=subprocess.PIPE, text=True, preexec_fn=heed
    ) as running:
        assert "0/1 calls" in running.stderr.readline()
        running.send_signal(number)
        assert f"--resume {tmp_path / 'out'}" in running.stderr.read()
    assert running.returncode == 130
    assert [row["status"] for row in rows(tmp_path / "out")] == ["not run"]
