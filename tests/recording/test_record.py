import json
import os
import signal
import subprocess
import sys
import textwrap
import venv
from pathlib import Path

import pytest
import torch

from nightrig.parity.recording.formats import read_recording
from nightrig.parity.recording.rebuild import rebuild
from support.recordings import PARITY, environment, parity

PROGRAM = """
    import importlib.util, multiprocessing, os, subprocess, sys, threading
    import torch
    from torch.testing._internal.two_tensor import TwoTensor

    assert importlib.util.find_spec("nightrig") is None and os.environ["SITE_RAN"]
    torch.manual_seed(0)
    print(torch.rand(1000).sum().item(), torch.rand(()).item())
    x = torch.arange(400.0).reshape(20, 20)
    thread = threading.Thread(target=lambda: x.sin())
    thread.start(), thread.join()
    fork = multiprocessing.get_context("fork").Process(target=lambda: (x.cos(), x.tan()))
    fork.start(), fork.join()
    x.tan()
    subprocess.run([sys.executable, "-c", "import torch; torch.ones(3).erf()"], check=True)
    x.t()[2:].exp()
    x[0].expand(10, 20).neg()
    TwoTensor(x, x).sqrt()
    torch.complex(x, -x).conj().resolve_conj().angle()
    x.to_sparse().sum()
    for step in range(20):
        x.mul(step / 7)
    torch.ones(1000, 1000).log()
    torch.ones(3, requires_grad=True).tanh().sum().backward()
    torch.ones(3, device="meta").ceil()
    torch.compile(lambda x: x.cosh(), fullgraph=True)(x)
    x.floor()
    sys.stdout.flush()
    os.kill(os.getpid(), 9)
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A program that ends with SIGKILL, in an interpreter that has torch and no nightrig."""
    folder = tmp_path_factory.mktemp("killed")
    venv.create(folder / "venv", symlinks=True)
    site = next(folder.glob("venv/lib/*/site-packages"))
    for package in Path(torch.__file__).parents[1].iterdir():
        if "nightrig" not in package.name and package.suffix != ".pth" and package.stem != "sitecustomize":
            (site / package.name).symlink_to(package)
    (site / "sitecustomize.py").write_text("import os; os.environ['SITE_RAN'] = '1'")
    (folder / "program.py").write_text(textwrap.dedent(PROGRAM))
    program = folder / "venv" / "bin" / "python", folder / "program.py"
    done = parity(
        "record", "--out", folder / "out", "--tensors", "64K", "--", *program, env={"PYTHONPATH": ""}
    )
    assert "killed by SIGKILL" in done.stderr, done.stderr
    return done, folder / "out", read_recording(folder / "out").calls


def named(calls, packet):
    return [call for call in calls if call.op.split(".")[1] == packet]


def test_a_killed_program_leaves_its_recording_up_to_the_last_call(killed):
    done, _, calls = killed
    assert done.returncode == 1
    assert named(calls, "floor")[0].where == "program.py:27"


def test_recording_changes_neither_results_nor_random_numbers(killed):
    torch.manual_seed(0)
    assert killed[0].stdout == f"{torch.rand(1000).sum().item()} {torch.rand(()).item()}\n"


@pytest.mark.parametrize("packet", ["sin", "cos", "tan", "erf", "sqrt", "cosh"])
def test_threads_children_subclasses_and_compiled_code_are_recorded_once(killed, packet):
    assert len(named(killed[2], packet)) == 1


def test_calls_on_the_meta_device_are_left_out(killed):
    assert not named(killed[2], "ceil")


def test_backward_calls_name_their_autograd_node(killed):
    (call,) = named(killed[2], "tanh_backward")
    assert (call.phase, call.where) == ("backward", "TanhBackward0")


def test_a_float_that_changes_at_every_step_does_not_fill_the_recording(killed):
    assert [call.args[1] for call in named(killed[2], "mul")] == [0, 1 / 7, 2 / 7, 3 / 7]


def test_real_tensors_come_back_with_their_values_and_layout(killed):
    x = torch.arange(400.0).reshape(20, 20)
    for packet, original in (
        ("exp", x.t()[2:]),
        ("neg", x[0].expand(10, 20)),
        ("angle", torch.complex(x, x)),
    ):
        (tensor,) = rebuild(named(killed[2], packet)[0], mixed=False).args
        assert torch.equal(tensor, original)
        assert (tensor.stride(), tensor.storage_offset()) == (original.stride(), original.storage_offset())


def test_tensors_past_the_budget_become_statistics(killed):
    done, folder, calls = killed
    assert named(calls, "log")[0].args[0].extremes == (1, 1)
    kept = sum(path.stat().st_size for path in (folder / "tensors").iterdir() if path.name != "used")
    assert 0 < kept == int((folder / "tensors" / "used").read_text()) <= 64 << 10
    assert "kept as statistics" in done.stderr


def test_a_sparse_argument_is_listed_and_not_compared(killed, examine):
    results = [examine(call) for call in named(killed[2], "sum")]
    assert [each.status for each in results if "sparse" in each.message] == ["not comparable"]


def test_statistics_mode_writes_no_tensor(training):
    assert {path.suffix for path in training.iterdir()} == {".json", ".jsonl"}
    assert json.loads((training / "recording.json").read_text()) == {"format": 1}
    assert not any(call.op.startswith("profiler") for call in read_recording(training).calls)


def test_a_program_that_records_nothing_is_not_a_success(tmp_path):
    done = parity("record", "--out", tmp_path, "--", sys.executable, "-c", "pass")
    assert (done.returncode, "no operator was recorded" in done.stderr) == (3, True)


def test_an_earlier_recording_is_never_overwritten(training):
    done = parity("record", "--out", training, "--", sys.executable, "-c", "pass")
    assert (done.returncode, "not an empty folder" in done.stderr) == (2, True)


@pytest.mark.parametrize("command", [[], ["train.py"]])
def test_a_command_that_cannot_run_leaves_no_folder(tmp_path, command):
    assert parity("record", "--out", tmp_path / "out", "--", *command).returncode == 2
    assert not (tmp_path / "out").exists()


def test_sigterm_reaches_the_program(tmp_path):
    program = [
        sys.executable,
        "-c",
        "import os, time; time.sleep(0.3); print(os.getpid(), flush=True); time.sleep(99)",
    ]
    command = [*PARITY, "record", "--out", tmp_path, "--", *program]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as recorder:
        pid = int(recorder.stdout.readline())
        recorder.send_signal(signal.SIGTERM)
    assert recorder.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
