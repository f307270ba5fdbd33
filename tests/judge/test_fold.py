import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.judge import exit_code, judge_job, judge_run
from nightrig.judge.attempts import preceding, progress_of
from nightrig.judge.shards import done_by_others
from nightrig.judge.triage import load_rules
from nightrig.values.attempt import Shard
from nightrig.values.events import (
    Begin,
    Check,
    Collected,
    Crash,
    End,
    Exit,
    Facts,
    Infrastructure,
    Met,
    Problem,
    Result,
    RunnerStarted,
    Table,
    event_line,
    parse_events,
)
from nightrig.values.result import JobResult
from support.judging import TODAY, attempt, judged, lock_of, outcomes, statuses

GOOD = {"a": "passed"}


@pytest.mark.parametrize(
    ("tries", "outcome", "earlier"),
    [
        (None, "not_run", []),
        (["failed", "passed"], "flaky", ["failed"]),
        (["crashed", "timeout", "passed"], "flaky", ["crashed", "timeout"]),
        (["failed", "crashed"], "crashed", ["failed"]),
        (["failed", "skipped"], "failed", []),
        (["failed", "not_run"], "failed", []),
        (["failed", "xfailed"], "failed", []),
        (["crashed", Result("t", "passed", ran=False)], "crashed", []),
        (["failed", "xfailed", "xpassed"], "flaky", ["failed"]),
        ([Result("t", "error", ran=False), "skipped"], "error", []),
        ([Result("t", "xfailed", teardown="OSError: leak")], "error", []),
        ([Result("t", "error", teardown="OSError"), "passed"], "flaky", ["error"]),
        ([Result("t", "error", teardown="OSError", shared_teardown=True), "passed"], "error", []),
        (["not_run", "passed"], "passed", []),
        (["not_run", "not_run"], "not_run", []),
        (["passed", "error"], "error", ["passed"]),
        (["skipped", "not_run"], "skipped", []),
    ],
)
def test_tries_fold_to_one_outcome(tries, outcome, earlier):
    job = judged(attempt(GOOD | {"t": tries}))
    assert outcomes(job) == {"a": "passed", "t": outcome}
    assert [each.outcome for each in job.tests[1].earlier] == earlier
    assert job.verdict == ("pass" if outcome in ("passed", "flaky", "skipped") else "fail")


def test_a_flaky_test_shows_its_failure_and_fails_only_on_request():
    events = attempt({"t": ["failed", "passed"]})
    assert judged(events).tests[0].message == "ValueError: failed"
    assert judged(events, lock_of(fail_on_flaky=True)).verdict == "fail"
    assert judged(events, lock_of(fail_on_flaky=True), "known: {tests: t}").verdict == "pass"


@pytest.mark.parametrize(
    "tests", [{}, {"a": "skipped"}, {"test_a.py": "error"}], ids=["none", "skipped", "known-import-error"]
)
def test_a_job_that_executed_nothing_fails(tests):
    job = judged(attempt(tests), baseline="known: {tests: '*'}")
    assert job.verdict == "fail"
    assert "no test was executed" in job.reasons[0]


def test_min_tests_is_the_effective_suites():
    from nightrig.values.suite import Variation

    varied = {"by_device": {"accelerator": Variation(min_tests=2)}}
    assert judged(attempt(GOOD), lock_of("cpu", **varied)).verdict == "pass"
    assert judged(attempt(GOOD), lock_of("npu", **varied)).verdict == "fail"
    assert judged(attempt({}), lock_of(min_tests=0)).verdict == "pass"


def test_no_baseline_absorbs_a_check_or_a_problem():
    everything = "known: {tests: ['*', 'nightrig::build'], outcome: [crashed, not_run]}"
    job = judged([Begin(attempt="a"), Check("build", "no wheel"), Exit()], baseline=everything)
    assert (job.verdict, statuses(job), job.reasons) == ("fail", {"nightrig::build": "new"}, ())
    job = judged(attempt(GOOD, Problem("SIGSEGV at exit")), baseline=everything)
    assert (job.verdict, job.reasons) == ("fail", ("SIGSEGV at exit",))


def test_a_check_stands_after_a_resume_only_if_it_tainted_results():
    again = attempt(GOOD, name="a2")
    mended = judged([Begin(attempt="a1"), Check("build", "no wheel"), Exit(), *again])
    assert mended.verdict == "pass"
    assert "no wheel" in mended.notes[0]
    assert judged(attempt(GOOD, Check("torch", "replaced"), end=None) + again).verdict == "fail"


TROUBLES = {
    "no end": {"end": None},
    "no exit": {"exit": None},
    "cancelled": {"end": None, "exit": Exit(cancelled=True)},
    "engine": {"exit": Exit(error="the engine went away")},
    "memory": {"end": None, "exit": Exit(out_of_memory=True)},
}


@pytest.mark.parametrize("trouble", TROUBLES.values(), ids=TROUBLES)
def test_an_interruption_is_an_error_until_a_later_attempt_finishes(trouble):
    first = attempt({"a": "passed", "b": None}, **trouble)
    job = judged(first)
    assert (job.verdict, job.interrupted, statuses(job), job.groups) == ("error", True, {}, ())
    assert job.counts == {"passed": 1, "not_run": 1}
    second = attempt({"a": None, "b": "passed"}, name="a2")
    assert judged(first + second).verdict == "pass"
    assert judged(second + first).verdict == "error"
    assert judged(attempt({"a": "failed", "b": None}, **trouble)).verdict == "fail"


def test_tests_left_by_a_dead_chip_are_not_new_failures():
    job = judged(attempt({"a": "passed", "b": "not_run"}, Infrastructure("chip 3 is dead")))
    assert (job.verdict, job.reasons) == ("error", ("chip 3 is dead",))


def test_a_job_without_events_never_reported():
    job = judged([])
    assert job.verdict == "error"
    assert "never reported" in job.reasons[0]


def shard(test, *path, total=2, **options):
    return attempt({test: "passed"}, name=f"{test}{path}", shards=path, total=total, **options)


def test_every_shard_must_be_there_at_every_level():
    leaves = [
        shard("a", (1, 2), (1, 2), total=3),
        shard("b", (1, 2), (2, 2), total=3),
        shard("c", (2, 2), total=3),
    ]
    assert judged(itertools.chain(*leaves)).verdict == "pass"
    reasons = [judged(itertools.chain(*two)).reasons for two in itertools.combinations(leaves, 2)]
    assert reasons == [
        ("shard 2/2 never reported",),
        ("shard 1/2 part 2/2 never reported",),
        ("shard 1/2 part 1/2 never reported",),
    ]


def test_an_empty_shard_is_missed_too():
    assert judged(shard("a", (1, 2), total=1)).verdict == "error"


def test_shards_must_agree_and_cover():
    assert "same tests" in judged(shard("a", (1, 2)) + shard("b", (2, 2), digest="other")).reasons[0]
    assert "1 of the 2" in judged(shard("a", (1, 2)) + shard("a", (2, 2))).reasons[0]


def test_a_resume_may_split_differently_or_follow_a_failed_start():
    start = [Begin(attempt="0"), Infrastructure("no image"), Exit()]
    halves = shard("a", (1, 2)) + shard("b", (2, 2))
    assert judged(start + shard("a", (1, 4), end=None) + halves).verdict == "pass"
    assert judged(start + shard("a", (1, 2))).verdict == "error"


def test_a_part_answers_for_its_share_alone():
    lock = lock_of("npu", min_tests=2, expect=("ready",))
    job = judged(shard("a", (1, 2), end=End()), lock, part=Shard(1, 2))
    assert (job.verdict, job.partial) == ("pass", True)
    assert judged(shard("a", (1, 2), (1, 2)), lock, part=Shard(1, 2)).verdict == "error"
    assert judged(shard("a", (2, 2)), lock, part=Shard(1, 2)).verdict == "error"


def test_chosen_tests_drop_the_whole_job_rules_but_must_run():
    lock = lock_of("npu", min_tests=50, expect=("ready",))
    assert judged(attempt(GOOD, total=50, end=End()), lock, whole=False).verdict == "pass"
    assert judged(attempt({"a": "skipped"}), lock, whole=False).verdict == "fail"


def test_the_same_attempt_counts_once_even_if_one_copy_is_older():
    events = attempt({"a": ["failed", "passed"], "b": "failed"}, Crash("c", "SIGSEGV", "s", child=True))
    for copies in (events + events, events[:3] + events, events + events[:3]):
        assert judged(copies) == judged(events)


def test_attempts_that_only_share_a_name_both_count():
    assert judged(attempt(GOOD) + attempt({"a": "failed"})).verdict == "fail"


def test_device_and_output_are_judged_over_all_shards():
    lock = lock_of("npu", expect=("one", "two"))
    first = shard("a", (1, 2), end=End(True, ("one",)))
    assert judged(first + shard("b", (2, 2), end=End(False, ("two",))), lock).verdict == "pass"
    job = judged(first + shard("b", (2, 2)), lock)
    assert (job.verdict, job.reasons) == ("fail", ("the output never matched `two` (expect)",))
    assert "never touched the npu" in judged(attempt(GOOD, end=End()), lock_of("npu")).reasons[0]
    assert judged(attempt(GOOD, end=End()), lock_of("npu", uses_device=False)).verdict == "pass"


def test_what_an_interrupted_attempt_met_still_counts():
    lock, resumed = lock_of("npu", expect=("one",)), attempt({"a": None}, name="a2", end=End())
    assert judged(attempt(GOOD, Met(True, ("one",)), end=None) + resumed, lock).verdict == "pass"
    assert judged(attempt(GOOD, end=None) + resumed, lock).verdict == "fail"


def test_a_lost_problem_is_not_a_pass():
    assert judged(attempt(GOOD, end=End(faults=1))).verdict == "error"


@pytest.mark.parametrize(
    ("outcome", "verdict"), [("passed", "pass"), ("skipped", "fail"), ("failed", "fail")]
)
def test_another_tools_results(outcome, verdict):
    job = judge_job("x", {}, None, attempt({"a": outcome}, end=End()), rules=load_rules(None), today=TODAY)
    assert (job.verdict, job.reproducible) == (verdict, False)


def test_tables_facts_and_time_merge():
    one = Table("ops", ("op", "f16"), (("add", "ok"), ("mul", "ok")))
    two = Table("ops", ("op", "f32", "f16"), (("add", "wrong", ""),))
    job = judged(
        attempt(GOOD, one, Facts({"torch": "2"}), time=10, exit=Exit(20), facts={"chips": "0"})
        + attempt(GOOD, two, name="a2", time=15, exit=Exit(30), facts={"chips": "1"})
        + attempt(GOOD, name="a3", time=100, exit=Exit(101))
    )
    assert job.tables == (Table("ops", ("op", "f16", "f32"), (("add", "ok", "wrong"), ("mul", "ok", ""))),)
    assert (job.facts, job.duration) == ({"chips": "0, 1", "torch": "2"}, 21)


@pytest.mark.parametrize(
    ("verdicts", "cancelled", "verdict", "code"),
    [
        (["pass", "pass"], False, "pass", 0),
        (["pass", "error"], False, "error", 3),
        (["fail", "error"], False, "fail", 1),
        ([], False, "error", 3),
        (["pass"], True, "error", 130),
        (["fail"], True, "fail", 130),
    ],
)
def test_a_runs_verdict(verdicts, cancelled, verdict, code):
    run = judge_run("r", [JobResult("j", {}, each, {"passed": 2}) for each in verdicts], cancelled=cancelled)
    assert (run.verdict, exit_code(run)) == (verdict, code)
    assert run.counts.get("passed", 0) == 2 * len(verdicts)


def test_progress_for_a_resume():
    events = (
        attempt({"a": "failed", "b": "not_run", "c": None}, shards=[(1, 2)], end=None)
        + attempt({"d": "skipped"}, name="a2", shards=[(2, 2)])
        + attempt({"c": "passed"}, name="a3", purpose="control")
    )
    assert {path: (each.done, each.finished) for path, each in progress_of(events).items()} == {
        (Shard(1, 2),): (("a",), False),
        (Shard(2, 2),): (("d",), True),
    }


def test_only_the_shards_of_the_same_split_do_a_shards_tests():
    events = attempt({"a": "passed"}, shards=[(1, 2)]) + attempt({"b": "passed"}, name="a2", shards=[(2, 2)])
    assert done_by_others(events, (Shard(2, 2),)) == ("a",)
    assert done_by_others(events, (Shard(2, 8),)) == ()


def test_preceding_is_the_process_of_the_first_failure():
    tries = [RunnerStarted(), Result("b", "passed"), Result("c", "skipped"), Result("t", "failed")]
    events = attempt(GOOD, *tries, RunnerStarted(), Result("t", "failed"))
    assert preceding(events, "t") == ("b", "c")
    assert preceding(events, "b") == ()


FAULTS = ["failed", "error", "crashed", "timeout", "not_run", None, "no end", "engine", "chip", "at exit"]


@st.composite
def bad_jobs(draw):
    """The events of a sharded job with one fault."""
    count, fault = draw(st.integers(1, 3)), draw(st.sampled_from(FAULTS))
    place, events = draw(st.integers(1, count)), []
    for index in range(1, count + 1):
        tests, extra, options = {f"a{index}": "passed", f"b{index}": "passed"}, [], {}
        if index == place and fault in TROUBLES:
            options = TROUBLES[fault]
        elif index == place and fault == "chip":
            tests[f"b{index}"], extra = None, [Infrastructure("dead chip")]
        elif index == place and fault == "at exit":
            extra = [Crash("c", "SIGSEGV", "s"), Problem("died at exit", "c")]
        elif index == place:
            tests[f"b{index}"] = fault
        events += attempt(tests, *extra, name=str(index), shards=[(index, count)], total=2 * count, **options)
    return events


@settings(derandomize=True, max_examples=300, deadline=None)
@given(bad_jobs(), st.data())
def test_no_loss_or_truncation_turns_a_bad_job_green(events, data):
    lost = data.draw(st.sets(st.sampled_from(range(len(events)))))
    # A fault that belongs to no test is told twice, and is not missed if both lines are gone.
    kept = [event for place, event in enumerate(events) if place not in lost or isinstance(event, Crash)]
    text = b"".join(map(event_line, kept))
    for size in (len(text), data.draw(st.integers(0, len(text)))):
        assert judged(parse_events(text[:size].splitlines(keepends=True))).verdict != "pass"


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.permutations(range(4)))
def test_a_green_job_needs_every_line(order):
    events = [event for index in order for event in shard(f"t{index}", (index + 1, 4), total=4)]
    assert judged(events).verdict == "pass"
    for place, event in enumerate(events):
        assert isinstance(event, Begin | Collected | Result | End | Exit)
        assert judged(events[:place] + events[place + 1 :]).verdict != "pass"


def test_a_pass_in_another_attempt_does_not_undo_a_finished_failure():
    first = attempt({"a": "failed", "b": ["failed", "passed"], "c": "passed"})
    job = judged(first + attempt({"a": "passed", "b": "passed", "c": "failed"}, name="a2"))
    assert outcomes(job) == {"a": "failed", "b": "flaky", "c": "failed"}


def test_only_a_test_that_ran_counts_for_min_tests():
    tests = {"a": "xfailed", "b": Result("b", "xfailed", ran=False), "c": Result("c", "error", ran=False)}
    job = judged(attempt(tests), lock_of(min_tests=2), "known: {tests: c}")
    assert job.reasons == ("only 1 executed, and min_tests is 2",)


def with_use(**tests):
    """Each test is a list of tries, and each try an outcome with its use of the device."""
    return {
        name: [Result(name, outcome, used_device=used) for outcome, used in tries]
        for name, tries in tests.items()
    }


@pytest.mark.parametrize(
    ("tries", "verdict", "on_device"),
    [
        ([("passed", True)], "pass", 1),
        ([("passed", False)], "fail", 0),
        ([("passed", None)], "fail", 0),
        ([("skipped", True)], "fail", 0),
        ([("xfailed", True)], "pass", 0),
        ([("failed", False), ("passed", True)], "pass", 0),
    ],
)
def test_device_use_is_judged_from_tests_and_not_from_the_process(tries, verdict, on_device):
    events = attempt(with_use(a=[("passed", False)], b=tries), Met(True), end=End(True))
    job = judged(events, lock_of("npu"))
    assert (job.verdict, job.passed_on_device, job.tests[1].used_device) == (verdict, on_device, tries[-1][1])
    assert (judged(events).verdict, judged(events).passed_on_device) == ("pass", None)


def test_device_use_of_a_whole_attempt_counts_only_where_tests_have_no_evidence():
    resumed = attempt(with_use(b=[("passed", False)]), name="a2", end=End())
    assert judged(attempt(GOOD, Met(True), end=None) + resumed, lock_of("npu")).verdict == "pass"
    assert judged(attempt({}, Met(True), end=None) + resumed, lock_of("npu")).verdict == "fail"
    assert judged(attempt(GOOD), lock_of("npu")).passed_on_device is None


def test_min_device_tests():
    def reasons(tests, least, device="npu", **options):
        lock = lock_of(device, min_device_tests=least, uses_device=False, min_tests=0)
        return " ".join(judged(attempt(tests), lock, **options).reasons)

    passed, failed = ("passed", True), ("failed", True)
    tests = with_use(a=[passed], b=[failed, passed], c=[("passed", False)], d=[failed], e=[("passed", None)])
    assert reasons(tests, 2) == reasons(tests, 3, "cpu") == reasons(tests, 3, whole=False) == ""
    assert reasons(tests, 3) == "only 2 passed on the npu device, and min_device_tests is 3"
    assert "cannot observe" in reasons(GOOD, 1)
    assert "only 0 passed" in reasons({}, 1)


def test_a_retry_that_falls_back_to_the_cpu_leaves_the_failure():
    job = judged(attempt(with_use(t=[("failed", True), ("passed", False)])), lock_of("npu"))
    assert (job.verdict, outcomes(job)) == ("fail", {"t": "failed"})


def test_use_that_cannot_be_observed_is_a_note_but_never_meets_a_floor():
    events = attempt(GOOD, end=End(device_used=None))
    job = judged(events, lock_of("npu"))
    assert (job.verdict, "cannot observe" in job.notes[0]) == ("pass", True)
    assert judged(events, lock_of("npu", min_device_tests=1)).verdict == "fail"


def test_a_death_that_nothing_refers_to_fails_the_job():
    job = judged(attempt(GOOD, Crash("c", "SIGSEGV", "s")))
    assert job.reasons == ("the runner died outside any test: SIGSEGV",)


def test_a_crash_leaves_device_use_in_doubt_but_not_green():
    events = attempt({"t": "crashed"}, Crash("c", "SIGSEGV", "s", "t"), end=End())
    job = judged(events, lock_of("npu"), "known: {tests: t, outcome: crashed}")
    assert (job.verdict, "one that crashed may have" in job.reasons[0]) == ("fail", True)


def test_a_shard_may_be_empty_but_not_the_selection():
    def verdict(total):
        return judged(attempt({}, shards=[(1, 2)], total=total), part=Shard(1, 2)).verdict

    assert (verdict(1), verdict(0)) == ("pass", "fail")


def test_a_pass_that_may_have_come_after_the_loss_of_the_chip_does_not_count():
    events = attempt(
        {"a": "passed", "b": "passed", "c": ["failed", "passed"]}, Infrastructure("lost", ("b", "c"))
    )
    assert outcomes(judged(events)) == {"a": "passed", "b": "not_run", "c": "failed"}
    assert progress_of(events)[()].done == ("a", "c")
