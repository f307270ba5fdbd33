"""`baseline update` with chosen tests, `--prune` and `--flaky`, and after a test was renamed."""

from pathlib import Path

import pytest

from nightrig.cli import main
from nightrig.errors import ConfigError
from nightrig.judge import judge_run
from nightrig.judge.baselines.reading import parse_baseline
from nightrig.values.base import encode, write_atomically
from nightrig.values.events import Result, Stopped
from support.judging import attempt, judged, lock_of, statuses

FILE = Path("known.yaml")
LOCK = lock_of("npu", {}, baseline=str(FILE))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def events(tests, *extra):
    """`tests` gives each id an outcome, or the message of its failure."""
    results = {
        test: Result(test, "failed", message=what) if isinstance(what, str) and ":" in what else what
        for test, what in tests.items()
    }
    return attempt(results, *extra)


def update(tests, *options, extra=()):
    job = judged(events(tests, *extra), LOCK, FILE.read_text() if FILE.exists() else None)
    write_atomically(Path("run/run.json"), encode(judge_run("r", [job])))
    write_atomically(Path(f"run/jobs/{LOCK.job}/lock.json"), encode(LOCK))
    return main(["baseline", "update", "run", *options])


def links():
    return {
        test: entry.link for entry in parse_baseline(FILE.read_bytes(), "b").known for test in entry.tests
    }


def test_chosen_tests_and_a_group_each_get_their_own_link():
    tests = {
        "f.py::a[1]": "KeyError: k",
        "f.py::b": "KeyError: k",
        "f.py::c": "OSError: o",
        "f.py::d": "OSError: o",
    }
    FILE.write_text("known: [{tests: f.py::fixed}]")
    tests["f.py::fixed"] = "passed"
    assert update(tests, "--group", "f.py::b", "--link", "one") == 0
    assert update(tests, "--test", "f.py::c", "--link", "two") == 0
    assert links() == {"f.py::a[1]": "one", "f.py::b": "one", "f.py::c": "two", "f.py::fixed": ""}
    assert update(tests, "--test", "f.py::a", "--link", "three") == 0
    assert (links()["f.py::a[1]"], links()["f.py::b"]) == ("three", "one")
    before = FILE.read_text()
    for options in (
        ["--test", "typo"],
        ["--group", "f.py::fixed"],
        ["--flaky"],
        ["--flaky", "--test", "*fixed"],
    ):
        assert update(tests, *options) == 2
    assert FILE.read_text() == before


def test_prune_drops_only_what_the_run_shows_to_be_dead():
    dead = ["f.py::gone", "f.py::pass*", "gone/*"]
    alive = ["broken.py::a", "broken.py::b*", "skipped.py::a", "f.py::skips", "f.py::fail*"]
    FILE.write_text(
        f"known: [{{fails_with: any, tests: {dead + alive}}}, {{when: {{device: xpu}}, tests: xpu}}]"
    )
    tests = {"f.py::passes": "passed", "f.py::skips": "skipped", "f.py::fails": "failed"}
    tests |= {"broken.py": "error", "skipped.py": "skipped"}
    update(tests)
    assert links().keys() == {*dead, *alive, "xpu", "broken.py"}
    assert update(tests, "--prune") == 0
    assert links().keys() == {*alive, "xpu", "broken.py"}


def test_prune_keeps_the_entries_of_jobs_that_the_run_lacks():
    Path("pipelines").mkdir()
    Path("pipelines/other.yaml").write_text(f"commands: {{a: 'true'}}\nbaseline: {FILE}")
    Path("matrix.yaml").write_text("matrix: {cpu: {torch: none, suite: other}}")
    FILE.write_text(
        "known: [{tests: a, link: l, fails_with: 'OSError: o'}, {when: {device: npu}, tests: gone}]"
    )
    update({"f.py::b": "OSError: o"}, "--prune")
    assert links() == {"a": "l", "f.py::b": ""}


def test_a_partial_run_removes_only_the_ids_that_it_saw_pass():
    FILE.write_text("known: [{tests: [f.py, f.py::a, f.py::b]}]")
    partial = {"f.py::a": "passed", "f.py::b": None}, [Stopped("budget", ("f.py::b",))]
    assert update(partial[0], "--prune", extra=partial[1]) == 2
    update(partial[0], extra=partial[1])
    assert links().keys() == {"f.py", "f.py::b"}


def test_a_renamed_test_keeps_its_link_only_if_it_fails_the_same_way():
    old = {
        "f.py::fft_forward": "KeyError: k",
        "f.py::conv_backward": "KeyError: k",
        "f.py::pool": "OSError: o",
    }
    for test in old:
        update(old, "--test", test, "--link", test)
    FILE.write_text(FILE.read_text().replace("- f.py::fft_forward", "- f.py::fft_forward  # since May"))
    new = ["g.py::T::conv_backward", "g.py::T::fft_forward", "g.py::another", "g.py::pool"]
    update(dict.fromkeys(new, "KeyError: k"), "--link", "new", "--prune")
    assert links() == dict(zip(new, ["f.py::conv_backward", "f.py::fft_forward", "new", "new"], strict=True))
    assert "g.py::T::fft_forward  # since May" in FILE.read_text()


def test_a_renamed_function_keeps_one_key_for_its_parameters():
    FILE.write_text("known: [{tests: f.py::old, link: l, fails_with: 'KeyError: k'}]")
    update({"f.py::new[1]": "KeyError: k", "f.py::new[2]": "KeyError: k"})
    assert links() == {"f.py::new": "l"}


@pytest.mark.parametrize(
    "tries", ["KeyError: k", [Result("f.py::a", "failed", message="KeyError: k"), "passed"]]
)
def test_a_flaky_entry_outlives_a_pass_and_excuses_only_its_own_failure(tries):
    update({"f.py::a": tries}, "--test", "f.py::a", "--flaky", "--link", "l")
    listed = FILE.read_text()
    update({"f.py::a": "passed"}, "--prune")
    assert FILE.read_text() == listed and "flaky: true" in listed
    assert main(["baseline", "check", "run"]) == 0
    for now, status in (
        ("passed", None),
        ("KeyError: k", "known"),
        ("OSError: o", "new"),
        ("crashed", "new"),
    ):
        assert statuses(judged(events({"f.py::a": now}), LOCK, listed)).get("f.py::a") == status


@pytest.mark.parametrize("more", ["", ", fails_with: any"])
def test_a_flaky_entry_must_name_its_failure(more):
    with pytest.raises(ConfigError, match="`flaky` needs the error"):
        parse_baseline(f"known: [{{tests: a, flaky: true{more}}}]".encode(), "b.yaml")
