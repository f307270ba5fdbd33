import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.cli import main
from nightrig.judge import judge_run
from nightrig.judge.baselines.reading import parse_baseline
from nightrig.judge.baselines.review import ReviewedJob
from nightrig.judge.baselines.rewrite import (
    CommentedBaseline,
    CommentedEntry,
    read_commented,
    write_commented,
)
from nightrig.judge.baselines.update import update
from nightrig.values.attempt import Shard
from nightrig.values.base import encode, write_atomically
from nightrig.values.baseline import Entry
from nightrig.values.events import Check, Infrastructure, Problem, Result
from nightrig.values.plan import Choice, Plan
from support.judging import TODAY, attempt, judged, lock_of

FILE = Path("baselines/smoke.yaml")
RECORDED = {"fails_with": ("ValueError: failed",), "exact": True}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FILE.parent.mkdir()


def npu(baseline=str(FILE), **axes):
    return lock_of("npu", axes, baseline=baseline)


def record(*jobs, cancelled=False, **options):
    results = [judged(events, lock, **options) for lock, events in jobs]
    write_atomically(Path("run/run.json"), encode(judge_run("r", results, cancelled=cancelled)))
    for lock, _ in jobs:
        write_atomically(Path(f"run/jobs/{lock.job}/lock.json"), encode(lock))


def entries():
    return parse_baseline(FILE.read_bytes(), "b").known


def test_update_sorts_and_keeps_comments_and_reasons():
    FILE.write_text("""\
# Reviewed weekly.
known:
# The vendor knows.
- tests:
  - z   # since May
  # goes with its test
  - fixed
  # the slow one
  - "m # not a comment"
  reason: >
    No kernel,
    # nor this
  when:
    device: npu  # only there
- {tests: [old], reason: gone}
- {tests: 'glob*'}  # stays
# The end.
""")
    tests = {"z": "failed", "fixed": "passed", "old": "passed", "glob1": "passed", "b": "crashed", "n": None}
    record((npu(), attempt(tests)))
    assert main(["baseline", "update", "run"]) == 0
    assert (first := FILE.read_text()) == (
        """\
# Reviewed weekly.
format: 1
known:
  - when: {device: npu}
    outcome: crashed
    fails_with: "crashed: ValueError: crashed"
    exact: true
    tests:
      - b

  - tests:
      - glob*  # stays

  # The vendor knows.
  - reason: "No kernel, # nor this\\n"
    when: {device: npu}  # only there
    tests:
      # the slow one
      - "m # not a comment"

  - reason: "No kernel, # nor this\\n"
    when: {device: npu}
    fails_with: "ValueError: failed"
    exact: true
    tests:
      - z  # since May
# The end.
"""
    )
    main(["baseline", "update", "run"])
    assert FILE.read_text() == first


def test_update_tells_jobs_apart_by_the_fewest_axes():
    jobs = [
        (
            npu(torch=torch, cann=cann),
            attempt({"all": "failed", "nightly": "failed" if torch == "nightly" else "passed"}),
        )
        for torch in ("nightly", "2.12.0")
        for cann in ("9.0", "9.1")
    ]
    record(*jobs)
    main(["baseline", "update", "run", "--reason", "why", "--link", "url"])
    assert [(entry.tests, entry.when, entry.why) for entry in entries()] == [
        (("all",), {"device": ("npu",)}, "why url"),
        (("nightly",), {"device": ("npu",), "torch": ("nightly",)}, "why url"),
    ]


def test_a_partial_fix_narrows_the_entry_and_other_jobs_entries_stay():
    FILE.write_text("known: [{tests: t, reason: kept}, {tests: u, when: {device: [npu, cuda]}}]")
    record(
        (npu(torch="nightly"), attempt({"t": "passed", "u": "passed"})),
        (npu(torch="2.12.0"), attempt({"t": "failed", "u": "passed"})),
    )
    main(["baseline", "update", "run"])
    assert entries() == (
        Entry(reason="kept", when={"device": ("npu",), "torch": ("2.12.0",)}, tests=("t",), **RECORDED),
        Entry(when={"device": ("npu", "cuda")}, tests=("u",)),
    )


def test_update_does_not_renew_an_expired_entry_and_drops_a_file_that_imports_again():
    FILE.write_text("known: [{tests: t, expires: 2020-01-01}, {tests: f.py, exact: true}]")
    record((npu(), attempt({"t": "failed", "f.py::a": "passed"})))
    main(["baseline", "update", "run"])
    assert entries() == (Entry(expires="2020-01-01", tests=("t",)),)


def test_a_recorded_import_error_or_star_covers_no_other_test():
    record((npu(), attempt({"f.py": "error", "g.py::t[*]": "failed"})))
    main(["baseline", "update", "run"])
    later = attempt({"f.py::a": "failed", "g.py::t[*]": "failed", "g.py::t[1]": "failed"})
    assert [test.status for test in judged(later, npu(), FILE.read_text()).tests] == ["new", "known", "new"]


def test_update_replaces_a_files_entry_by_the_tests_that_fail():
    FILE.write_text("known: {tests: [f.py, g.py]}")
    record((npu(), attempt({"f.py::a": "failed", "f.py::b": "passed", "g.py::a": "passed"})))
    main(["baseline", "update", "run"])
    assert entries() == (Entry(tests=("f.py::a",), **RECORDED),)


def test_update_after_a_rerun_enables_what_passes():
    FILE.write_text("known: {disabled: [test_a (__main__.T), test_b (__main__.T)]}")
    tests = {"f.py::T::test_a": "passed", "f.py::T::test_b_npu_int8": "passed", "f.py::T::test_b": "crashed"}
    record((npu(), attempt(tests)), baseline=FILE.read_text(), rerun_disabled=True)
    main(["baseline", "update", "run"])
    assert entries() == (Entry(disabled=("test_b (__main__.T)",)),)


FAILED = attempt({"t": "failed"})


@pytest.mark.parametrize(
    ("lock", "events", "cancelled", "message"),
    [
        (npu(), FAILED, True, "cancelled"),
        (npu(), attempt({"t": "failed"}, Infrastructure("dead chip")), False, "dead chip"),
        (npu(), attempt({"t": "failed"}, shards=[(1, 2)]), False, "never reported"),
        (npu(), attempt({"t": "failed"}, Check("torch", "replaced")), False, "set-up checks"),
        (npu(""), FAILED, False, "--file"),
        (npu("../elsewhere.yaml"), FAILED, False, "outside the project"),
        (npu("baselines/list.json"), FAILED, False, "baseline import"),
    ],
)
def test_update_refuses(lock, events, cancelled, message, capsys):
    record((lock, events), cancelled=cancelled)
    assert main(["baseline", "update", "run"]) == 2
    assert message in capsys.readouterr().err
    assert not any(FILE.parent.iterdir())


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"shard": Shard(1, 2)}, "is one shard"), ({"choice": Choice(repeats="night")}, "is a repro")],
)
def test_update_refuses_a_shard_and_a_repro(fields, message, capsys):
    record((npu(), attempt({"a": "failed"})))
    Path("run/plan.json").write_bytes(encode(Plan(id="r", started="2026-06-15", jobs=(), **fields)))
    assert main(["baseline", "update", "run"]) == 2
    assert message in capsys.readouterr().err and not FILE.exists()


def test_check_lists_what_needs_a_look(capsys):
    FILE.write_text("""
known:
  - tests: [bad, 'ba*', gone, good]
  - {tests: late, expires: 2020-01-01}
  - {tests: typo, when: {devise: npu}}
  - {tests: elsewhere, when: {device: cuda, cuda: "13.0"}}
  - disabled: broken
""")
    record((npu(), attempt({"bad": "failed", "good": "passed"})))
    assert main(["baseline", "check", "run"]) == 1
    assert [line.split()[1:4] for line in capsys.readouterr().out.splitlines()] == [
        ["broken", "is", "malformed:"],
        ["gone", "matches", "nothing"],
        ["good", "matches", "only"],
        ["late", "expired", "on"],
        ["typo", "depends", "on"],
    ]
    FILE.write_text("known: {tests: bad}")
    assert main(["baseline", "check", "run"]) == main(["baseline", "check", "--file", str(FILE)]) == 0


def test_import_and_export_are_a_round_trip(capsys):
    listed = {
        "test_a (__main__.TestOps)": ["https://x.test/1", ["rocm", "A2"]],
        "test_b (__main__.TestOps.Inner)": ["", [""]],
        "test_c": ["", []],
    }
    Path("list.json").write_text(json.dumps(listed))
    for _ in range(2):
        assert main(["baseline", "import", "list.json", "--file", str(FILE)]) == 0
    assert "'test_c' is malformed" in capsys.readouterr().err
    assert len(entries()) == 3
    assert main(["baseline", "export", str(FILE)]) == 0
    assert json.loads(capsys.readouterr().out) == listed


def test_export_says_what_it_leaves_out(capsys):
    FILE.write_text("known: {tests: ['f.py::T::test_a', 'f.py::*'], when: {device: npu}, reason: slow}")
    main(["baseline", "export", str(FILE)])
    out, err = capsys.readouterr()
    assert (json.loads(out), "--axis device=" in err) == ({}, True)
    main(["baseline", "export", str(FILE), "--axis", "device=npu"])
    out, err = capsys.readouterr()
    assert (json.loads(out), "f.py::*" in err) == ({"test_a (__main__.T)": ["slow", []]}, True)


TEXT = (
    st.text(st.characters(min_codepoint=1, codec="utf-8"), min_size=1, max_size=8)
    | st.text("a :#-,[]{}'\"~*&!|>?%\n\t", min_size=1)
    | st.just("null")
)
SOME = st.lists(TEXT, min_size=1, max_size=3, unique=True).map(lambda items: tuple(sorted(items)))
ENTRIES = st.builds(
    Entry, reason=TEXT, when=st.dictionaries(TEXT, SOME, max_size=2), skip=st.booleans(), tests=SOME
) | st.builds(Entry, fails_with=SOME.filter(lambda texts: all(map(str.strip, texts))), tests=SOME)
QUICK = settings(derandomize=True, max_examples=100, deadline=None)


@QUICK
@given(st.lists(ENTRIES, max_size=3))
def test_any_baseline_survives_being_written(known):
    data = write_commented(
        CommentedBaseline([CommentedEntry(entry, [f"# {n}"]) for n, entry in enumerate(known)])
    )
    assert list(parse_baseline(data, "b").known) == sorted(known, key=lambda entry: entry.tests[0])
    assert write_commented(read_commented(data, "b")) == data


NIGHT = st.lists(
    st.fixed_dictionaries(
        dict.fromkeys(
            ["a", "b[1]"], st.sampled_from(["passed", "failed", "error", "crashed", ["error", "failed"]])
        )
    ),
    min_size=4,
    max_size=4,
)


@QUICK
@given(NIGHT, NIGHT)
def test_after_an_update_the_run_has_nothing_new_and_nothing_fixed(first, second):
    locks = [npu(torch=torch, cann=cann) for torch in ("nightly", "2.12.0") for cann in ("9.0", "9.1")]
    text = b""
    for night in (first, second):
        jobs = [(lock, attempt(tests)) for lock, tests in zip(locks, night, strict=True)]
        file = read_commented(text, "b")
        update(file, [ReviewedJob(judged(events, lock), lock.settings) for lock, events in jobs], TODAY)
        text = write_commented(file)
        for lock, events in jobs:
            assert {test.status for test in judged(events, lock, text.decode()).tests} <= {"", "known"}
        again = read_commented(text, "b")
        update(again, [ReviewedJob(judged(events, lock), lock.settings) for lock, events in jobs], TODAY)
        assert write_commented(again) == text


def test_update_tightens_old_entries_and_leaves_any_alone(capsys):
    FILE.write_text("""\
known:
  # Tracked upstream.
  - reason: why  # short
    tests:
      - f.py::t  # all sizes
  - tests: g.py::*
  - {tests: h.py, fails_with: any}
""")
    tests = {"f.py::t[1]": "failed", "f.py::t[2]": "passed", "g.py::a": "error", "h.py::a": "failed"}
    record((npu(), attempt(tests)))
    main(["baseline", "update", "run"])
    assert "0 added, 0 removed, 2 tightened" in capsys.readouterr().err
    assert entries() == (
        Entry(reason="why", tests=("f.py::t[1]",), **RECORDED),
        Entry(fails_with=("ValueError: error",), tests=("g.py::*",)),
        Entry(fails_with=("any",), tests=("h.py",)),
    )
    assert all(
        comment in FILE.read_text() for comment in ("# Tracked upstream.", "# short", "[1]  # all sizes")
    )


def test_update_does_not_tighten_from_a_part_of_the_suite():
    FILE.write_text("known: {tests: f.py}")
    record((npu(), attempt({"f.py::a": "failed"})), whole=False)
    main(["baseline", "update", "run"])
    assert entries() == (Entry(tests=("f.py",)),)


def test_update_replaces_a_failure_that_changed_and_keeps_each_jobs_failure_apart():
    nightly, release = npu(torch="nightly"), npu(torch="2.12.0")
    record((nightly, attempt({"t": "failed"})), (release, attempt({"t": "failed"})))
    main(["baseline", "update", "run"])
    record((nightly, attempt({"t": "error"})), (release, attempt({"t": "failed"})))
    main(["baseline", "update", "run"])
    assert {entry.when["torch"]: entry.fails_with for entry in entries()} == {
        ("nightly",): ("ValueError: error",),
        ("2.12.0",): ("ValueError: failed",),
    }


def test_a_function_that_gained_parameters_is_new_until_the_next_update():
    record((npu(), attempt({"f.py::t": "failed"})))
    main(["baseline", "update", "run"])
    later = attempt({"f.py::t[1]": "failed"})
    (test,) = judged(later, npu(), FILE.read_text()).tests
    assert (test.status, test.was) == ("new", "failed: ValueError: failed")
    record((npu(), later))
    main(["baseline", "update", "run"])
    assert [entry.tests for entry in entries()] == [("f.py::t[1]",)]


def test_update_never_lists_a_teardown_or_a_problem(capsys):
    tests = {"a": Result("a", "failed", teardown="OSError: leak"), "b": Result("b", "passed", teardown="x")}
    record((npu(), attempt(tests, Problem("small.xml was not written"))))
    main(["baseline", "update", "run"])
    said = capsys.readouterr().err
    assert (entries(), "2 not recorded" in said, "small.xml was not written" in said) == ((), True, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check", "give a RUN"),
        ("check run", "ran only a part of its suite"),
        ("check --file missing.yaml", "missing.yaml: No such file"),
        ("update plan", "has no run.json"),
        ("import baselines/smoke.yaml", "is not a .pytorch-disabled-tests.json"),
        ("export baselines/smoke.yaml --axis npu", "write NAME=VALUE"),
    ],
)
def test_bad_usage_names_the_cause(words, message, capsys):
    FILE.write_text("known: {tests: t}")
    record((npu(), FAILED), whole=False)
    write_atomically(Path("plan/plan.json"), encode(Plan(id="r", started="2026-06-15", jobs=())))
    assert main(["baseline", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_import_prints_without_a_file(capsys):
    Path("list.json").write_text('{"test_a (__main__.T)": ["", []]}')
    assert main(["baseline", "import", "list.json"]) == 0
    assert parse_baseline(capsys.readouterr().out.encode(), "b").known == (
        Entry(disabled=("test_a (__main__.T)",)),
    )


def test_tightening_keeps_a_known_not_run():
    FILE.write_text("known: {tests: t, outcome: [not_run, crashed]}")
    record((npu(), FAILED))
    main(["baseline", "update", "run"])
    assert entries() == (Entry(outcome=("not_run",), tests=("t",), **RECORDED),)


def test_a_disabled_key_that_passes_in_one_job_is_limited_to_the_other():
    FILE.write_text("known: {disabled: test_a (__main__.T)}")
    jobs = [
        (npu(torch=torch), attempt({"f.py::T::test_a": outcome}))
        for torch, outcome in (("nightly", "passed"), ("2.12.0", "failed"))
    ]
    record(*jobs, baseline=FILE.read_text(), rerun_disabled=True)
    main(["baseline", "update", "run"])
    assert entries() == (
        Entry(when={"device": ("npu",), "torch": ("2.12.0",)}, disabled=("test_a (__main__.T)",)),
    )
