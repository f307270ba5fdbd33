"""The device path, on the simulated accelerator and real torch."""

import json

import pytest

from support.project import Folder, outcomes

OPERATORS = """
import os, pathlib, torch

DEVICE = os.environ["DEVICE"]
X = torch.linspace(0.1, 2, 16)

def check(operator):
    torch.testing.assert_close(operator(X.to(DEVICE)).cpu(), operator(X))

def test_exp(): check(torch.exp)

def test_log(): check(torch.log)

def test_sometimes():
    coin = pathlib.Path(os.environ["COIN"])
    if coin.exists():
        coin.unlink()
        raise TimeoutError("the coin came up tails")
"""


@pytest.fixture
def project(tmp_path, wheelhouse, torch_wheelhouse):
    return Folder(tmp_path / "project", wheelhouse, torch_wheelhouse)


def test_three_nights_show_the_regression_the_fix_and_the_flake(project, tmp_path):
    coin = tmp_path / "coin"
    env = {"DEVICE": "{{ device }}", "COIN": str(coin)}
    project.suite("ops", OPERATORS, env=env, install="numpy", retries=1, baseline="known.yaml")
    project.matrix("ops", device="sim", torch="2.13.0")
    project.write(
        "known.yaml", {"format": 1, "known": [{"tests": "test_suite.py::test_log", "reason": "no kernel"}]}
    )

    def night(faults):
        project.write("images/sim.yaml", {"extends": "sim", "axes": {"faults": faults}})
        run = project.run("--store", "store")
        news = {t["id"].split("::")[1]: t["status"] for t in run.job["tests"] if t.get("status")}
        return run, news

    first, news = night("missing:log")
    assert (first.code, news) == (0, {"test_log": "known"}), first
    assert (first.job["simulated"], first.job["facts"]["chips"].isdecimal()) == (True, True)

    coin.touch()
    second, news = night("scale:exp")
    assert (second.code, news) == (1, {"test_exp": "new", "test_log": "fixed", "test_sometimes": "flaky"}), (
        second
    )
    (group,) = second.job["groups"]
    assert (group["category"], group["control"]) == ("numerics", "only on the device")
    folder = project.path / "store" / second.json["id"]
    for text in (second.err, (folder / "summary.md").read_text().replace("\\", "")):
        assert all(word in text for word in ("test_exp", "test_log", "test_sometimes", "simulated"))

    third, news = night("scale:exp")
    assert (third.code, news) == (1, {"test_exp": "new", "test_log": "fixed"}), third
    assert third.job["tests"][0]["since"] == second.json["id"]


def test_a_poisoned_chip_costs_one_test_and_a_plain_bug_fails_on_cpu_too(project):
    tests = OPERATORS + "\ndef test_wrong_everywhere():\n    open('/no/such/fixture')\n"
    project.suite("ops", tests, env={"DEVICE": "{{ device }}", "COIN": "none"}, install="numpy")
    project.matrix("ops", device="sim", torch="2.13.0", faults="poison:exp")
    run = project.run()
    assert list(outcomes(run.job).values()) == ["failed", "passed", "passed", "failed"], run
    assert {group["category"]: group["control"] for group in run.job["groups"]}[
        "environment"
    ] == "fails on CPU too"


def test_shards_get_their_own_chips_and_a_suite_that_ignores_the_device_is_caught(project):
    project.suite("idle", "def test_a(): pass\ndef test_b(): pass\n", install="numpy", shards="auto")
    project.matrix("idle", device="sim", torch="2.13.0")
    run = project.run("--device-ids", "3,5", "--out", "out")
    assert (run.code, run.json["counts"]) == (1, {"passed": 2}), run
    assert "never touched the sim device" in run.job["reasons"][0]
    lines = (project.path / "out" / "jobs" / run.job["id"] / "events.jsonl").read_text().splitlines()
    assert {e["facts"]["chips"] for e in map(json.loads, lines) if e["event"] == "begin"} <= {"3", "5"}
    assert sum(json.loads(line)["event"] == "begin" for line in lines) == 2


def test_a_backend_that_does_not_build_is_a_failed_test_with_its_log(project):
    project.write(
        "fork/pyproject.toml",
        '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n',
    )
    project.write("fork/setup.py", "raise SystemExit('aten/foo.h: ' + 'No such file')")
    project.matrix("smoke", device="sim", torch="2.13.0")
    run = project.run("--backend", "fork")
    assert (run.code, outcomes(run.job)) == (1, {"nightrig::backend-build": "failed"}), run
    assert "aten/foo.h: No such file" in run.job["tests"][0]["detail"]
