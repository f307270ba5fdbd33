"""What `run --bisect` found reaches the right groups, also from a run of the first release."""

from nightrig.flow.culprits import BisectedTest, Culprits, with_culprits
from nightrig.values.base import decode
from nightrig.values.result import Group, JobResult

JOB = JobResult("j", {}, "fail", groups=(Group("numerics", ("a", "b", "known"), "not close", new=2),))


def test_a_culprit_is_not_spread_over_tests_that_were_not_tried():
    found = BisectedTest("torch")
    (group,) = with_culprits(JOB, Culprits(by_test={"a": found})).groups
    assert (group.culprit, group.bisect_notes) == ("for a: torch", ("No culprit was proved for b.",))
    (group,) = with_culprits(JOB, Culprits(by_test={"a": found, "b": found})).groups
    assert (group.culprit, group.bisect_notes) == ("torch", ())


def test_no_culprit_of_the_first_release_is_lost():
    stored = b'{"format": 1, "by_signature": {"not close": "torch", "an older signature": "numpy"}}'
    job = with_culprits(JOB, decode(stored, Culprits, "culprits.json"))
    assert job.groups[0].culprit == "torch" and "only one test" in job.groups[0].bisect_notes[0]
    assert job.notes == ("Bisecting a test that failed with `an older signature` found: numpy",)
