import json

import pytest
from msgspec.structs import replace

from nightrig.cli import main
from nightrig.judge.changes import between
from nightrig.judge.history import durations, join_tries, record_of, summarise
from nightrig.store import open_store
from nightrig.store.records import read_history, write_history
from nightrig.values.attempt import Shard
from nightrig.values.base import decode, encode
from nightrig.values.events import Begin, Check, End, Exit, Problem, Result
from nightrig.values.history import HistorySummary, Record
from nightrig.values.host import S3
from nightrig.values.lock import Tree, Wheel
from nightrig.values.result import Change
from support.judging import attempt, judged, lock_of, statuses

JOB = lock_of().job


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_store(str(tmp_path / "store"), S3())


@pytest.fixture
def night(store):
    """Judges a night as a run does, with two nights of history, and records it."""
    runs = (f"n{number}" for number in range(1, 10))

    def run(events, lock=None, **options):
        lock, run_id = lock or lock_of(), next(runs)
        job = judged(events, lock, history=read_history(store, lock.job, run_id, 2), **options)
        write_history(store, record_of(run_id, job, lock))
        return job

    return run


def passing(count):
    return attempt({f"t{number}": "passed" for number in range(count)})


def test_three_nights_show_a_regression_a_fix_and_a_flake(night):
    night(attempt({"breaks": "passed", "heals": "failed", "flakes": "passed"}))
    night(attempt({"breaks": "failed", "heals": "failed", "flakes": "passed"}))
    job = night(attempt({"breaks": "failed", "heals": "passed", "flakes": ["failed", "passed"]}))
    assert statuses(job) == {"breaks": "new", "heals": "fixed", "flakes": "flaky"}
    assert job.tests[0].since == "n2"
    assert [(each.run, each.executed, each.failing) for each in job.comparison.trend] == [
        ("n1", 3, 1),
        ("n2", 3, 2),
    ]


def test_the_first_bad_night_outlasts_the_nights_that_are_read(night):
    jobs = [night(attempt({"t": "failed"})) for _ in range(5)]
    assert [job.tests[0].since for job in jobs] == ["", "n1", "n1", "n1", "n1"]


def test_vanished_and_newly_skipped(night):
    night(attempt({"a": "passed", "b": "failed", "c": "passed", "d": "skipped"}))
    comparison = night(attempt({"a": "passed", "c": "skipped", "d": "skipped"})).comparison
    assert (comparison.previous, comparison.vanished, comparison.newly_skipped) == ("n1", ("b",), ("c",))


@pytest.mark.parametrize(
    ("events", "options"),
    [
        (attempt({"a": "passed", "b": None}, end=None, exit=Exit(cancelled=True)), {}),
        ([], {}),
        ([Begin(attempt="a"), Problem("the runner would not start"), End(), Exit()], {}),
        (attempt({"a": "passed"} | dict.fromkeys("bcdefghi", "not_run")), {}),
        ([Begin(attempt="a"), Check("build", "no wheel"), Exit()], {}),
        (attempt({"a": "passed"}, shards=[(1, 2)], total=9), {"part": Shard(1, 2)}),
    ],
    ids=["cancelled", "lost", "unstarted", "gave-up", "unbuilt", "share"],
)
def test_an_incomplete_night_hides_nothing_and_invents_nothing(night, events, options):
    whole = attempt({"b": "failed"} | dict.fromkeys("acdefghi", "passed"))
    night(whole)
    broken = night(events, **options)
    assert (broken.comparison.vanished, "fixed" in statuses(broken).values()) == ((), False)
    assert not any("drop" in reason for reason in broken.reasons)
    after = night(whole)
    assert (after.comparison.previous, after.comparison.expected, after.tests[0].since) == ("n1", 9, "n1")
    assert statuses(after) == {"b": "new"}


def test_a_sharp_drop_fails_every_night_until_it_is_accepted(night):
    assert [night(passing(count)).verdict for count in (20, 17)] == ["pass", "pass"]
    for _ in range(4):
        assert "5 executed, after 17" in night(passing(5)).reasons[0]
    assert night(passing(5), lock_of(description="reworded", retries=1)).verdict == "fail"
    assert night(passing(5), lock_of(min_tests=5)).verdict == "pass"


def test_a_glob_calls_fixed_only_what_had_failed(night):
    night(attempt({"a": "passed", "b": "failed"}), baseline="known: {tests: '*'}")
    assert statuses(night(attempt({"a": "passed", "b": "passed"}), baseline="known: {tests: '*'}")) == {
        "b": "fixed"
    }


def test_changes_between_locks():
    def wheel(name, version, sha="a"):
        return Wheel(name, version, f"{name}-{version}.whl", sha, "dependencies")

    before = replace(
        lock_of(), wheels=(wheel("numpy", "1"), wheel("six", "1")), source=Tree("git", commit="a")
    )
    wheels = (wheel("attrs", "3"), wheel("numpy", "2"), wheel("six", "1", "b"))
    assert between(before, before) == ()
    assert between(
        before, replace(before, torch="2.14.0", wheels=wheels, source=Tree("git", commit="b"))
    ) == (
        Change("torch", "2.13.0", "2.14.0"),
        Change("suite source", "a", "b"),
        Change("attrs", "", "3"),
        Change("numpy", "1", "2"),
        Change("six-1.whl", "a", "b"),
    )


def test_durations_are_medians(night, store):
    for seconds in (1, 90, 2):
        night(attempt({"t": Result("t", "passed", seconds)}))
    night([])
    assert durations(read_history(store, JOB, None, 10)) == {"t": 2}


def test_reading_passes_over_later_damaged_and_other_jobs_records(night, store):
    for _ in range(3):
        night(passing(1))
    store.put(f"history/{JOB}/n2.json", b'{"format": 1, "ru')
    store.put(f"history/{JOB}-2/n1.json", store.get(f"history/{JOB}/n1.json"))
    assert [record.run for record in read_history(store, JOB, "n3", 5)] == ["n1"]
    assert [record.run for record in read_history(store, JOB, None, 2)] == ["n1", "n3"]
    assert read_history(store, JOB, None, 1)[0].lock == lock_of()


def test_the_history_command(night, store, capsys):
    def history(*words):
        code = main(["history", "--store", store.url, *words])
        return code, "".join(capsys.readouterr())

    assert history()[0] == 2
    assert "a number from 1" in history("--nights", "0")[1]
    for tries in ("passed", "failed", "passed", ["failed", "passed"]):
        night(attempt({"f.py::t": tries}, facts={"driver": "25.2"}))
    night(attempt({"f.py::t": "crashed"}, facts={"driver": "25.5"}), replace(lock_of(), torch="2.14.0"))

    (found,) = json.loads(history("--test", "f.py::t", "--json")[1])["tests"]
    assert (found["first_bad"], found["last_good"], found["flake_rate"]) == ("n5", "n4", 0.4)
    assert "torch 2.13.0 -> 2.14.0, driver 25.2 -> 25.5" in history(JOB, "--test", "f.py::t")[1]
    (job,) = json.loads(history("--json", "--nights", "2")[1])["jobs"]
    assert [(each["run"], each["verdict"]) for each in job["nights"]] == [("n4", "pass"), ("n5", "fail")]
    assert history(JOB)[1].splitlines()[-2].split()[:5] == ["n5", "fail", "2.14.0", "1", "1"]
    assert history("--test", "::t") == (
        2,
        "nightrig: no recorded night has a test '::t': give its whole id, such as\n  f.py::t\n",
    )
    assert JOB in history(JOB[:-1])[1]


def tries_of(run, *tries):
    """Returns the record of each try, as the store gives it back."""
    names = [run, *(f"{run}-try{number}" for number in range(2, len(tries) + 1))]
    records = [record_of(name, judged(events), lock_of()) for name, events in zip(names, tries, strict=True)]
    return [decode(encode(record), Record, "record") for record in records]


@pytest.mark.parametrize(
    ("tries", "outcome"),
    [
        (["failed", "passed"], "flaky"),
        (["crashed", "passed", "passed"], "flaky"),
        (["passed", "failed"], "failed"),
        (["failed", "skipped"], "failed"),
        (["failed", "xfailed"], "failed"),
        (["failed", None], "failed"),
        (["skipped", "passed"], "passed"),
        (["passed", "skipped"], "passed"),
    ],
)
def test_the_tries_of_a_run_are_one_night(tries, outcome):
    (night,) = join_tries(tries_of("n1", *(attempt({"t": each}) for each in tries)))
    assert (night.tests, night.tries) == ({outcome: {"t": 0}}, len(tries))


def test_a_cancelled_second_try_keeps_the_nights_count():
    cancelled = attempt({"t0": "passed", "t1": None}, end=None, exit=Exit(cancelled=True))
    assert summarise(tries_of("n1", passing(20), cancelled), lock_of()).expected == 20


def test_the_history_command_shows_a_flake_between_tries(store, capsys):
    for record in tries_of("n1", attempt({"t": "failed"}), attempt({"t": "passed"})):
        store.put(f"history/{JOB}/{record.run}.json", encode(record))
    main(["history", "--store", store.url])
    assert capsys.readouterr().out.splitlines()[2].split() == ["n1", "pass", "2.13.0", "1", "0", "1", "2"]
    main(["history", "--store", store.url, "--test", "t", "--json"])
    assert json.loads(capsys.readouterr().out)["tests"][0]["flake_rate"] == 1


def test_a_stored_summary_gives_the_same_result_as_the_records():
    records = tries_of("n1", passing(20)) + tries_of("n2", attempt({"t0": "failed", "t1": None}, end=None))
    summary = decode(encode(summarise(records, lock_of())), HistorySummary, "history.json")
    job = judged(attempt({"t0": "failed"}), history=summary)
    assert job == judged(attempt({"t0": "failed"}), history=records)
    assert (job.tests[0].since, "a sharp drop" in job.reasons[0]) == ("n2", True)


def test_an_xfail_that_never_ran_is_a_skip_to_history(night):
    night(attempt({"a": "passed", "b": "failed"}))
    job = night(attempt({"a": "passed", "b": Result("b", "xfailed", ran=False)}))
    assert job.comparison.newly_skipped == ("b",)
    assert night(attempt({"a": "passed", "b": "failed"})).tests[1].since == "n1"
