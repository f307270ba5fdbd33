"""What a repro found, as the extra key `repro` of its run.json and in words."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nightrig.report.text import counted, headline, label
from nightrig.repro.preview import change_text, section
from nightrig.repro.sightings import Sighting
from nightrig.values.base import Value
from nightrig.values.result import Change, RunResult

_LISTED = 20


class Comparison(Value, frozen=True):
    """One test, over all tries."""

    id: str
    recorded: str
    """The signature of its recorded failure; empty if it did not fail."""
    same: int
    other: int
    passed: int
    absent: int
    detail: str = ""
    """The signature of another failure, or why it did not run."""
    after: tuple[str, ...] = ()
    """If it passes alone, the tests that make it fail by running first."""


class Outcome(Value, frozen=True):
    run: str
    same_failure: bool
    """The recorded job failed, and each failure that was looked for came back at least once."""
    differences: tuple[Change, ...]
    tests: tuple[Comparison, ...]


class ReproResult(RunResult, frozen=True, kw_only=True):
    repro: Outcome


def compared(test: str, recorded: str, tries: Sequence[Sighting], after: Sequence[str] = ()) -> Comparison:
    kinds = Counter(each.kind for each in tries)
    detail = next((each.text for kind in ("other", "absent") for each in tries if each.kind == kind), "")
    counts = kinds["same"], kinds["other"], kinds["passed"], kinds["absent"]
    return Comparison(test, recorded, *counts, detail, tuple(after))


def lines(result: ReproResult) -> Iterator[str]:
    outcome = result.repro
    yield from section("Not the same as in the recorded run:", map(change_text, outcome.differences))
    tests = sorted(outcome.tests, key=lambda test: bool(test.same))
    yield "No answer: the tests did not get to run." if result.verdict == "error" else _conclusion(outcome)
    for test in tests[:_LISTED]:
        yield f"  {label(test.id)}: {_told(test)}"
        yield from (f"    {label(other)}" for other in test.after[-_LISTED:])
    if len(tests) > _LISTED:
        yield f"  ... and {len(tests) - _LISTED:,} more"


def _conclusion(outcome: Outcome) -> str:
    failed = [test for test in outcome.tests if test.recorded]
    back = sum(bool(test.same) for test in failed)
    if outcome.same_failure:
        return f"Reproduced: the same failure as in run {outcome.run}."
    if back:
        return f"Partly reproduced: {back:,} of the {len(failed):,} failures of run {outcome.run} came back."
    if not failed:
        return f"Nothing to compare: in run {outcome.run}, no test that was asked for failed."
    return f"Not reproduced: no failure of run {outcome.run} came back."


def _told(test: Comparison) -> str:
    tries = test.same + test.other + test.passed + test.absent
    other = "fails differently" if test.recorded else "fails now"
    kinds = {
        "the same failure": test.same,
        f"{other} ({headline(test.detail)})": test.other,
        "passed": test.passed,
        "did not run" + (f" ({headline(test.detail)})" if not test.other else ""): test.absent,
    }
    told = ", ".join(
        f"{text} in {count} of {tries} tries ({count / tries:.0%})" if tries > 1 else text
        for text, count in kinds.items()
        if count
    )
    if test.after:
        return f"depends on order. It passes alone; {told} after {counted(len(test.after), 'test')}:"
    return told
