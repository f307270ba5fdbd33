"""What released versions wrote still opens whole. Never edit the folders here: add one for a new format."""

import json
import shutil
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from nightrig.cli import main
from nightrig.errors import ConfigError
from nightrig.parity.recording.formats import read_recording
from nightrig.values.base import FORMAT, decode
from nightrig.values.lock import Lock
from nightrig.values.result import RunResult
from support.project import Folder, outcomes
from support.stored_nights import serving

HERE = Path(__file__).parent
VERSIONS = [str(version) for version in range(1, FORMAT + 1)]


@pytest.fixture(params=VERSIONS)
def stored(request, tmp_path):
    return shutil.copytree(HERE / request.param, tmp_path / "project")


def test_a_run_is_judged_as_it_was(stored):
    (file,) = stored.glob("store/*/run.json")
    recorded = json.loads(file.read_text())
    assert decode(file.read_bytes(), RunResult, file).counts == recorded["counts"]
    again = Folder(stored).nightrig("report", file.parent, "--out", "again", "--json")
    assert again.code == 1, again
    assert outcomes(again.job) == outcomes(recorded["jobs"][0])
    assert [test.get("status") for test in again.job["tests"]].count("known") == 1


def test_configuration_history_and_baselines_open(stored):
    project = Folder(stored)
    assert project.nightrig("plan", "--json").job["id"] == "cpu-none-sample"
    (run,) = stored.glob("store/2*")
    assert (
        run.name
        in project.nightrig("history", "--store", "store", "--test", "test_sample.py::test_fails").out
    )
    assert project.nightrig("baseline", "check", run).code == 0


def test_the_later_commands_take_a_run_and_keep_its_verdict(stored, monkeypatch, capsys):
    def nightrig(*words):
        return main([*words, "--store", "store"]), capsys.readouterr().out

    monkeypatch.chdir(stored)
    (run,) = stored.glob("store/2*")
    code, nights = nightrig("history", "--json")
    assert (code, [night["verdict"] for night in json.loads(nights)["jobs"][0]["nights"]]) == (0, ["fail"])
    assert nightrig("history", "--stale", "36500d")[0] == 0
    assert nightrig("name", "latest", "first")[0] == nightrig("clean", "--older-than", "1s")[0] == 0
    with serving("store") as url:
        assert (
            json.loads(build_opener(ProxyHandler({})).open(url + "latest.json").read())["overall"] == "fail"
        )
    assert nightrig("report", "first", "--out", "again")[0] == 1
    assert nightrig("diff", "latest", "again")[0] == 0
    assert nightrig("baseline", "update", run.name)[0] == 0
    known = (stored / "known.yaml").read_text()
    assert all(text in known for text in ("test_fails", "test_exits", "test_known", "no kernel yet"))


def test_a_recording_opens(stored):
    assert len(read_recording(stored / "recording").calls) == 3


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(ConfigError, match=f"has format {FORMAT + 1}.*upgrade"):
        decode(b'{"format": %d}' % (FORMAT + 1), Lock, "lock.json")
