"""The comparison of two results of a job."""

import random

import pytest
from msgspec.structs import replace

from nightrig.judge.diff import JobSide, diff_job, pair_jobs
from nightrig.report.diff import diff_markdown
from nightrig.values.diff import RunDiff
from nightrig.values.events import Check, Infrastructure, Problem, Result, Table
from nightrig.values.result import Change
from nightrig.values.suite import Timeouts
from support.judging import attempt, judged, lock_of

T = "test_a.py::test_t"
STEADY = {"test_a.py::test_steady": "passed"}


def side(outcomes, *extra, lock=None, **options):
    lock = lock or lock_of()
    return JobSide(judged(attempt(STEADY | outcomes, *extra), lock, **options), lock)


def one(outcome):
    return side({T: outcome} if outcome else {})


@pytest.mark.parametrize(
    ("before", "after", "worse", "listed"),
    [
        ("passed", "passed", None, set()),
        ("passed", ["failed", "passed"], None, set()),
        ("passed", "failed", "broken", {"broken"}),
        ("passed", "xfailed", "broken", {"broken"}),
        ("passed", "not_run", "broken", {"broken"}),
        ("xpassed", "crashed", "broken", {"broken"}),
        ("passed", "skipped", "skipped", {"skipped"}),
        ("passed", Result(T, "xfailed", ran=False), "skipped", {"skipped"}),
        ("passed", None, "vanished", {"vanished"}),
        ("failed", "failed", None, set()),
        ("failed", "passed", None, {"fixed"}),
        ("failed", "skipped", None, {"skipped"}),
        ("failed", None, None, {"vanished"}),
        ("failed", "error", None, {"changed"}),
        ("failed", Result(T, "failed", message="KeyError: x"), None, {"changed"}),
        ("failed", "crashed", "crashed", {"crashed", "changed"}),
        ("failed", Result(T, "failed", message="ValueError: failed", crash="1-1"), "crashed", {"crashed"}),
        ("failed", Result(T, "failed", message="ValueError: failed", teardown="leak"), "broken", {"broken"}),
        ("error", "timeout", "crashed", {"crashed", "changed"}),
        ("xfailed", "crashed", "crashed", {"crashed"}),
        ("crashed", "failed", None, {"changed"}),
        ("crashed", "crashed", None, set()),
        ("skipped", "failed", "broken", {"broken"}),
        (None, "passed", None, {"added"}),
        (None, "failed", "broken", {"added", "broken"}),
        (Result(T, "passed", 1), Result(T, "passed", 1.9), None, set()),
        (Result(T, "passed", 0.01), Result(T, "passed", 0.1), None, set()),
        (Result(T, "passed", 1), Result(T, "passed", 3), None, {"slower"}),
        (
            Result(T, "passed", used_device=True),
            Result(T, "passed", used_device=False),
            "left_device",
            {"left_device"},
        ),
        (Result(T, "passed", used_device=True), Result(T, "passed"), "left_device", {"left_device"}),
    ],
)
def test_each_change_of_one_test(before, after, worse, listed):
    diff = diff_job(one(before), one(after))
    names = ("broken", "fixed", "skipped", "vanished", "added", "left_device", "crashed", "changed", "slower")
    assert {name for name in names if getattr(diff, name)} == listed
    assert (diff.worse, diff.verdict) == (({T: worse}, "fail") if worse else ({}, "pass"))


def test_no_result_is_worse_than_itself_and_a_lost_pass_always_is():
    draw = random.Random(16)
    kinds = ["passed", "failed", "error", "crashed", "timeout", "skipped", "xfailed", "xpassed", None]
    for _ in range(50):
        first, second = (
            {f"t.py::t{n}": kind for n in range(8) if (kind := draw.choice(kinds))} for _ in "ab"
        )
        assert diff_job(side(first), side(first)).verdict == "pass"
        lost = {t for t in first if first[t].endswith("passed") and not second.get(t, "").endswith("passed")}
        assert lost <= diff_job(side(first), side(second)).worse.keys()


def test_a_failure_that_only_got_another_id_is_not_worse():
    failure = {"test_a.py::test_old": "failed"}
    assert diff_job(side(failure), side({"test_a.py::test_new": "failed"})).verdict == "pass"
    assert diff_job(side(failure), side({"test_a.py::test_new": "crashed"})).verdict == "fail"
    twice = {"test_a.py::test_new": "failed", "test_a.py::test_copy": "failed"}
    assert diff_job(side(failure), side(twice)).verdict == "fail"
    collected = diff_job(side({"test_b.py": "error"}), side({"test_b.py::test_x": "failed"}))
    assert (collected.verdict, collected.fixed, collected.vanished) == ("pass", ("test_b.py",), ())


def test_a_job_that_was_cut_short_has_not_lost_its_tests():
    before = one("passed")
    dead = diff_job(before, side({T: None}, Infrastructure("the device stopped")))
    assert (dead.verdict, dead.worse, dead.problems) == ("error", {}, ("the device stopped",))
    unbuilt = diff_job(before, side({}, Check("install", "no")))
    assert (unbuilt.verdict, unbuilt.broken, unbuilt.vanished) == ("fail", ("nightrig::install",), ())
    chosen = diff_job(before, side({}, whole=False))
    assert (chosen.verdict, chosen.vanished) == ("pass", ())
    never_run_before = diff_job(side({}, whole=False), one("failed"))
    assert (never_run_before.verdict, never_run_before.added) == ("pass", ())


def test_a_reason_of_the_job_counts_only_if_it_is_new():
    low, lower = (side({}, Problem(f"coverage is {share}%")) for share in (80, 79))
    assert diff_job(low, lower).verdict == "pass"
    assert diff_job(side({}), lower).problems == ("coverage is 79%",)
    assert diff_job(side({}), lower).verdict == "fail"


def test_operators_and_the_keys_of_a_lock():
    def table(add, gelu, mm):
        rows = ("add", add), ("gelu", gelu), ("mm", mm)
        return Table("Operator support: forward, eager", ("operator", "float16"), rows)

    before = side({}, table("unsupported", "passed", "passed"), lock=lock_of(env={"A": "1"}))
    lock = replace(lock_of(env={"A": "2"}, timeout=Timeouts(test=5)), torch="2.14.0")
    diff = diff_job(before, side({}, table("passed", "wrong", "passed (CPU fallback)"), lock=lock))
    assert [cell.operator for cell in diff.support_gained] == ["add"]
    assert [cell.operator for cell in diff.support_lost] == ["gelu", "mm"]
    assert (diff.verdict, len(diff.problems)) == ("fail", 1)
    assert diff.changes == (
        Change("torch", "2.13.0", "2.14.0"),
        Change("suite env.A", "1", "2"),
        Change("suite timeout.test", "1800", "5"),
    )
    text = diff_markdown(RunDiff(before="a", after="b", verdict="fail", jobs=(diff,)), "v1", "v2")
    assert "- `add` in float16 (forward, eager): was unsupported, now passed" in text
    assert "the operator mm ran on the device, and now falls back to the CPU" in text


def test_a_device_is_compared_with_the_cpu_under_the_ids_of_each():
    def job(device, outcome):
        test = f"t.py::TestOps{device.upper()}::test_add_{device}_float32"
        used = Result("t.py::test_x", "passed", used_device=device != "cpu" or None)
        return side({test: outcome, used.id: used}, lock=lock_of(device))

    diff = diff_job(job("cpu", "passed"), job("npu", "failed"))
    assert (diff.broken, diff.vanished, diff.added) == (("t.py::TestOpsNPU::test_add_npu_float32",), (), ())
    assert diff_job(job("npu", "passed"), job("cpu", "passed")).verdict == "pass"


def test_jobs_are_paired_across_versions_only_where_that_is_clear():
    def jobs(*cells):
        return {
            cell: dict(zip(("device", "torch", "cann", "suite"), cell.split("-"), strict=True))
            for cell in cells
        }

    before = jobs("npu-12-8-timm", "npu-12-9-timm", "npu-12-8-smoke", "cpu-12-0-smoke")
    after = jobs("npu-13-8-timm", "npu-13-9-timm", "npu-13-9-smoke", "xpu-12-0-smoke")
    assert pair_jobs(before, after) == {
        "npu-13-8-timm": "npu-12-8-timm",
        "npu-13-9-timm": "npu-12-9-timm",
        "npu-13-9-smoke": "npu-12-8-smoke",
    }
    assert pair_jobs(jobs("npu-11-8-timm", "npu-12-8-timm"), jobs("npu-13-8-timm")) == {}
