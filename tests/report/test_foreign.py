import datetime
import json

import pytest

from nightrig.judge import judge_job
from nightrig.judge.triage import load_rules
from nightrig.report import write_job_junit
from nightrig.report.foreign import read_junit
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
