"""Holds what `run --bisect` found for each test, and adds it to a job's groups of failures."""

from msgspec.structs import replace

from nightrig.errors import short_list
from nightrig.judge.first_bad import SOME_TESTS
from nightrig.values.base import FORMAT, Value
from nightrig.values.result import Group, JobResult

_NAMED_TESTS = 3


class BisectedTest(Value, frozen=True):
    """The answer for one test."""

    culprit: str = ""
    """The culprit in one line. It is empty if none was found."""
    notes: tuple[str, ...] = ()
    """What limits the answer, or why there is none."""


class Culprits(Value, frozen=True, kw_only=True):
    """The content of a job's `culprits.json`."""

    format: int = FORMAT
    by_signature: dict[str, str] = {}
    """Culprits from the first release, which did not record the test that it had bisected."""
    by_test: dict[str, BisectedTest] = {}

    def has_culprit(self, test: str) -> bool:
        return test in self.by_test and bool(self.by_test[test].culprit)

    def merged_with(self, later: "Culprits") -> "Culprits":
        return Culprits(
            by_signature=self.by_signature | later.by_signature, by_test=self.by_test | later.by_test
        )


def with_culprits(job: JobResult, culprits: Culprits) -> JobResult:
    """Returns the job with each culprit in its group. One whose signature no group has becomes a note."""
    signatures = {group.signature for group in job.groups}
    notes = (
        f"Bisecting a test that failed with `{signature}` found: {culprit}"
        for signature, culprit in culprits.by_signature.items()
        if signature not in signatures
    )
    groups = tuple(_with_culprit(group, culprits) for group in job.groups)
    return replace(job, groups=groups, notes=tuple(dict.fromkeys((*job.notes, *notes))))


def _with_culprit(group: Group, culprits: Culprits) -> Group:
    """Names the tests that each answer is for, unless it is for all new failures of the group."""
    answers: dict[BisectedTest, list[str]] = {}
    for test in group.tests:
        if test in culprits.by_test:
            answers.setdefault(culprits.by_test[test], []).append(test)
    found: list[str] = []
    notes: list[str] = []
    for answer, tests in answers.items():
        is_for_all = set(tests) >= set(group.tests[: group.new])
        prefix = "" if is_for_all else f"{SOME_TESTS}{short_list(tests, _NAMED_TESTS)}: "
        found += [prefix + answer.culprit] if answer.culprit else []
        notes += [prefix + note for note in answer.notes]
    if found and (unproved := [test for test in group.tests[: group.new] if not culprits.has_culprit(test)]):
        notes.append(f"No culprit was proved for {short_list(unproved, _NAMED_TESTS)}.")
    if not found and (old := culprits.by_signature.get(group.signature)):
        found.append(old)
        notes += ["The culprit was proved for only one test of this group."] if len(group.tests) > 1 else []
    if not found:  # An earlier night's culprit stays.
        return replace(group, bisect_notes=tuple(dict.fromkeys((*group.bisect_notes, *notes))))
    return replace(group, culprit="; ".join(found), bisect_notes=tuple(notes))
