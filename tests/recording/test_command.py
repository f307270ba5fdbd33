import subprocess
import sys
from pathlib import Path

import pytest

import nightrig
from nightrig.cli import main
from nightrig.parity import cli
from support.recordings import call, environment, parity, tensor, write_recording


def without_packages(*args):
    env = environment({"PYTHONPATH": str(Path(nightrig.__file__).parents[1])})
    command = [sys.executable, "-S", "-m", "nightrig.parity", *args]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("action", [[], ["check"], ["record"], ["replay"], ["speed"]])
def test_help_needs_only_the_standard_library(action):
    done = without_packages(*action, "--help")
    assert (done.returncode, done.stdout.startswith("usage:")) == (0, True)


@pytest.mark.parametrize("action", [["check"], ["replay", "anything"], ["speed"]])
def test_a_missing_torch_is_explained(action):
    done = without_packages(*action)
    assert (done.returncode, "lacks torch" in done.stderr, "Traceback" in done.stderr) == (3, True, False)


def test_nightrig_parity_is_the_same_command(tmp_path, capsys):
    recording = write_recording(tmp_path / "in", call("aten.sin.default", tensor(3)))
    assert main(["parity", "replay", str(tmp_path / "absent")]) == 2
    assert main(["parity", "replay", str(recording), "--device", "cpu", "--out", str(tmp_path / "out")]) == 0
    assert capsys.readouterr().out == "1 calls: 1 passed\n"


def test_check_runs_the_sweep_on_a_device(sim, tmp_path):
    env = {**sim, "NIGHTRIG_SIM_FAULTS": "scale:sin"}
    selection = "--ops", "sin,tanh", "--dtypes", "float32", "--modes", "eager"
    done = parity("check", "--device", "sim", *selection, "--out", tmp_path, "--", "-rA", env=env)
    failed = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert done.returncode == 1 and "PASSED" in done.stdout
    assert failed and all("sin" in line for line in failed)


@pytest.mark.slow
def test_check_names_the_sample_that_crashed_and_writes_its_script(sim, tmp_path):
    env = {**sim, "NIGHTRIG_SIM_FAULTS": "segfault:erf"}
    selection = "--ops", "erf", "--dtypes", "float32", "--modes", "eager"
    done = parity("check", "--device", "sim", *selection, "--out", tmp_path, env=env)
    [script] = tmp_path.glob("repro-*.py")
    assert done.returncode == 1 and "killed by SIGSEGV" in done.stderr
    assert f"in erf(float32[20, 20])\nnightrig: reproduce: python {script}" in done.stderr


@pytest.mark.parametrize(
    ("source", "code"),
    [("import absent", 2), ("import pytest\ndef test_it(): pytest.skip()", 3), ("def test_it(): pass", 0)],
    ids=["not collected", "all skipped", "passed"],
)
def test_check_is_green_only_if_something_passed(tmp_path, source, code):
    (tmp_path / "test_it.py").write_text(source)
    script = "import nightrig.parity.cli as s; s.CHECKS = 'test_it.py'; exit(s.run_checks([]))"
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).returncode == code
    )


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (cli.ids, "0, 2-4,2", [0, 2, 3, 4]),
        (cli.size, "1.5 gb", 3 << 29),
        (cli.size, "64KiB", 65536),
        (cli.duration, "5m", 300),
        (cli.duration, "90", 90),
    ],
)
def test_values_as_people_type_them(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    "args",
    [
        *(["replay", "x", "--device-ids", text] for text in ("", "3-1", "0-999", "a")),
        ["replay", "x", "--timeout", "0"],
        ["replay", "x", "--rtol", "nan"],
        ["replay", "x", "--device", "NPU 0"],
        ["record", "--tensors", "500", "--", "true"],
    ],
)
def test_bad_values_are_usage_errors(args):
    with pytest.raises(SystemExit, match="2"):
        cli.run(args)
