"""Merging, resuming and cleaning, on run folders that are written without running a job."""

import os
import shutil
from pathlib import Path

import pytest

from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.flow.cleaning import remove_runs
from nightrig.flow.job_runner import retries_left
from nightrig.flow.report import report
from nightrig.flow.run_folder import RunFolder
from nightrig.flow.run_setup import RunRequest, open_request
from nightrig.values.events import Begin, Collected, End, Exit, Result, event_line
from nightrig.values.plan import Choice, Plan, Planned

TONIGHT, LAST_NIGHT = "20261225-020000-aaaaaa", "20261224-020000-aaaaaa"
AXES = {"device": "cpu", "torch": "none", "suite": "s"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, job="a", outcome="passed", *, run=TONIGHT, error="", started="2026-12-25", repeats=""):
    folder = RunFolder(Path(name))
    jobs = (Planned(job, AXES, error),)
    folder.write_plan(Plan(id=run, started=started, jobs=jobs, choice=Choice(repeats=repeats)))
    events = [Begin(attempt="1"), Collected(("t",), 1, ""), Result("t", outcome), End(), Exit()]
    if outcome:
        folder.store.put(f"jobs/{job}/events.jsonl", b"".join(map(event_line, events)))
    return folder


def verdicts(path, plan=""):
    run, _, _ = report(Project(Path()), [path], plan, Path("merged"), "", print)
    return {job.id: job.verdict for job in run.jobs}


def test_no_run_of_an_archive_or_of_a_folder_of_archives_is_dropped():
    write_run("parts/1", "a", "failed")
    write_run("parts/2", "b")
    write_run("downloads/3", "c")
    shutil.make_archive("downloads/both", "zip", "parts")
    assert verdicts("downloads/both.zip") == {"a": "fail", "b": "pass"}
    assert verdicts("downloads/both.zip/1") == {"a": "fail"}
    assert verdicts("downloads") == {"a": "fail", "b": "pass", "c": "pass"}


def test_a_merge_that_was_an_error_stays_one_when_it_is_reported_again():
    write_run("first", error="its locks differ")
    assert verdicts("first") == {"a": "error"}


def test_neither_last_night_nor_a_repro_answers_for_tonights_plan():
    write_run("plan", outcome="")
    write_run("part", run=LAST_NIGHT)
    assert verdicts("part", "plan") == {"a": "error"}
    write_run("part", repeats=TONIGHT)
    assert verdicts("part", "plan") == {"a": "error"}
    write_run("part")
    assert verdicts("part", "plan") == {"a": "pass"}


def test_a_plan_with_no_time_is_damaged():
    with pytest.raises(ConfigError, match="'soon' is not a time"):
        write_run("run", started="soon").plan()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"choice": Choice(devices=("npu",))}, "no job with device 'npu'"),
        ({"choice": Choice(torches=("nightly",))}, "no job with torch 'nightly'"),
        ({"choice": Choice(backend="@fix")}, "drop the options"),
        ({"rerun_disabled": True}, "drop the options"),
    ],
)
def test_resume_refuses_a_choice_that_it_would_not_honour(options, words):
    with pytest.raises(ConfigError, match=words):
        open_request(RunRequest(resume=write_run("run").path, **options))


def test_a_named_device_with_no_job_left_is_refused():
    Path("matrix.yaml").write_text(
        "matrix:\n cpu: &cpu {torch: none, suite: smoke}\n sim: {<<: *cpu, exclude: {torch: none}}"
    )
    with pytest.raises(ConfigError, match="no job is left for --device sim"):
        find_jobs(Project(Path()), Choice(devices=("cpu", "sim")))


@pytest.mark.parametrize(("other", "chosen", "said"), [("cpu", "cpu", True), ("sim", "gone", False)])
def test_a_host_without_the_matrixs_accelerator_is_not_passed_over_in_silence(other, chosen, said):
    Path("images").mkdir()
    Path("images/gone.yaml").write_text(f"extends: cpu\ntype: gone\nhost:\n  node: {Path.cwd()}/gone{{chip}}")
    Path("matrix.yaml").write_text(f"matrix:\n {other}: &a {{torch: none, suite: smoke}}\n gone: *a")
    opening = open_request(RunRequest())
    assert opening.plan.choice.devices == (chosen,)
    assert any("no gone chip" in note for note in opening.notes) == said


def test_retries_that_an_interruption_cut_off_are_counted():
    tries = {"a": ["failed"], "b": ["failed", "passed"], "c": ["failed"] * 3, "d": ["crashed"] * 2}
    tries |= {"e": ["not_run"], "broken.py": ["error"]}
    results = [Result(test, outcome) for test, outcomes in tries.items() for outcome in outcomes]
    assert retries_left([Begin(attempt="1"), *results, Exit(cancelled=True)], (), 2) == {"a": 2, "d": 1}


def test_clean_removes_old_bisections_and_nothing_of_the_users():
    old, recent = (f"{run}-bisect-0123abcd" for run in (LAST_NIGHT, TONIGHT))
    for name in (old, recent, "my-bisect-notes"):
        Path("runs", name, "probes").mkdir(parents=True)
    for name in (old, "my-bisect-notes"):
        os.utime(Path("runs", name), (0, 0))
    remove_runs(Path("runs"), 3600, print)
    assert sorted(os.listdir("runs")) == [recent, "my-bisect-notes"]
