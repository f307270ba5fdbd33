"""What a gate makes of a job, its reference and its reruns."""

import pytest

from nightrig.judge.diff import JobSide
from nightrig.judge.gate import Reference, RerunSeries, Suspects, judge_gate
from nightrig.judge.triage import load_rules
from nightrig.values.events import Check, Infrastructure, Problem, Result
from support.judging import attempt, judged, lock_of, statuses

T = "test_a.py::test_t"
MAIN = {"test_a.py::test_steady": "passed", "test_a.py::test_red": "failed"}
LETTERS = {
    "p": "passed",
    "f": "failed",
    "s": "skipped",
    "c": "crashed",
    "o": Result(T, "failed", message="ImportError: another failure"),
    "n": Result(T, "not_run", message="this process did not collect it: it is gone"),
    "x": Result(T, "not_run", message="the job gave up"),
}


def gate(before, after, *extra, **reruns):
    """`reruns` gives a series, by its name in lower case, the events of each of its reruns."""
    then, now = (JobSide(judged(events), lock_of()) for events in (attempt(before), attempt(after, *extra)))
    suspects = Suspects(Reference("night", then), now)
    for name, events in reruns.items():
        suspects.read_reruns(RerunSeries[name.upper()], events)
    return judge_gate(suspects, load_rules(None))


def tries(letters, *extra):
    runs = (attempt({T: LETTERS[letter]}, *extra, name=str(number)) for number, letter in enumerate(letters))
    return [event for events in runs for event in events]


@pytest.mark.parametrize(
    ("now", "reruns", "verdict"),
    [
        ("f", {}, "fail"),
        ("f", {"change_alone": "fffff", "reference_alone": "ppppp"}, "fail"),
        ("f", {"change_alone": "ffp"}, "pass"),
        ("f", {"change_alone": "fffff", "reference_alone": "ppf"}, "pass"),
        # A result that is the same in every rerun alone may come from the missing tests before it.
        ("f", {"change_alone": "ppppp"}, "fail"),
        ("f", {"change_alone": "ppppp", "change_in_order": "p"}, "pass"),
        ("f", {"change_alone": "ppppp", "change_in_order": "ff", "reference_in_order": "pp"}, "fail"),
        ("f", {"change_alone": "fffff", "reference_alone": "fffff"}, "fail"),
        ("f", {"reference_alone": "fffff", "reference_in_order": "f"}, "pass"),
        # The reference must go wrong in the same way.
        ("f", {"reference_in_order": "o"}, "fail"),
        ("c", {"reference_alone": "pf", "reference_in_order": "f"}, "fail"),
        ("s", {"reference_alone": "pf", "reference_in_order": "f"}, "fail"),
        ("s", {"reference_in_order": "s"}, "pass"),
        ("f", {"change_in_order": "x", "reference_in_order": "x"}, "fail"),
        ("x", {"change_in_order": "p"}, "fail"),
        (None, {"reference_in_order": "n"}, "pass"),
        (None, {"reference_in_order": "x"}, "fail"),
        (None, {"reference_in_order": "f"}, "fail"),
    ],
)
def test_what_clears_a_test_that_passed_in_the_reference(now, reruns, verdict):
    after = MAIN | ({T: LETTERS[now]} if now else {})
    job = gate(MAIN | {T: "passed"}, after, **{name: tries(letters) for name, letters in reruns.items()})
    assert (job.verdict, list(job.worse)) == (verdict, [T] if verdict == "fail" else [])
    assert statuses(job)["test_a.py::test_red"] == "known"


def test_a_host_on_which_most_tests_fail_on_both_sides_is_an_error():
    job = gate({T: "passed"}, {T: "failed"}, reference_in_order=tries("f"))
    assert (job.verdict, job.worse) == ("error", {})


@pytest.mark.parametrize("fault", [Infrastructure("the device stopped"), Check("device", "it is not there")])
def test_a_rerun_with_a_fault_of_its_own_clears_nothing(fault):
    job = gate(MAIN | {T: "passed"}, MAIN | {T: "failed"}, reference_in_order=tries("f", fault))
    assert job.verdict == "fail"
    assert any("no rerun without the change" in note for note in job.notes)


@pytest.mark.parametrize(
    ("before", "after", "extra", "verdict"),
    [
        (MAIN, MAIN, [], "pass"),
        (MAIN, MAIN, [Infrastructure("the device stopped")], "error"),
        (MAIN, MAIN, [Problem("the runner died at exit")], "fail"),
        (MAIN, {}, [Check("backend-build", "it does not compile")], "fail"),
        (MAIN, {}, [], "fail"),
        ({}, {}, [], "fail"),
        ({"test_a.py": "error"}, {"test_a.py": "error"}, [], "fail"),
    ],
)
def test_a_job_with_a_fault_of_its_own_is_not_a_pass(before, after, extra, verdict):
    assert gate(before, after, *extra).verdict == verdict
