"""`nightrig repro`, as a user calls it."""

import json
import platform
import shlex
import shutil
import subprocess
import sys

from support.index import wheel
from support.project import Folder, outcomes

TEST = "test_suite.py::test_b"
FAILING = "def test_a(): pass\ndef test_b():\n    secret = 6 * 7\n    assert not secret\n"


def record(project, *suites, code=1, **matrix):
    project.matrix(*suites, **matrix)
    run = project.run("--out", "night")
    assert run.code == code, run
    return run


def repro(project, *words, run="night"):
    return project.nightrig("repro", run, *words, "--json")


def edit_lock(project, job, change):
    file = project.path / "night/jobs" / job / "lock.json"
    lock = json.loads(file.read_text())
    change(lock)
    file.write_text(json.dumps(lock))


def installed(folder):
    (file,) = folder.glob("jobs/*/events.jsonl")
    events = map(json.loads, file.read_text().splitlines())
    return next(event["packages"] for event in events if event["event"] == "facts")


def remove_own_images(engine, cache):
    """These layers hold a wheel that no other test has. Those below them are shared."""
    for kind in ("suite", "torch", "dependencies"):
        (folder,) = (cache / "images").glob(f"{kind}-*")
        engine.images.remove(f"nightrig:{folder.name}", noprune=True)


def test_the_printed_command_needs_only_the_store(
    project, index, s3, engine, base_image, tmp_path, wheelhouse
):
    index.add_folder(wheelhouse)
    index.add(wheel("helper", "1.0", code=f"# {tmp_path}"))
    index.add_nightly(20261201, code=f"ANSWER = 41  # {tmp_path}")
    project.in_containers(base_image)
    project.settings(wheelhouses=[], keep_wheels=True)
    code = "import helper, torch\ndef test_a(): pass\ndef test_b(): assert torch.ANSWER == 42\n"
    project.suite("s", code, install=["helper"])
    project.matrix("s", torch="nightly", indexes=index.indexes)
    cache = tmp_path / "cache"
    project.env["NIGHTRIG_CACHE"] = str(cache)
    run = project.run("--store", f"s3://{s3.bucket}/repro", "--out", "night", runtime="docker")
    assert run.code == 1, run
    (command,) = [line for line in run.err.splitlines() if line.strip().startswith("nightrig repro")]
    packages = installed(project.path / "night")

    remove_own_images(engine, cache)
    shutil.rmtree(project.path)
    shutil.rmtree(cache)
    index.remove("torch")
    index.add_nightly(20261202, code="ANSWER = 42")
    index.add(wheel("helper", "2.0"))

    laptop = Folder(tmp_path / "laptop")
    laptop.settings(network="host")
    laptop.env = project.env
    again = laptop.nightrig(*shlex.split(command)[1:], "--json", "--out", "again")
    assert again.code == 1, again
    assert "building the torch layer" in again.err
    assert again.json["repro"]["same_failure"] and again.json["repro"]["differences"] == []
    assert outcomes(again.job) == {TEST: "failed"}
    assert again.job["facts"]["runtime"] == "docker"
    assert installed(laptop.path / "again") == packages
    assert (packages["helper"], packages["torch"]) == ("1.0", "2.15.0.dev20261201+cpu")
    assert len(s3.keys("repro/history/")) == 1
    remove_own_images(engine, cache)


def test_the_failed_job_of_a_zip_is_found_shown_and_kept_out_of_history(project, tmp_path, refusal):
    project.suite("bad", FAILING, setup=["echo getting ready"])
    project.suite("worse", {"x": ""}, commands={"c": "false"})
    project.settings(store=str(tmp_path / "store"))
    record(project, "bad", "worse")
    archive = shutil.make_archive(tmp_path / "artifact", "zip", project.path / "night")
    shutil.rmtree(project.path / "suites")
    (project.path / "matrix.yaml").unlink()
    project.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine.sock"

    again = repro(project, "--test", TEST, "--out", "again", run=archive)
    assert (again.code, again.job["id"], outcomes(again.job)) == (1, "cpu-none-bad", {TEST: "failed"}), again
    assert json.loads((project.path / "again/run.json").read_text()) == again.json
    assert again.err.index("echo getting ready") < again.err.index("FAILED") < again.err.index("Reproduced")
    assert len(list((tmp_path / "store/history").rglob("*.json"))) == 2

    for words, said in {
        (): "cpu-none-worse  (fail)",
        ("cpu-none-nope",): "has no job 'cpu-none-nope'",
        ("cpu-none-bad", "--test", "test_b"): f"such as\n  {TEST}",
        ("cpu-none-bad", "--device", "npu"): "locked for cpu",
        ("cpu-none-bad", "--out", "night"): "is the recorded run",
        ("cpu-none-bad", "--backend", "."): "has no backend",
    }.items():
        assert said in refusal("repro", "night", *words)


def test_a_checkout_replaces_the_source_and_another_failure_is_told_apart(project):
    project.suite("s", {"b.sh": "echo ValueError: old; false"}, commands={"b": "bash b.sh"})
    record(project, "s")
    project.write("fixed/b.sh", "true")
    fixed = repro(project, "--test", "b", "--source", "fixed")
    assert (fixed.code, fixed.json["repro"]["same_failure"]) == (0, False), fixed
    assert [change["name"] for change in fixed.json["repro"]["differences"]] == ["suite source"]
    assert fixed.err.startswith("Not the same as in the recorded run:\n  suite source ")

    project.write("fixed/b.sh", "echo KeyError: new; false")
    other = repro(project, "--test", "b", "--source", "fixed")
    assert (other.code, other.json["repro"]["same_failure"]) == (1, False), other
    assert "fails differently (" in other.err and "KeyError" in other.json["repro"]["tests"][0]["detail"]


def test_a_whole_job_keeps_its_rules_its_shards_and_the_baseline_of_the_time(project):
    project.suite("s", FAILING, baseline="known.yaml", min_tests=3, shards=2)
    project.write("known.yaml", {"known": [{"reason": "old", "tests": [TEST]}]})
    record(project, "s")
    (project.path / "known.yaml").unlink()
    again = repro(project, "--out", "again")
    assert again.code == 1 and again.json["repro"]["same_failure"], again
    assert again.job["reasons"] == ["only 2 executed, and min_tests is 3"]
    assert [test.get("status") for test in again.job["tests"] if test["id"] == TEST] == ["known"]
    assert (project.path / "again/jobs/cpu-none-s/events.jsonl").read_text().count('"count":2') == 2


def test_repeats_give_a_rate_and_a_last_pass_does_not_hide_a_failure(project, tmp_path):
    tally = tmp_path / "tally"
    dice = f"echo >> {tally}; test $(wc -l < {tally}) -gt 2"
    project.suite("s", {"x": ""}, commands={"dice": dice}, baseline="known.yaml")
    project.write("known.yaml", {"known": [{"tests": ["dice"]}]})
    project.settings(store=str(tmp_path / "store"))
    record(project, "s", code=0)
    again = repro(project, "--test", "dice", "--repeat", "2", "--out", "again")
    assert again.code == 1, again
    assert [(test["same"], test["passed"]) for test in again.json["repro"]["tests"]] == [(1, 1)]
    assert "the same failure in 1 of 2 tries (50%)" in again.err
    judged = project.nightrig("report", "again")
    assert (judged.code, "is a repro" in judged.err) == (2, True), judged
    assert len(list((tmp_path / "store/history").rglob("*.json"))) == 1


def test_a_wheel_that_is_gone_is_named(project, index, tmp_path):
    index.add_nightly(20261201)
    project.suite("s", {"x": ""}, commands={"b": "false"})
    record(project, "s", torch="nightly", indexes=index.indexes)
    index.remove("torch")
    index.add_nightly(20261202)
    project.env["NIGHTRIG_CACHE"] = str(tmp_path / "empty")
    again = repro(project, "--test", "b")
    assert again.code == 3 and not again.json["repro"]["same_failure"], again
    assert "torch-2.15.0.dev20261201+cpu" in again.job["reasons"][0]
    assert "keep_wheels" in again.job["reasons"][0]


def test_a_job_of_another_device_and_architecture_runs_on_this_cpu(project, index):
    ours = platform.machine()
    theirs = "aarch64" if ours == "x86_64" else "x86_64"
    for arch in (ours, theirs):
        tag = f"py3-none-manylinux_2_28_{arch}"
        index.add_nightly(20261201, tag=tag)
        index.add(wheel("native", "1.0", tag=tag), wheel("rare", "1.0" if arch == theirs else "0.9", tag=tag))
    index.add(wheel("vendor", "1.0", tag=f"py3-none-manylinux_2_28_{theirs}"), wheel("cpu-only", "1.0"))
    profile = {"type": "acme", "base_image": "acme/toolkit:1", "activate": ["/acme/env.sh"]}
    host = {"simulated_chips": 1}
    project.write(
        "images/acme.yaml", profile | {"backend": {"package": "vendor", "module": "v"}, "host": host}
    )
    code = """
        import os, pytest, native, rare, cpu_only
        @pytest.mark.parametrize("device", [os.environ["WHERE"]])
        def test_b(device): assert device == "cpu"
    """
    by_device = {"cpu": {"install": ["cpu-only"]}}
    project.suite("s", code, install=["native", "rare"], env={"WHERE": "{{ device }}"}, by_device=by_device)
    project.matrix("s", device="acme", torch="nightly", arch=theirs, indexes=index.indexes)
    planned = project.nightrig("plan", "--out", "night", env={"DOCKER_HOST": "unix:///nonexistent"})
    assert planned.code == 0, planned
    (project.path / "images/acme.yaml").unlink()
    index.add(wheel("native", "2.0"))
    index.add_nightly(20261202)

    refused = repro(project, "--runtime", "local")
    assert refused.code == 3 and theirs in refused.err and "--device cpu" in refused.err, refused
    again = repro(
        project, "--runtime", "local", "--device", "cpu", "--test", f"{TEST}[acme]", "--out", "again"
    )
    assert (again.code, outcomes(again.job)) == (0, {f"{TEST}[cpu]": "passed"}), again
    packages = installed(project.path / "again")
    assert (packages["torch"], packages["native"]) == ("2.15.0.dev20261201+cpu", "1.0")
    differences = {
        each["name"]: (each["before"], each["after"]) for each in again.json["repro"]["differences"]
    }
    assert differences["arch"] == (theirs, ours)
    assert (differences["rare"], differences["vendor"]) == (("1.0", "0.9"), ("1.0", ""))
    assert "native" not in differences


def test_a_shell_and_pdb_are_inside_the_job(project):
    project.suite("s", FAILING, env={"MARK": "inside"})
    record(project, "s")

    def typing(text, *words):
        command = [sys.executable, "-m", "nightrig", "repro", "night", "--test", TEST, *words]
        options = {"cwd": project.path, "env": project.environment(), "capture_output": True, "text": True}
        done = subprocess.run(command, input=text, **options)
        assert done.returncode == 0, done
        return done.stdout

    assert "inside test_suite.py" in typing("echo $MARK *.py\n", "--shell")
    assert "(Pdb) 4200" in typing("p secret * 100\nq\n", "--pdb")
    assert not (project.path / "runs").exists()


def test_a_test_whose_id_holds_a_token_is_found_again_after_the_token_is_renewed(project):
    code = """
        import os, pytest
        @pytest.mark.parametrize("token", [os.environ["HF_TOKEN"], "public"])
        def test_login(token): assert token == "public"
    """
    project.suite("s", code)
    project.env["HF_TOKEN"] = old = "hf_9fK2mQ7xLp04ZrTb81WcYd35NvHs6JgEaUo"
    test = "test_suite.py::test_login[***HF_TOKEN***]"
    run = record(project, "s")
    assert outcomes(run.job) == {test: "failed", "test_suite.py::test_login[public]": "passed"}
    kept = b"".join(file.read_bytes() for file in (project.path / "night").rglob("*") if file.is_file())
    assert not any(old[at : at + 8] in f"{kept}{run.err}" for at in range(len(old) - 7))
    project.env["HF_TOKEN"] = old[::-1]
    again = repro(project, "--test", test)
    assert outcomes(again.job) == {test: "failed"} and again.json["repro"]["same_failure"], again
