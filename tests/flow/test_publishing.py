"""What `report` judges by and where it publishes, on run folders that are written without running a job."""

import datetime
import itertools
import json
import shutil
import weakref
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from nightrig.config.project import Project
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow import judging, planning
from nightrig.flow.report import report
from nightrig.flow.run import run as run_command
from nightrig.flow.run_folder import RunFolder
from nightrig.flow.run_setup import RunRequest, open_request
from nightrig.flow.stores import remember_store
from nightrig.judge.history import join_tries
from nightrig.store.folder import FolderStore
from nightrig.store.records import read_history
from nightrig.values.attempt import Shard
from nightrig.values.base import encode
from nightrig.values.device import Device
from nightrig.values.events import Begin, Collected, End, Exit, Result, event_line
from nightrig.values.history import HistorySummary, Record
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan, Planned
from nightrig.values.suite import Suite

RUN = "20261225-020000-aaaaaa"
AXES = {"device": "cpu", "torch": "none", "suite": "s"}
SETTINGS = AXES | {"python": "3.11", "arch": "x86_64"}
LAST_NIGHT = Record(run="20261224-020000-aaaaaa", job="a", verdict="pass", complete=True)
TWENTY_EXPECTED = HistorySummary(previous=LAST_NIGHT, expected=20)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NIGHTRIG_CACHE", str(tmp_path / "cache"))


def write_run(name, outcome="passed", *, jobs="a", shard=0, history=None, settings=None, **plan):
    """Writes a run whose jobs each have one test for each of two shards. `shard` chooses one of them."""
    folder, path = RunFolder(Path(name)), (Shard(shard, 2),) if shard else ()
    planned = tuple(Planned(job, AXES, history="local") for job in jobs)
    part = {"shard": path[0], "part": f"{shard}of2"} if shard else {}
    folder.write_plan(Plan(**{"id": RUN, "started": "2026-12-25", "jobs": planned, **part, **plan}))
    tests = (f"t.py::{shard}",) if shard else ("t.py::1", "t.py::2")
    for job in jobs:
        lock = Lock(
            job=job,
            axes=AXES,
            settings=SETTINGS | (settings or {}),
            suite=Suite(pytest=()),
            device=Device(type="cpu"),
        )
        begin = Begin(attempt=f"{shard}-1", shards=path, fingerprint=lock.fingerprint())
        events = [begin, Collected(tests, 2, ""), *(Result(test, outcome) for test in tests), End(), Exit()]
        folder.job(job).write_lock(lock)
        folder.store.put(f"jobs/{job}/history.json", encode(history or HistorySummary()))
        folder.store.put(f"jobs/{job}/events.jsonl", b"".join(map(event_line, events)))
    return folder


def reported(*paths, store="", out="merged"):
    run, _, code = report(Project(Path()), paths, "", Path(out) if out else None, store, print)
    return run, code


def stored(pattern):
    return sorted(str(path.relative_to("store")) for path in Path("store").glob(pattern))


def test_history_travels_with_a_folder_a_zip_and_shards():
    write_run("whole", history=TWENTY_EXPECTED)
    shutil.make_archive("whole", "zip", "whole")
    write_run("parts/1", shard=1)
    write_run("parts/2", shard=2, history=TWENTY_EXPECTED)
    for path in ("whole", "whole.zip", "parts"):
        for store in ("", f"empty-store-{path[-1]}"):
            run, code = reported(path, store=store)
            assert (code, run.jobs[0].reasons[0][:12]) == (1, "a sharp drop"), path


def test_a_run_of_the_first_release_keeps_the_history_that_its_result_shows():
    folder = write_run("run", history=TWENTY_EXPECTED)
    reported("run", out="")
    (folder.path / "jobs/a/history.json").unlink()
    folder.write_plan(replace(folder.plan(), jobs=(Planned("a", AXES),)))
    assert [reported("run", out=out)[1] for out in ("copy", "", "")] == [1, 1, 1]


def test_each_job_keeps_its_own_day_in_a_merge_of_two_plans():
    write_run("runs/1", jobs="a", started="2020-01-01")
    write_run("runs/2", jobs="b", started="2021-01-01", id="20261226-020000-aaaaaa")
    reported("runs")
    plan = RunFolder(Path("merged")).plan()
    assert list(map(plan.day_of, plan.jobs)) == [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]


@pytest.mark.parametrize("out", ["", "merged"])
@pytest.mark.parametrize("name", ["lock.json", "history.json"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("{")], ids=["lost", "cut"])
def test_a_lost_or_damaged_file_is_an_error_of_its_job_alone(name, damage, out):
    damage(write_run("run", jobs="ab").path / "jobs" / "a" / name)
    run, code = reported("run", out=out)
    assert (code, [job.verdict for job in run.jobs]) == (3, ["error", "pass"])


def test_results_do_not_count_for_another_lock():
    folder = write_run("run")
    folder.job("a").write_lock(replace(folder.lock("a"), torch="2.13.0"))
    assert "not the lock that its tests ran with" in reported("run")[0].jobs[0].reasons[0]


def test_shards_with_different_settings_are_an_error():
    for shard in (1, 2):
        write_run(f"parts/{shard}", shard=shard, settings={"toolkit": str(shard)})
    assert "its locks differ" in reported("parts")[0].jobs[0].reasons[0]


def test_a_bug_in_judging_one_job_costs_no_other_job_its_report(monkeypatch):
    judge_job = judging.judge_job
    monkeypatch.setattr(judging, "judge_job", lambda job, *a, **k: judge_job({"b": "b"}[job], *a, **k))
    write_run("run", jobs="ab")
    run, code = reported("run", store="store")
    assert (code, [job.verdict for job in run.jobs]) == (3, ["error", "pass"])
    assert "KeyError" in run.jobs[0].reasons[0]
    assert stored("*/run.json") == [f"{RUN}/run.json"]


@pytest.mark.parametrize("reported_between", [True, False])
def test_a_further_try_decides_the_verdict_and_history_sees_the_flake(reported_between):
    write_run("parts/1", shard=1, try_id="1")
    write_run("parts/2", "failed", shard=2, try_id="1")
    if reported_between:
        assert reported("parts", store="store")[1] == 1
    write_run("parts/2-again", shard=2, try_id="2")
    for _ in range(2):
        run, code = reported("parts", store="store")
    assert (code, run.jobs[0].notes) == (0, ("this job was run again, and try 1 did not pass: t.py::2",))
    verdicts = {name: json.loads(Path("store", name).read_text())["verdict"] for name in stored("*/run.json")}
    both = {f"{RUN}/run.json": "fail", f"{RUN}-try2/run.json": "pass"}
    assert verdicts == (both if reported_between else {f"{RUN}/run.json": "pass"})
    (night,) = join_tries(read_history(FolderStore(Path("store").absolute()), "a", None, 14))
    assert (night.tries, night.outcome("t.py::1"), night.outcome("t.py::2")) == (2, "passed", "flaky")


def test_a_late_shard_completes_the_stored_run_and_fewer_results_do_not_replace_it():
    write_run("parts/1", shard=1)
    write_run("parts/2", shard=2)
    assert [reported(path, store="store")[1] for path in ("parts/1", "parts", "parts/2")] == [3, 0, 3]
    assert json.loads(Path("store", RUN, "run.json").read_text())["verdict"] == "pass"
    assert msgspec.json.decode(Path(f"store/history/a/{RUN}.json").read_bytes(), type=Record).complete
    assert len(stored("history/a/*")) == 1


def test_artifacts_of_two_machines_both_stay():
    for shard in (1, 2):
        write_run(f"parts/{shard}", shard=shard).store.put("jobs/a/artifacts/rows.csv", b"%d" % shard)
    reported("parts")
    artifacts = Path("merged/jobs/a/artifacts")
    assert [(artifacts / name).read_text() for name in ("rows.csv", "shard-2of2/rows.csv")] == ["1", "2"]


def test_one_refused_file_stops_no_other_upload(s3):
    too_long = "jobs/a/artifacts/" + "/".join(["d" * 200] * 6)
    write_run("run", jobs="ab").store.put(too_long, b"")
    run, code = reported("run", store=f"s3://{s3.bucket}/refused")
    assert (code, run.verdict, run.store_failed) == (3, "error", True)
    assert f"1 of the run's files could not be stored, such as {too_long}" in run.notes[0]
    assert {f"refused/{RUN}/jobs/{job}/events.jsonl" for job in "ab"} <= set(s3.keys("refused/"))
    assert len(s3.keys("refused/history/")) == 2
    assert json.loads(s3.read(f"refused/{RUN}/run.json"))["notes"] == list(run.notes)


def test_a_second_run_of_a_whole_plan_goes_beside_the_first(s3):
    write_run("first", "failed", try_id="1")
    write_run("second", try_id="2")
    store = f"s3://{s3.bucket}/twice"
    places = [reported(name, store=store)[0].location for name in ("first", "second", "first", "second")]
    assert places == [f"{store}/{RUN}", f"{store}/{RUN}-try2"] * 2
    assert json.loads(s3.read(f"twice/{RUN}/run.json"))["verdict"] == "fail"
    assert len(s3.keys("twice/history/")) == 2


@pytest.mark.parametrize(
    ("other", "out", "words"),
    [
        ({}, "runs/1", "is one of the inputs"),
        ({}, "runs/1/plan.json", "is a file"),
        ({}, "runs/1/jobs/a", "junit.xml that is not part of a run"),
        ({"rerun_disabled": True}, "merged", "only some of these runs"),
        ({"id": "../x"}, "merged", "cannot be a folder's name"),
        ({"jobs": "a", "try_id": "2", "id": "20261226-020000-aaaaaa"}, "merged", "different results of a"),
    ],
)
def test_a_merge_that_cannot_be_right_is_refused(other, out, words):
    write_run("runs/1", "failed", try_id="1").store.put("jobs/a/junit.xml", b"")
    write_run("runs/2", **{"jobs": "b", **other})
    with pytest.raises(ConfigError, match=words):
        reported("runs", out=out)


def test_damaged_culprits_change_no_verdict_and_the_folder_itself_may_be_a_link():
    write_run("run").store.put("jobs/a/culprits.json", b"{")
    Path("latest").symlink_to("run")
    run, code = reported("latest", out="")
    assert (code, "culprits.json is damaged" in run.jobs[0].notes[0]) == (0, True)


@pytest.mark.parametrize("named", ["", "elsewhere"])
@pytest.mark.parametrize("settings", ["store: store", "{}"])
def test_reading_someone_elses_run_publishes_nothing(named, settings):
    Path("nightrig.yaml").write_text(settings)
    write_run("theirs", store=named and str(Path(named).absolute()), matrix="/their/matrix.yaml")
    assert reported("theirs")[1] == 0
    assert not any(Path(name).exists() for name in ("store", "elsewhere", "cache/history"))


def test_a_run_is_published_to_its_own_store_if_this_host_has_used_that():
    store = str(Path("store").absolute())
    write_run("run", store=store)
    with pytest.raises(ConfigError, match="this host has not used"):
        open_request(RunRequest(resume=Path("run")))
    remember_store(store)
    assert reported("run")[0].location == f"{store}/{RUN}"


@pytest.mark.parametrize("name", ["jobs", "jobs/a", "jobs/a/artifacts", "blobs", "earlier", "summary.md"])
def test_a_link_in_a_run_folder_is_refused(name):
    link = write_run("run").path / name
    Path("outside").mkdir()
    shutil.rmtree(link, ignore_errors=True)
    link.symlink_to(Path("outside").absolute())
    with pytest.raises(ConfigError, match=f"{name} is a link"):
        reported("run", out="")
    assert list(Path("outside").iterdir()) == []


@pytest.mark.parametrize(("name", "target"), [("more", "outside"), ("more.xml", "outside/plan.json")])
def test_a_link_to_more_results_is_neither_followed_nor_left_out_in_silence(name, target):
    write_run("parts/1")
    write_run("outside", "failed", jobs="b")
    Path("parts/latest").symlink_to("1")
    assert reported("parts")[1] == 0
    Path("parts", name).symlink_to(Path(target).absolute())
    with pytest.raises(ConfigError, match=f"{name} is a link"):
        reported("parts")


def resumed(**options):
    """Resumes a run whose jobs have finished, so that no test has to run."""
    return run_command(RunRequest(resume=Path("run"), runtime="local", **options))


def test_run_holds_the_records_of_one_job_at_a_time(monkeypatch):
    class Records(list):
        pass

    read = []

    def read_one_job(*_):
        assert not any(earlier() is not None for earlier in read)
        records = Records([LAST_NIGHT])
        read.append(weakref.ref(records))
        return records

    monkeypatch.setattr(planning, "read_history", read_one_job)
    write_run("run", jobs="abc")
    assert (resumed(store="store")[2], len(read)) == (0, 3)


@pytest.mark.parametrize(("failures", "verdicts"), [(1, ["pass", "pass"]), (9, ["error", "pass"])])
def test_history_is_read_again_and_a_job_without_it_cannot_pass(monkeypatch, failures, verdicts):
    tries = itertools.count()

    def unreliable(store, job, *_):
        if job == "a" and next(tries) < failures:
            raise InfrastructureError("the store is away")
        return []

    monkeypatch.setattr(planning, "read_history", unreliable)
    write_run("run", jobs="ab")
    assert [job.verdict for job in resumed(store="store")[0].jobs] == verdicts


def test_a_run_that_lacks_its_history_is_an_error_wherever_it_is_judged():
    (write_run("run").path / "jobs/a/history.json").unlink()
    assert "history could not be read" in resumed()[0].jobs[0].reasons[0]
    assert [reported("run", store=store)[1] for store in ("", "store")] == [3, 0]
