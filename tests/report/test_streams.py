import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

from nightrig.report import commands, github, progress
from nightrig.report.terminal import print_summary
from nightrig.report.text import plain
from nightrig.values.events import Begin, Check, Collected, Result, Start
from nightrig.values.result import Group, TestResult
from support.example_runs import HOSTILE, job_of, night, run_of, saturated
from support.services import wait_for


@pytest.fixture(autouse=True)
def outside_actions(monkeypatch):
    for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)


def issued(output):
    """Everything that GitHub's runner could take for a command."""
    return re.findall(r"^\s*::([^\s:]*)", output, re.MULTILINE) + re.findall(r"##\[", output)


def wall(size):
    tests = [TestResult(f"a.py::t{n}", "failed", "boom", status="new") for n in range(size)]
    return job_of("wall", tests, groups=tuple(Group("unknown", (test.id,), new=1) for test in tests))


def test_the_summary_tells_the_night_in_order(capsys):
    print_summary(night(), Path("out"))
    output = capsys.readouterr().out
    parts = [
        "sim-nightly-ops (simulated): 2 new failures",
        "dev20260104 -> 2.14.0.dev20260105",
        "only on the device",
        f"nightrig repro {night().location} sim-nightly-ops "
        "--test 'test_ops.py::TestNorm::test_layer_norm[a b]'\n",
        "#0 conv_kernel",
        f"nightrig debug {night().location} 1-001\n",
        "never reported",
        "FFT is not written yet",
        "test_mended",
        "test_race",
        "test_gone",
        "3.1x",
        "FAIL  1 of 3 jobs passed",
        "out/report.html",
    ]
    places = [output.index(part) for part in parts]
    assert places == sorted(places)


def test_a_wall_of_red_stays_short_and_hides_no_other_job(capsys):
    print_summary(run_of(wall(5000), night().jobs[-1]), Path("out"), stderr=True)
    output, errors = capsys.readouterr()
    assert not output
    assert len(errors.splitlines()) < 200
    assert "nightrig repro out sim-nightly-ops --test test_ops.py::test_conv" in errors


def test_tests_that_a_cancel_kept_from_running_are_not_new_failures(capsys):
    job = job_of("a", [TestResult("a.py::t", "not_run", "")], verdict="error", interrupted=True)
    print_summary(run_of(job, cancelled=True), Path("out"))
    assert "CANCELLED  0 of 1 job passed; 1 not run\n" in capsys.readouterr().out


@pytest.mark.parametrize("test", [text for text in HOSTILE if "\0" not in text])
def test_a_pasted_command_carries_the_exact_id(test):
    line = plain(commands.repro(run_of(location="my runs/1"), job_of("job", []), test))
    script = f"""nightrig() {{ printf '%s\\0' "$@"; }}; {line}"""
    words = subprocess.check_output(["bash", "-c", script]).decode().split("\0")[:-1]
    assert words == [
        "repro",
        "my runs/1",
        "job",
        *([f"--test={test}"] if test[0] == "-" else ["--test", test]),
    ]


def test_commands_for_checks_foreign_jobs_and_repeated_crash_names():
    job = night().jobs[-1]
    run = run_of(job, job_of("twin", [], crashes=job.crashes), location="r")
    assert commands.repro(run, job, "nightrig::import") == "nightrig repro r sim-nightly-ops"
    assert commands.repro(run, job_of("other", [], reproducible=False), "t") == ""
    assert commands.debug(run, job, job.crashes[0]) == "nightrig debug r 1-001 --job sim-nightly-ops"


@pytest.mark.parametrize("text", HOSTILE)
def test_job_text_issues_no_command(text, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    run = saturated(text)
    (tmp_path / "log").write_text(text)
    with progress.display(["job"]) as shown:
        shown.say(text)
        shown.step("job", text)
        shown.event("job", Result(text, "failed", message=text))
        shown.event("job", Check(text, text))
        shown.finish(run.jobs[0], tmp_path / "log")
    github.announce(run)
    print_summary(run, tmp_path, stderr=True)
    output = capsys.readouterr().err
    token = re.search("::stop-commands::([0-9a-f]{32})", output)[1]
    assert issued(output) == [
        "group",
        "stop-commands",
        token,
        "endgroup",
        "error",
        "error",
        "warning",
        "warning",
    ]
    assert output.replace("\n", "").isprintable()


def test_annotations_and_step_summary_keep_to_the_limits(capsys, monkeypatch, tmp_path):
    run = run_of(wall(100), night().jobs[-1])
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    (tmp_path / "summary").write_text("x" * 990_000)
    github.announce(run)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    github.announce(run)
    output = capsys.readouterr().err
    assert issued(output).count("error") == 10
    assert "test_conv" in output
    assert 991_000 < (tmp_path / "summary").stat().st_size <= 1_000_000


def test_a_huge_log_keeps_its_head_and_tail(tmp_path):
    (tmp_path / "log").write_bytes(b"first\xff\n" + b"noise\n" * 1_000_000 + b"last")
    folded = github.folded_log(wall(1), tmp_path / "log")
    assert "first" in folded and "\nlast\n" in folded and len(folded) < 300_000


def test_progress_in_a_pipe_is_bounded_and_has_a_heartbeat(monkeypatch):
    monkeypatch.setattr(progress, "HEARTBEAT", 0.02)
    tests = tuple(f"t{n}" for n in range(600))
    with contextlib.redirect_stderr(io.StringIO()) as errors, progress.display(["job"]) as shown:
        shown.event("job", Collected(tests, 600, ""))
        for test in tests[:500]:
            shown.event("job", Result(test, "failed"))
        shown.event("job", Result("t0", "passed"))
        shown.event("job", Begin(attempt="2", purpose="control"))
        shown.event("job", Result("t1", "passed"))
        shown.event("job", Start("t500"))
        wait_for(lambda: "500/600, 499 failing; t500" in errors.getvalue())
    assert errors.getvalue().count("FAILED") == 20


@pytest.mark.parametrize("colour", [True, False])
def test_progress_on_a_terminal(monkeypatch, colour):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "" if colour else "1")
    with progress.display(["job", "later"]) as shown:
        shown.event("job", Collected(("a", "b"), 2, ""))
        shown.event("job", Result("a", "failed", message="[bold]boom"))
    for part in ("FAILED a - [bold]boom", "1/2, 1 failing", "1 job waiting"):
        assert part in terminal.getvalue()
    assert ("\x1b[31m" in terminal.getvalue()) == colour


def test_a_failed_check_does_not_repeat_the_log_lines_of_its_message(tmp_path, capsys):
    check = TestResult("nightrig::install", "failed", "uv failed:\nno wheel", detail="resolving\nno wheel")
    print_summary(run_of(job_of("job", [check])), tmp_path)
    shown = capsys.readouterr().out
    assert shown.count("no wheel") == 1 and "| resolving" in shown
