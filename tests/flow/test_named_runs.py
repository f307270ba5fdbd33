"""`latest` and names, on runs that are written by hand."""

from datetime import UTC, datetime, timedelta

import pytest

from nightrig.errors import ConfigError
from nightrig.flow.cleaning import remove_runs
from nightrig.flow.named_runs import give_name, locate, names, open_run
from nightrig.store import open_store
from nightrig.values import result
from nightrig.values.base import encode
from nightrig.values.host import S3, Host
from nightrig.values.plan import Choice, Plan, Planned
from nightrig.values.result import JobResult, RunResult


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "folder":
        return open_store(str(tmp_path / "store"), S3())
    return open_store(f"s3://{request.getfixturevalue('s3').bucket}/{tmp_path.name}", S3())


def add_run(store, number, device="cpu", days=0, ended=True, cancelled=False, job=None, **plan):
    id, axes = f"202606{number:02}-020000-ab12", {"device": device, "suite": "smoke"}
    started = (datetime.now(UTC) - timedelta(days=days)).isoformat()
    store.put(f"{id}/plan.json", encode(Plan(id=id, started=started, jobs=(Planned(device, axes),), **plan)))
    if ended:
        jobs = (JobResult(device, axes, "fail", **(job or {})),)
        run = RunResult(id=id, verdict="fail", counts={}, cancelled=cancelled, jobs=jobs)
        store.put(f"{id}/run.json", encode(run))
    return store.at(id).url


def test_latest_is_the_newest_complete_night_even_if_it_is_red(store):
    add_run(store, 1)
    night = add_run(store, 2, days=5)
    add_run(store, 3, choice=Choice(backend="@fix"))
    add_run(store, 4, choice=Choice(suites=("smoke",)))
    add_run(store, 5, choice=Choice(only=("cpu",)))
    add_run(store, 6, part="1of2")
    add_run(store, 7, rerun_disabled=True)
    add_run(store, 8, job={"partial": True})
    add_run(store, 9, job={"interrupted": True})
    add_run(store, 10, job={"reproducible": False})
    add_run(store, 11, ended=False)
    add_run(store, 12, cancelled=True)
    store.put("20260613-020000-ab12/plan.json", b"{")
    said = []
    assert locate("latest", Host(), store.url, said.append) == night
    assert "20260612-020000-ab12 is not complete: it was cancelled" in said[0]
    assert said[1] == "the run 20260602-020000-ab12 is old: it began 5 days ago"
    assert locate(f"{store.url}/latest", Host(), "", said.append) == night


def test_a_night_that_gave_up_before_some_tests_is_not_the_latest(store):
    night = add_run(store, 1)
    add_run(store, 2, job={"tests": (result.TestResult("t", "not_run", "max_crashes", status="new"),)})
    assert locate("latest", Host(), store.url, print) == night


def test_latest_has_the_selected_jobs(store):
    npu, cpu = add_run(store, 1, "npu"), add_run(store, 2, "cpu")
    host, said = Host(store=store.url), []
    assert locate("latest", host, "", said.append) == cpu
    assert locate("latest", host, "", said.append, Choice(devices=("npu",))) == npu
    assert not any("old" in line for line in said)
    with pytest.raises(ConfigError, match="no complete night of the selected jobs"):
        locate("latest", host, "", said.append, Choice(devices=("xpu",)))


def test_a_name_keeps_its_run_until_it_is_moved(store):
    first, second = add_run(store, 1), add_run(store, 2)
    host = Host(store=store.url)

    def opened(text):
        return open_run(text, host, "", print)

    give_name(store, opened("20260601-020000-ab12"), "v2.1.0", move=False)
    with pytest.raises(ConfigError, match="--force"):
        give_name(store, opened("latest"), "v2.1.0", move=False)
    assert opened("v2.1.0").url == opened(f"{store.url}/v2.1.0").url == first
    give_name(store, opened("latest"), "v2.1.0", move=True)
    assert (opened("v2.1.0").url, names(store)) == (second, {"v2.1.0": "20260602-020000-ab12"})
    with pytest.raises(ConfigError, match=r"did you mean 'v2\.1\.0'"):
        opened("v2.1")
    for name in ("latest", "../up", "", "20260601-020000-ab12"):
        with pytest.raises(ConfigError, match="cannot be a name"):
            give_name(store, opened("latest"), name, move=False)


def test_without_a_store_the_runs_folder_is_used_and_clean_keeps_named_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = open_store("runs", S3())
    add_run(runs, 1)
    newest = add_run(runs, 2)
    give_name(runs, open_run("latest", Host(), "", print), "release", move=False)
    remove_runs(tmp_path / "runs", -60, print)
    assert runs.folders() == ["20260602-020000-ab12", "names"]
    assert locate("release", Host(), "", print) == newest
    (tmp_path / "release").mkdir()
    assert locate("release", Host(), "", print) == "release"
