"""`nightrig run` and `plan`, as a user calls them."""

import json
import shlex
import subprocess
import sys

import jsonschema
import pytest
from junitparser import JUnitXml

from nightrig.report.json_schema import run_schema
from support.project import finish, outcomes
from support.services import wait_for

PASSING = "def test_a(): pass\ndef test_b(): pass\n"
FAILING = "def test_a(): pass\ndef test_b(): assert 6 * 7 == 0\n"


def test_a_run_leaves_the_folder_of_the_contract(project, runtime):
    project.suite("good", PASSING)
    project.suite("bad", FAILING)
    project.matrix("bad", "good")
    run = project.run("--out", "out", "-j", "2", runtime=runtime)
    assert run.code == 1, run
    assert run.json["counts"] == {"passed": 3, "failed": 1}
    assert [(job["id"], job["verdict"]) for job in run.json["jobs"]] == [
        ("cpu-none-bad", "fail"),
        ("cpu-none-good", "pass"),
    ]
    out = project.path / "out"
    assert json.loads((out / "run.json").read_text()) == run.json
    jsonschema.validate(run.json, run_schema())
    assert {"junit.xml", "summary.md", "report.html"} < {file.name for file in out.iterdir()}
    job = out / "jobs" / "cpu-none-bad"
    files = {"lock.json", "history.json", "events.jsonl", "output.log", "junit.xml"}
    assert {file.name for file in job.iterdir()} == files
    junit = JUnitXml.fromfile(str(out / "junit.xml"))
    assert (junit.tests, junit.failures) == (4, 1)
    assert str(project.path) not in (job / "lock.json").read_text()
    assert "nightrig repro " in run.err


def test_an_earlier_run_in_the_folder_is_kept_apart(project):
    project.suite("s", FAILING)
    project.matrix("s")
    first = project.run("--out", "out").json
    project.suite("s", PASSING)
    second = project.run("--out", "out")
    assert (second.code, second.json["counts"]) == (0, {"passed": 2})
    assert json.loads((project.path / "out" / "earlier" / first["id"] / "run.json").read_text()) == first


def test_a_job_that_does_not_resolve_stops_no_other(project):
    project.suite("good", PASSING)
    project.suite("broken", PASSING, install="no-such-package")
    project.matrix("broken", "good")
    run = project.run()
    assert run.code == 2, run
    assert [job["verdict"] for job in run.json["jobs"]] == ["error", "pass"]
    assert "no-such-package" in run.json["jobs"][0]["reasons"][0]


def test_a_source_whose_metadata_does_not_build_is_a_failed_check(project):
    project.suite(
        "s", {"setup.py": "raise SystemExit('no ' + 'compiler')", "test_a.py": PASSING}, install="."
    )
    project.matrix("s")
    run = project.run()
    assert (run.code, outcomes(run.job)) == (1, {"nightrig::install": "failed"}), run
    assert "no compiler" in run.job["tests"][0]["detail"]


def test_a_mistake_that_is_found_while_preparing_exits_2(project, base_image):
    project.in_containers(base_image)
    project.write("images/cpu.yaml", {"extends": "cpu", "package_manager": "none-such", "system": ["git"]})
    project.suite("s", PASSING)
    project.matrix("s")
    run = project.run(runtime="docker")
    assert (run.code, "none-such" in run.job["reasons"][0]) == (2, True), run


def test_a_nightly_with_no_index_is_an_infrastructure_error(project):
    project.suite("s", PASSING)
    project.matrix("s", torch="nightly")
    run = project.run(env={"NIGHTRIG_RETRY_SECONDS": "0.1"})
    assert (run.code, run.job["verdict"], run.job["tests"]) == (3, "error", [])


def test_a_missing_device_is_named_before_any_work(project):
    project.write(
        "images/npu.yaml",
        {"extends": "npu", "host": {"node": str(project.path / "davinci{chip}"), "status": []}},
    )
    project.matrix("smoke", device="npu", torch="nightly")
    run = project.run("--device", "npu")
    assert run.code == 3
    assert "davinci" in run.err
    assert not (project.path / "runs").exists()
    shown = project.nightrig("plan", "--device", "npu", "--show").out
    assert "FROM quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.11" in shown
    assert "/dev/davinci_manager" in shown


def test_plan_lists_and_resolves(project):
    project.suite("s", PASSING)
    project.matrix("s")
    axes = {"device": "cpu", "torch": "none", "suite": "s"}
    assert project.nightrig("plan", "--json").json["jobs"] == [{"id": "cpu-none-s", "axes": axes}]
    assert "pytest" in project.nightrig("plan", "--json", "--resolve").job["packages"]
    wrong = project.nightrig("plan", "--only", "cpu-s")
    assert (wrong.code, wrong.out) == (2, "")
    assert "cpu-none-s" in wrong.err


def test_sources_are_swapped_and_patched_from_the_command_line(project):
    project.suite("s", PASSING)
    project.matrix("s")
    project.write("fork/test_fork.py", "def test_x():\n    assert 1 == 2\n")
    project.write(
        "fix.patch",
        "--- a/test_fork.py\n+++ b/test_fork.py\n"
        "@@ -1,2 +1,2 @@\n def test_x():\n-    assert 1 == 2\n+    assert 2 == 2\n",
    )
    run = project.run("--source", "s=fork", "--patch", "fix.patch", "--store", "store")
    assert outcomes(run.job) == {"test_fork.py::test_x": "passed"}
    assert not (project.path / "store" / "history").exists()


def test_a_missing_bucket_is_found_before_the_work(project, s3):
    project.suite("s", PASSING)
    project.matrix("s")
    run = project.run("--store", "s3://absent/x")
    assert run.code == 3
    assert not (project.path / "runs").exists()


def test_when_the_store_fails_the_printed_command_finishes_the_upload(project, s3, tmp_path):
    gate = tmp_path / "gate"
    waits = f"import os, time\ndef test_a():\n    while not os.path.exists({str(gate)!r}): time.sleep(0.02)\n"
    project.suite("s", waits)
    project.matrix("s")
    words = ("run", "--runtime", "local", "--json", "--out", "out", "--store", f"s3://{s3.bucket}/late")
    process = project.start(*words, env={"NIGHTRIG_RETRY_SECONDS": "0.1"})
    wait_for(lambda: list(project.path.glob("out/jobs/*/attempts/*/out/events.jsonl")))
    s3.kill()
    gate.touch()
    run = finish(process)
    assert (run.code, run.json["counts"], run.json["verdict"]) == (3, {"passed": 1}, "error")
    assert "ERROR  1 of 1 job passed" in run.err
    s3.start()
    command = shlex.split(run.json["notes"][-1].rpartition(": ")[2])
    assert project.nightrig(*command[1:]).code == 0
    stored = json.loads(s3.read(f"late/{run.json['id']}/run.json"))
    assert (stored["verdict"], stored["notes"]) == ("pass", [])
    assert f"late/history/cpu-none-s/{run.json['id']}.json" in s3.keys("late/")


def test_a_short_outage_of_the_store_costs_no_job_its_history_or_upload(project):
    store = project.path / "store"
    project.suite("s", "".join(f"def test_{n}(): pass\n" for n in range(8)))
    project.matrix("s")
    assert project.run("--store", store).code == 0
    project.write("pipelines/away.yaml", {"commands": {"away": f"mv {store} {store}.away; touch {store}"}})
    project.write("pipelines/back.yaml", {"commands": {"back": f"rm {store}; mv {store}.away {store}"}})
    project.suite("s", PASSING)
    project.matrix("away", "s", "back")
    run = project.run("--store", store, "-j", "1")
    assert [job["verdict"] for job in run.json["jobs"]] == ["pass", "fail", "pass"], run
    assert len(list(store.glob(f"{run.json['id']}/jobs/*/events.jsonl"))) == 3
    assert json.loads((store / run.json["id"] / "run.json").read_text()) == run.json


def test_when_the_reports_cannot_be_written_the_message_says_how_to_go_on(project):
    obstacle = project.path / "out" / "junit.xml"
    project.suite("s", f"import os\ndef test_a(): os.mkdir({str(obstacle)!r})")
    project.matrix("s")
    run = project.run("--out", "out")
    assert run.code == 3, run
    obstacle.rmdir()
    resumed = project.nightrig(*shlex.split(run.err.rpartition(": nightrig ")[2]), "--json")
    assert (resumed.code, resumed.json["counts"]) == (0, {"passed": 1}), resumed


def test_secrets_reach_the_job_and_nothing_else(project, runtime, s3):
    secret = "s3cr3t-" + "0ddba11" * 3
    project.settings(secrets=["DEPLOY_KEY"], forward=["*"])
    project.suite(
        "s",
        """
        import ctypes, os

        def test_sees_only_what_it_was_given():
            assert len(os.environ["DEPLOY_KEY"]) == 28
            assert not [name for name in os.environ if name.startswith("AWS_")]

        def test_leaks():
            print(os.environ["DEPLOY_KEY"])
            open(os.environ["NIGHTRIG_ARTIFACTS"] + "/note.txt", "w").write(os.environ["DEPLOY_KEY"])
            raise ValueError(os.environ["DEPLOY_KEY"])

        def test_crashes():
            os.write(2, os.environ["DEPLOY_KEY"].encode())
            ctypes.string_at(0)
        """,
    )
    project.matrix("s")
    run = project.run(
        "--out", "out", "--store", f"s3://{s3.bucket}/trust", runtime=runtime, env={"DEPLOY_KEY": secret}
    )
    assert list(outcomes(run.job).values()) == ["passed", "failed", "crashed"], run
    assert "***" in run.job["tests"][1]["message"]
    files = [file for file in (project.path / "out").rglob("*") if file.is_file()]
    assert "note.txt" in {file.name for file in files}
    assert [file for file in files if secret.encode() in file.read_bytes() or file.suffix == ".zst"] == []
    assert secret not in run.out + run.err


def test_a_huge_log_costs_bounded_memory_and_keeps_both_ends(project):
    loud = """
        import os

        def test_loud():
            os.write(1, b"the " + b"head\\n")
            for _ in range(200):
                os.write(1, (b"x" * 1023 + b"\\n") * 1024)
            os.write(1, b"the " + b"tail\\n")
            assert False
        """
    project.suite("s", loud)
    project.matrix("s")
    peak = "import sys; from nightrig.cli import main; main(sys.argv[1:]);"
    peak += "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    words = ["run", "--runtime", "local", "--out", "out"]
    done = subprocess.run(
        [sys.executable, "-c", peak, *words],
        cwd=project.path,
        env=project.environment(),
        capture_output=True,
        text=True,
    )
    assert int(done.stdout.split()[-1]) < 150 * 1024
    for name in ("run.json", "junit.xml"):
        text = (project.path / "out" / name).read_text()
        assert len(text) < 1 << 20
        assert "the head" in text
        assert "the tail" in text


def test_clean_removes_old_runs_only(project, tmp_path):
    project.env["NIGHTRIG_CACHE"] = str(tmp_path / "cache")
    project.env["DOCKER_HOST"] = f"unix://{tmp_path}/none.sock"
    project.suite("s", PASSING)
    project.matrix("s")
    run = project.path / "runs" / project.run().json["id"]
    project.write("runs/notes/todo.txt", "mine")
    assert project.nightrig("clean").code == 0
    assert run.exists()
    assert project.nightrig("clean", "--older-than", "0").code == 0
    assert [folder.name for folder in (project.path / "runs").iterdir()] == ["notes"]
    assert not list((tmp_path / "cache").rglob("pyvenv.cfg"))
    assert project.run().code == 0


@pytest.mark.parametrize(
    "words", [["--shard", "0/2"], ["-j", "0"], ["--resume", "nowhere"], ["--store", "http://x"]]
)
def test_bad_usage_exits_2_without_a_traceback(project, words):
    project.matrix("smoke")
    run = project.run(*words)
    assert run.code == 2
    assert "Traceback" not in run.err
