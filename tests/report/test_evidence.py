"""Every report shows device use, a changed failure, and a crash that failed no test."""

import pytest

from nightrig.report import write_reports
from nightrig.report.support import support_table
from nightrig.report.terminal import print_summary
from nightrig.values.events import Crash
from nightrig.values.result import TestResult
from support.example_runs import job_of, run_of


@pytest.fixture
def shown(tmp_path, capsys):
    def show(job):
        run = run_of(job)
        write_reports(run, tmp_path)
        print_summary(run, tmp_path)
        files = {name: (tmp_path / name).read_text() for name in ("summary.md", "report.html", "junit.xml")}
        return files | {"terminal": capsys.readouterr().out}

    return show


def passed(name, used_device):
    return TestResult(f"test_models.py::test_model[{name}]", "passed", "", used_device=used_device)


def test_summaries_say_how_many_passes_used_the_device(shown):
    reports = shown(job_of("job", [passed("a", True), passed("b", False)], passed_on_device=1))
    for name in ("summary.md", "report.html", "terminal"):
        assert "2 passed, 1 of them on the device" in reports[name]


def test_summaries_claim_nothing_where_device_use_cannot_be_observed(shown):
    assert not any("on the device" in text for text in shown(job_of("job", [passed("a", None)])).values())


def test_support_tables_count_only_passes_on_the_device():
    failed = TestResult("test_models.py::test_model[vit]", "failed", "no", status="new", used_device=False)
    run = run_of(job_of("job", [passed("resnet", True), passed("bert", False), failed]))
    assert "🟡 1/2 |" in support_table(run)
    by_model = support_table(run, "model")
    assert "| bert | not on the device |" in by_model
    assert "| resnet | ✅ 1/1 |" in by_model
    assert "| vit | ❌ 0/1 |" in by_model


def test_a_changed_failure_is_shown_beside_the_recorded_one(shown):
    test = TestResult("t.py::test_fft", "failed", "got NaN", status="new", was="failed: NotImplementedError")
    for text in shown(job_of("job", [test])).values():
        assert "was failed: NotImplementedError, now failed: got NaN" in text


def test_the_page_shows_a_traceback_once_if_the_message_quotes_it_below_a_headline(shown):
    quoted = "Traceback (most recent call last):\nOSError: peer closed"
    test = TestResult("t.py::t", "failed", f"rank 2 failed\n{quoted}", status="new", detail=quoted)
    markup = shown(job_of("job", [test]))["report.html"].partition("<script")[0]
    assert (markup.count("peer closed"), "rank 2 failed" in markup) == (1, True)


def test_a_child_s_crash_in_a_passing_test_is_in_every_report(shown):
    crash = Crash(
        "1-1", "SIGSEGV", "abc", test="t.py::test_loader", child=True, native_stack="#0 collate_batch"
    )
    job = job_of("job", [TestResult("t.py::test_loader", "passed", "")], crashes=(crash,))
    assert job.verdict == "pass"
    for text in shown(job).values():
        assert "in a child process" in text
        assert "collate_batch" in text
        assert "did not pass" not in text
