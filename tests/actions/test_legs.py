"""Which runner and container each leg asks for, and how long legs may wait."""

import json

import pytest

from nightrig.cli import main
from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.values.plan import Choice


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Returns a function that writes a matrix of npu jobs, for a suite of at most 10 hours."""
    for name in ("GITHUB_OUTPUT", "NIGHTRIG_MAX_LEGS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    for folder in ("pipelines", "images"):
        (tmp_path / folder).mkdir()
    (tmp_path / "pipelines" / "mine.yaml").write_text("pytest: [.]\ntimeout: {job: 10h}\n")

    def write_matrix(**axes):
        grid = {"torch": "nightly", "suite": "mine", "arch": "aarch64", "driver": ">=25.2"} | axes
        (tmp_path / "matrix.yaml").write_text(json.dumps({"matrix": {"npu": grid}}))

    return write_matrix


def plan(capsys):
    assert main(["plan", "--github"]) == 0
    out, err = capsys.readouterr()
    return [(leg["runner"], leg["container"]) for leg in json.loads(out)["include"]], err


def test_a_pod_runner_gets_one_label_and_a_container(write, tmp_path, capsys):
    write(chip="a3", devices=[2, 8])
    assert plan(capsys)[0] == [(["self-hosted", "npu", "ARM64", "driver-ge25.2"], "")] * 2
    host = {"runner_labels": ["linux-aarch64-a3-{{ devices }}"], "runner_container": True}
    (tmp_path / "images" / "npu.yaml").write_text(json.dumps({"extends": "npu", "host": host}))
    image = "quay.io/ascend/cann:9.1.0-a3-ubuntu22.04-py3.11"
    assert plan(capsys)[0] == [(["linux-aarch64-a3-2"], image), (["linux-aarch64-a3-8"], image)]
    (tmp_path / "nightrig.yaml").write_text("base_images: {npu: own/cann}\n")
    assert [container for _, container in plan(capsys)[0]] == ["own/cann"] * 2


def test_a_wait_of_more_than_a_day_is_a_warning_until_legs_are_limited(write, capsys, monkeypatch):
    write(n=[1, 2, 3])
    assert "NIGHTRIG_MAX_LEGS" not in plan(capsys)[1]
    write(n=[1, 2, 3, 4])
    assert "may take 40 hours" in plan(capsys)[1]
    monkeypatch.setenv("NIGHTRIG_MAX_LEGS", "1")
    assert "NIGHTRIG_MAX_LEGS" not in plan(capsys)[1]


def test_the_number_of_chips_can_be_an_axis(write, tmp_path):
    write(devices=[2, 8])
    assert [job.suite.devices for job in find_jobs(Project(tmp_path), Choice())] == [2, 8]
    for wrong in ("0", "0,1"):
        write(devices=wrong)
        with pytest.raises(ConfigError, match=r"matrix\.yaml.*write a number of chips"):
            find_jobs(Project(tmp_path), Choice())
