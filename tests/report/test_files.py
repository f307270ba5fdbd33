import json
from pathlib import Path
from xml.etree import ElementTree

import junitparser
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nightrig.report import findings, json_output, junit, markdown, write_reports
from nightrig.report.support import model_of, support_table
from nightrig.values.base import decode
from nightrig.values.events import Crash, Result
from nightrig.values.result import Group, RunResult, TestResult
from support.example_runs import HOSTILE, job_of, night, passing, run_of, saturated

PIECES = st.sampled_from([*HOSTILE, *"`|<>*_[]\\\n &#"]) | st.text(max_size=3)
TEXTS = st.lists(PIECES, min_size=1, max_size=4).map("".join)


def xml_of(run):
    return ElementTree.fromstring(b"".join(junit.render(run, Path())))


def summary(run, *limit):
    return markdown.summary(run, findings.views(run), *limit)


def test_junit_is_red_for_what_is_new_and_for_a_lost_job(tmp_path):
    write_reports(night(), tmp_path)
    xml = junitparser.JUnitXml.fromfile(str(tmp_path / "junit.xml"))
    red = [case.name for suite in xml for case in suite if case.is_failure or case.is_error]
    assert red == ["job", "test_layer_norm[a b]", "test_conv"]
    assert (xml.tests, xml.failures, xml.errors) == (32, 1, 2)


def test_junit_keeps_known_failures_and_both_tries_of_a_flake():
    xml = xml_of(night())
    assert "FFT is not written yet" in xml.find(".//*[@name='test_old']/skipped").get("message")
    (first_try,) = xml.find(".//*[@name='test_race']")
    assert (first_try.tag, first_try.findtext("stackTrace")) == ("flakyFailure", "Traceback: race")


@pytest.mark.parametrize(
    "run", [run_of(verdict="error"), run_of(job_of("a", passing(1)), verdict="error", cancelled=True)]
)
def test_junit_of_an_empty_or_cancelled_run_is_red(run):
    assert len(xml_of(run).findall(".//error")) == 1


@pytest.mark.parametrize("size", [3, 25_000])
def test_json_reads_back(size):
    run = run_of(job_of("big", passing(size)), job_of("empty", []), *saturated(HOSTILE[6]).jobs)
    data = b"".join(json_output.render(run, Path()))
    assert decode(data, RunResult, "run.json") == run
    assert b"##[" not in data
    assert {"id", "outcome", "message"} <= json.loads(data)["jobs"][0]["tests"][0].keys()


def test_json_is_written_last(tmp_path):
    (tmp_path / "report.html").mkdir()
    with pytest.raises(IsADirectoryError):
        write_reports(night(), tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "junit.xml",
        "summary.md",
        "issues.md",
        "report.html",
    }


@settings(derandomize=True, deadline=None, max_examples=60)
@given(TEXTS)
def test_any_text_stays_text(text):
    def structure(run):
        page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(summary(run))
        tokens = [child for token in page for child in token.children or [token]]
        return [token.type for token in tokens if token.type not in ("text", "code_inline")]

    assert len(xml_of(saturated(text)).findall(".//testcase")) == 6
    assert structure(saturated(f"x{text}")) == structure(saturated("x"))


def test_the_summary_has_the_verdict_causes_commands_and_tables():
    text = summary(night())
    for part in ("FAIL", "numerics: accuracy", "--test test_ops.py::test_conv", "| resnet18 | 3.1x |"):
        assert part in text
    assert "| ops | ✅ 5/5 | - | 🟡 22/25 |" in text


@pytest.mark.parametrize("limit", [0, 3000, markdown.LIMIT])
def test_the_summary_keeps_to_its_limit(limit):
    tests = [TestResult(f"{n}{'测' * 3000}", "failed", "试" * 3000, status="new") for n in range(10)]
    groups = (Group("unknown", tuple(test.id for test in tests), new=10),)
    text = summary(run_of(*(job_of(f"job{n}", tests, groups=groups) for n in range(100))), limit)
    assert len(text.encode()) <= limit
    assert text.count("```") % 2 == 0
    assert not limit or ("FAIL" in text and "Cut short" in text)


@pytest.mark.parametrize(
    ("test", "model"),
    [
        ("tests/test_models.py::test_model_forward[1-resnet18]", "resnet18"),
        ("test.py::TestBenchmark::test_hf_Bert_large_eval_npu", "hf_Bert_large"),
        ("tests/models/bert/test_modeling_bert.py::BertTest::test_x", "bert"),
        ("a.py::test_load_model[True-float16-bert-base]", "bert-base"),
        ("tests/models/bert/test_modeling_bert.py", "bert"),
        ("test_ops.py::test_reduce[mean-numpy]", ""),
        ("test_nn.py::TestNNCPU::test_batchnorm_eval_cpu", ""),
        ("a.py::test_plain", ""),
    ],
)
def test_models_are_read_from_ids(test, model):
    assert model_of(test) == model


def test_support_by_model():
    tests = [
        TestResult("test_models.py::f[1-vit]", "failed", "", status="known"),
        TestResult("test_models.py::f[1-vgg]", "passed", ""),
    ]
    assert "| vgg | ✅ 1/1 |\n| vit | ❌ 0/1 |" in support_table(run_of(job_of("timm", tests)), by="model")
    assert "names a model" in support_table(run_of(job_of("ops", passing(1))), by="model")


def test_a_job_with_a_failed_check_or_only_some_tests_does_not_look_whole():
    passed = TestResult("test_models.py::f[vgg]", "passed", "")
    check = TestResult("nightrig::torch", "failed", "another torch", status="new")
    part = job_of("timm", [passed], partial=True)
    for job in (job_of("timm", [check, passed]), part):
        assert "| vgg | ⚠️ 1/1 |" in support_table(run_of(job), by="model")
    assert "1 job ran only part of the tests" in summary(run_of(part))


def test_a_groups_claims_go_only_to_the_tests_that_they_hold_for():
    tests = [
        TestResult("old", "failed", "", status="new", since="night-1"),
        TestResult("tonight", "failed", "", status="new"),
        TestResult("listed", "failed", "", status="known", since="night-0"),
    ]
    group = Group("device", ("old", "tonight", "listed"), control="only on the device", culprit="torch")
    view = findings.view(job_of("job", tests, groups=(group,)))
    assert dict(view.known[0].remarks()) == {"since": "night-0"}
    assert dict(view.new[0].remarks()) == {
        "control": "only on the device",
        "since": "night-1 (1 of them; the rest began later)",
        "culprit": "torch",
    }


def test_a_crash_that_was_retried_is_shown_once_with_its_core():
    first = Crash(name="1", test="t", cause="SIGSEGV", signature="s", core="core.zst")
    second = Crash(name="2", test="t", cause="SIGSEGV", signature="s")
    test = TestResult("t", "crashed", "", crash="2", earlier=(Result("t", "crashed", crash="1"),))
    view = findings.view(job_of("job", [test], crashes=(first, second)))
    assert (view.new[0].crash, view.stray_crashes) == (first, [])
