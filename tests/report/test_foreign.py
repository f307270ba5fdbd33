import datetime
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from nightrig.judge import judge_job
from nightrig.judge.triage import load_rules
from nightrig.report import write_job_junit
from nightrig.report.foreign import read_junit
from nightrig.values.events import Result
from support.example_runs import night


def judged(path, content=None):
    if content is not None:
        path.write_bytes(content)
    return judge_job("other", {}, None, read_junit(path), rules=load_rules(None), today=datetime.date.min)


def test_real_files_give_their_recorded_counts(shared):
    folder = shared / "data" / "junit"
    for name, counts in json.loads((folder / "expected.json").read_text()).items():
        assert judged(folder / name).counts == {k: v for k, v in counts.items() if v}, name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_cases_at_any_depth_count_once_each(tmp_path, encoding):
    xml = """<testsuites xmlns="urn:x"><testsuite name="outer">\r\n<testsuite name="inner">
        <testcase name="é" time="1,234.5"/><testcase name="é"><failure>boom</failure></testcase></testsuite>
        <testcase name="both" time="nan"><skipped/><failure/><error type="nightrig.passed"/></testcase>
        <testcase name="off" status="disabled"/><testcase name="x"><skipped type="pytest.xfail"/></testcase>
        <testcase time="0"/></testsuite></testsuites>"""
    tests = judged(tmp_path / "a.xml", xml.encode(encoding)).tests
    assert [test.outcome for test in tests] == ["passed", "failed", "error", "skipped", "xfailed", "error"]
    assert (tests[0].id, tests[0].duration, tests[1].message) == ("inner::é", 1234.5, "boom")


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
UNREADABLE = {
    "empty": "",
    "not xml": "\0\1{}",
    "html": '<html><testcase name="a"/></html>',
    "truncated": '<testsuite><testcase name="a"/><testcase na',
    "unknown encoding": '<?xml version="1.0" encoding="nope"?><testsuite/>',
    "bomb": f'<!DOCTYPE a [<!ENTITY e0 "lol">{ENTITIES}]><testsuite><testcase name="&e10;"/></testsuite>',
    "deep": "<testsuite>" * 1000 + '<testcase name="a"/>' + "</testsuite>" * 1000,
    "no cases": "<testsuite/>",
    "errors with no cases": '<testsuite errors="3"/>',
    "errors with passing cases": '<testsuite errors="1"><testcase name="a"/></testsuite>',
    "fewer cases than tests": '<testsuite tests="3"><testcase name="a"/></testsuite>',
    "a suite that lost its cases": """<testsuites><testsuite name="pytest" tests="2"/>
        <testsuite><testcase name="a"/></testsuite></testsuites>""",
    "error beside the cases": '<testsuite><testcase name="a"/><error/></testsuite>',
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_doubtful_file_is_never_green(tmp_path, kind):
    job = judged(tmp_path / "a.xml", UNREADABLE[kind].encode())
    assert job.verdict != "pass"
    assert job.reasons


def test_a_truncated_file_keeps_its_whole_cases(tmp_path):
    job = judged(tmp_path / "a.xml", UNREADABLE["truncated"].encode())
    assert (job.verdict, job.counts) == ("error", {"passed": 1})
    assert judged(tmp_path / "missing.xml").verdict == "error"


def test_our_own_file_reads_back(tmp_path):
    job = night().jobs[-1]
    write_job_junit(job, tmp_path / "junit.xml")
    assert [t.outcome for t in judged(tmp_path / "junit.xml").tests] == [t.outcome for t in job.tests]


SAMPLES = Path(__file__).with_name("junit")


def outcomes(job):
    """Maps each outcome to the last parts of its tests' ids."""
    found = {}
    for test in job.tests:
        found.setdefault(test.outcome, []).append(test.id.rpartition("::")[2])
    return {outcome: " ".join(names) for outcome, names in found.items()}


def test_ctest_fails_the_tests_that_it_could_not_start():
    job = judged(SAMPLES / "ctest.xml")
    assert job.reasons == ()
    assert outcomes(job) == {
        "passed": "passes will_fail flaky",
        "failed": "fails hangs segfaults aborts fixture wrong_output",
        "error": "never_built needs_file needs_fixture no_folder",
        "skipped": "skips_by_code skips_by_output disabled",
    }


def test_a_newer_ctest_names_timeouts_and_crashes(tmp_path):
    case = '<testcase name="{0}" status="fail"><failure message="{0}"/></testcase>'
    xml = f"<testsuite>{''.join(map(case.format, ['Failed', 'Timeout', 'SEGFAULT']))}</testsuite>"
    job = judged(tmp_path / "a.xml", xml.encode())
    assert outcomes(job) == {"failed": "Failed", "timeout": "Timeout", "crashed": "SEGFAULT"}


def test_googletest():
    job = judged(SAMPLES / "googletest.xml")
    assert job.reasons == ()
    assert outcomes(job) == {
        "passed": "Passes One Fits/0",
        "failed": "FailsTwice FailsThenSkips",
        "skipped": "Skips DISABLED_Off One",
    }
    twice = job.tests[1]
    assert twice.message.startswith("Expected equality") and twice.message.endswith("(and 1 more)")
    assert "  2" in twice.detail and "  4" in twice.detail


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("googletest-environment-skipped", {"skipped": "Passes"}),
        ("googletest-environment-failed", {"passed": "Passes", "failed": "(unnamed)"}),
        ("googletest-list", {"not_run": "Passes"}),
        ("surefire-failed-then-skipped", {}),
    ],
)
def test_real_files_that_look_green_and_are_not(name, expected):
    job = judged(SAMPLES / f"{name}.xml")
    assert job.verdict != "pass"
    assert outcomes(job) == expected


def test_surefire_counts_tries_in_its_header():
    job = judged(SAMPLES / "surefire.xml")
    assert job.reasons == ()
    assert outcomes(job) == {
        "passed": "passes",
        "error": "raises",
        "failed": "fails",
        "flaky": "flaky",
        "skipped": "ignored",
    }
    flaky = judged(SAMPLES / "surefire-flaky.xml")
    assert (flaky.verdict, flaky.counts) == ("pass", {"passed": 1, "flaky": 1})


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ('status="fail">', "failed"),
        ('status="run" result="skipped">', "skipped"),
        ('status="run" result="interrupted">', "error"),
        ('status="notrun" result="suppressed"><skipped message="not today"/>', "skipped"),
        ("><rerunFailure/>", "failed"),
        ("><flakyFailure/><skipped/>", "failed"),
    ],
)
def test_only_a_case_that_ran_can_pass(tmp_path, case, outcome):
    xml = f'<testsuite><testcase name="a" {case}</testcase></testsuite>'
    assert judged(tmp_path / "a.xml", xml.encode()).counts == {outcome: 1}


@pytest.mark.parametrize(
    "suite",
    [
        '<testsuite failures="2"><testcase name="a"><failure/></testcase></testsuite>',
        '<testsuite errors="1"/><testsuite><testcase name="a"><failure/></testcase></testsuite>',
        '<testsuite><error message="no driver"/><testcase name="a"><failure/></testcase></testsuite>',
    ],
)
def test_one_failed_case_does_not_explain_another_failure(tmp_path, suite):
    assert judged(tmp_path / "a.xml", f"<testsuites>{suite}</testsuites>".encode()).reasons


PYTEST_SUITE = """
import pytest
tries = []
def is_first_try(name):
    tries.append(name)
    return tries.count(name) == 1
@pytest.fixture
def leak():
    yield
    raise OSError("leak")
def test_passes(subtests):
    for _ in range(9):
        with subtests.test(): pass
def test_teardown(leak): pass
def test_both(leak): assert 0
@pytest.mark.xfail(run=False)
def test_never_runs(): pass
@pytest.mark.flaky(reruns=2)
def test_flaky(): assert not is_first_try("flaky")
@pytest.mark.flaky(reruns=2)
def test_always_fails(): assert 0
@pytest.mark.flaky(reruns=2)
def test_then_skips():
    assert not is_first_try("skips")
    pytest.skip()
"""


def test_pytest_writes_several_cases_for_one_test(tmp_path):
    (tmp_path / "test_a.py").write_text(PYTEST_SUITE)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--junitxml=a.xml"], cwd=tmp_path)
    assert outcomes(judged(tmp_path / "a.xml")) == {
        "passed": "test_passes",
        "error": "test_teardown",
        "failed": "test_both test_always_fails test_then_skips",
        "xfailed": "test_never_runs",
        "flaky": "test_flaky",
    }
    results = [event for event in read_junit(tmp_path / "a.xml") if isinstance(event, Result)]
    assert [each.id for each in results if "leak" in each.teardown] == [
        "test_a::test_teardown",
        "test_a::test_both",
    ]
    assert [each.id for each in results if not each.ran] == ["test_a::test_never_runs"]


def test_a_test_that_pytest_ran_twice_is_not_flaky(tmp_path):
    xml = b'<testsuite name="pytest" tests="2"><testcase name="a"/><testcase name="a"/></testsuite>'
    assert outcomes(judged(tmp_path / "a.xml", xml)) == {"passed": "a a#2"}


def test_no_case_with_a_failure_passes_whatever_else_it_says(tmp_path):
    chance = random.Random(1)
    attributes = ["", 'status="run"', 'status="notrun"', 'status="disabled"', 'result="skipped"']
    others = ["<skipped/>", '<skipped type="pytest.xfail"/>', "<flakyFailure/>", "<rerunError/>"]
    failures = [
        "<failure/>",
        '<error type="nightrig.skipped"/>',
        '<error message="failed on teardown with"/>',
    ]
    for _ in range(200):
        cases = [chance.sample(others, chance.randrange(2)) for _ in range(chance.randrange(1, 4))]
        chance.choice(cases).insert(chance.randrange(2), chance.choice(failures))
        body = "".join(
            f'<testcase name="a" {chance.choice(attributes)}>{"".join(c)}</testcase>' for c in cases
        )
        xml = f'<testsuite name="{chance.choice(["pytest", "other"])}">{body}</testsuite>'
        assert judged(tmp_path / "a.xml", xml.encode()).verdict == "fail", xml
