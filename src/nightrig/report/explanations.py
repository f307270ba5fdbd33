"""Selects and words the explanations of failures, once for every kind of report."""

from collections.abc import Iterator
from dataclasses import dataclass

from nightrig.report.text import counted, label
from nightrig.values.explanation import BUGS, Explanation, OperatorEvidence
from nightrig.values.result import JobResult


@dataclass(frozen=True)
class FaultyOperator:
    """Holds one operator that was proved to be at fault, with the tests that it explains."""

    evidence: OperatorEvidence
    tests: tuple[str, ...]

    @property
    def title(self) -> str:
        return f"{label(self.evidence.operator)} explains {counted(len(self.tests), 'test')}"


def faulty_operators(job: JobResult) -> list[FaultyOperator]:
    """Returns the job's faulty operators, those with the most tests first. A call with a script is shown."""
    found: dict[str, list[tuple[OperatorEvidence, str]]] = {}
    for explanation in job.explanations:
        for each in explanation.evidence:
            if each.fault in BUGS:
                found.setdefault(each.operator, []).append((each, explanation.test))
    operators = []
    for pairs in found.values():
        best = max((each for each, _ in pairs), key=lambda each: (bool(each.script), bool(each.reproducer)))
        operators.append(FaultyOperator(best, tuple(test for _, test in pairs)))
    return sorted(operators, key=lambda each: -len(each.tests))


def operators_sentence(job: JobResult) -> str:
    """Returns a sentence such as `2 operators explain 41 of 43 failures`, or nothing if none does."""
    explained = sum(each.kind == "operator" for each in job.explanations)
    if not explained:
        return ""
    names = {name for each in job.explanations for name in each.operators}
    known = {each.test for each in job.explanations if each.kind == "operator"}
    total = sum(test.status == "new" or test.id in known for test in job.tests)
    verb = "explains" if len(names) == 1 else "explain"
    return f"{counted(len(names), 'operator')} {verb} {explained:,} of {counted(total, 'failure')}"


def summary_for(explanation: Explanation, run: str) -> str:
    """Returns the summary, with the run in which it was found if that is not `run`."""
    ruled_out = f" Ruled out: {'; '.join(explanation.ruled_out)}." if explanation.ruled_out else ""
    origin = f" (Found in run {explanation.run}.)" if explanation.run != run else ""
    return explanation.summary + ruled_out + origin


def evidence_details(evidence: OperatorEvidence) -> list[tuple[str, str]]:
    """Returns the name and text of each thing that is known about the call."""
    line = evidence.line
    if evidence.backward:
        line = (
            f"{line} (its backward, {evidence.backward})"
            if line
            else f"the backward node {evidence.backward}"
        )
    known = {"call": evidence.call, "from": line, "fault": evidence.message, "script": evidence.reproducer}
    return [(name, text) for name, text in known.items() if text]


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    """Yields the whole explanation as text."""
    yield label(explanation.test)
    yield f"{explanation.kind}: {explanation.summary}"
    yield from (f"  after: {label(each)}" for each in explanation.after)
    yield from (f"  ruled out: {each}" for each in explanation.ruled_out)
    for evidence in explanation.evidence:
        yield ""
        yield from (f"  {name + ':':<8}{label(text, 1000)}" for name, text in evidence_details(evidence))
        if evidence.script:
            yield ""
            yield from (f"    {line}".rstrip() for line in evidence.script.splitlines())
        elif evidence.fault in BUGS and not evidence.reproducer:
            yield "  No script was found that shows the fault outside the test."
