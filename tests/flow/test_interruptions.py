"""The orchestrator's own faults: cancels, kills and a store that comes and goes."""

import contextlib
import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from junitparser import JUnitXml

from support.project import finish, outcomes
from support.services import wait_for
from support.suites import WAITS_FOR_GO

COUNTED = """
import os, time, pytest

@pytest.mark.parametrize("n", range(30))
def test_n(n):
    with open(os.environ["NOTES"] + "/ran", "a") as file:
        print(n, os.getpid(), file=file)
    time.sleep(0.02)
"""


@pytest.fixture
def notes(project, tmp_path):
    folder = tmp_path / "notes"
    folder.mkdir()
    (folder / "ran").touch()
    project.settings(mounts=[f"{folder}:{folder}:rw"])
    return folder


def job_processes(notes):
    """The processes of this test's own jobs, known by the folder in their environment."""
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"NOTES={notes}".encode() in file.read_bytes().split(b"\0"):
                found.append(int(file.parent.name))
    return found


def started_and_waiting(project, notes, runtime):
    project.suite("s", WAITS_FOR_GO, env={"NOTES": str(notes), "PAUSE": "600"})
    project.suite("later", "def test_a(): pass")
    project.matrix("s", "later")
    process = project.start("run", "--runtime", runtime, "--out", "out", "--json")
    wait_for(lambda: "waits" in (notes / "ran").read_text() or process.poll() is not None)
    return process


def resumes_without_repeats(project, notes):
    (notes / "go").touch()
    resumed = project.nightrig("run", "--resume", "out", "--json")
    assert (resumed.code, resumed.json["counts"]) == (0, {"passed": 4}), resumed
    assert (notes / "ran").read_text().split() == ["first", "waits", "waits", "last"]
    assert job_processes(notes) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_cancel_leaves_a_partial_report_and_nothing_running(project, notes, runtime, number):
    process = started_and_waiting(project, notes, runtime)
    process.send_signal(number)
    run = finish(process)
    assert (run.code, run.json["verdict"]) == (130, "error"), run
    assert list(outcomes(run.json["jobs"][0]).values()) == ["passed", "not_run", "not_run"]
    assert run.json["jobs"][1]["verdict"] == "error"
    assert JUnitXml.fromfile(str(project.path / "out" / "junit.xml")).errors
    assert job_processes(notes) == []
    resumes_without_repeats(project, notes)


def test_resume_after_sigkill_removes_the_orphan(project, notes, runtime):
    process = started_and_waiting(project, notes, runtime)
    busy = project.nightrig("run", "--resume", "out")
    assert (busy.code, "another nightrig" in busy.err) == (2, True)
    process.kill()
    process.wait()
    assert not (project.path / "out" / "run.json").exists()
    resumes_without_repeats(project, notes)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NIGHTRIG_TEST_CHAOS_ROUNDS", "2"))))
def test_chaos_leaves_each_test_exactly_one_result(project, notes, s3, seed):
    chance = random.Random(seed)
    project.env["NIGHTRIG_RETRY_SECONDS"] = "0.1"
    project.suite("s", COUNTED, env={"NOTES": str(notes)}, shards=chance.choice([1, 2]))
    project.matrix("s")
    store = f"s3://{s3.bucket}/chaos{seed}"

    def start():
        begun = (project.path / "out" / "plan.json").exists()
        how = ("--resume", "out") if begun else ("--out", "out")
        return project.start("run", *how, "--runtime", "local", "--store", store, "--json")

    def ran():
        return [line.split() for line in (notes / "ran").read_text().splitlines()]

    killed_runners = interruptions = 0
    for _ in range(3):
        process, before = start(), len(ran())
        if chance.random() < 0.3:
            time.sleep(chance.uniform(0, 1.5))
        else:
            goal = before + chance.randint(1, 20)
            wait_for(lambda: len(ran()) >= goal or process.poll() is not None)  # noqa: B023
            time.sleep(chance.uniform(0, 0.3))
        victims = chance.sample(["runner", "orchestrator", "store"], chance.randint(1, 3))
        if "runner" in victims and ran() and int(ran()[-1][1]) in job_processes(notes):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(ran()[-1][1]), signal.SIGKILL)
                killed_runners += 1
        if "store" in victims:
            s3.kill()
        if "orchestrator" not in victims:
            time.sleep(chance.uniform(0, 0.5))
        process.send_signal(signal.SIGKILL if "orchestrator" in victims else signal.SIGTERM)
        # A signal that comes after the run has ended interrupts nothing.
        interruptions += finish(process).code in (130, -signal.SIGKILL, -signal.SIGTERM)
        s3.start()
    assert interruptions, "every run ended before its interruption"

    run = finish(start())
    assert sorted(test["id"] for test in run.job["tests"]) == sorted(
        f"test_suite.py::test_n[{n}]" for n in range(30)
    )
    counts = Counter(run.json["counts"])
    assert counts["passed"] + counts["crashed"] == 30, run
    assert counts["crashed"] <= killed_runners
    assert run.code in ((1,) if counts["crashed"] else (0, 1) if killed_runners else (0,)), run
    assert json.loads(s3.read(f"chaos{seed}/{run.json['id']}/run.json")) == run.json
    lines = (project.path / "out" / "jobs" / "cpu-none-s" / "events.jsonl").read_text().splitlines()
    results = Counter(e["id"] for e in map(json.loads, lines) if e["event"] == "result")
    assert set(results.values()) == {1}
    assert len(ran()) <= 30 + 3 * 2  # Only a test in flight runs again: one for each shard and interruption.
    assert job_processes(notes) == []
