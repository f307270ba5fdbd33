"""Selects and words the explanations of failures, once for every kind of report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nightrig.report.text import counted, decoded_id, label
from nightrig.values.explanation import BUGS, FAULT_WORDS, Explanation, OperatorEvidence
from nightrig.values.result import JobResult, TestResult

_OPERATORS = 10
_SUMMARIES_PER_GROUP = 6


@dataclass(frozen=True)
class FaultyOperator:
    """Holds one operator that was proved to be at fault, with the tests that it explains."""

    evidence: OperatorEvidence
    tests: tuple[str, ...]

    @property
    def title(self) -> str:
        return f"{label(self.evidence.operator)} {FAULT_WORDS[self.evidence.fault]}"

    def details(self) -> list[tuple[str, str]]:
        return [("fails", named_tests(self.tests)), *evidence_details(self.evidence)]


def _without_known(job: JobResult) -> list[Explanation]:
    """Returns the job's explanations, except those of known failures, which would hide the new ones."""
    known = {test.id for test in job.tests if test.status == "known"} if job.explanations else set()
    return [each for each in job.explanations if each.test not in known]


def faulty_operators(job: JobResult, *, with_known: bool = False) -> list[FaultyOperator]:
    """Returns the job's faulty operators, those with the most tests first. A call with a script is shown."""
    found: dict[str, list[tuple[OperatorEvidence, str]]] = {}
    for explanation in job.explanations if with_known else _without_known(job):
        for each in explanation.evidence:
            if each.fault in BUGS:
                found.setdefault(each.operator, []).append((each, explanation.test))
    operators = []
    for pairs in found.values():
        best = max((each for each, _ in pairs), key=lambda each: (bool(each.script), bool(each.reproducer)))
        operators.append(FaultyOperator(best, tuple(test for _, test in pairs)))
    return sorted(operators, key=lambda each: -len(each.tests))[:_OPERATORS]


def operators_sentence(job: JobResult) -> str:
    """Returns a sentence such as `2 operators explain 41 of 43 failures`, or nothing if none does."""
    explained = {each.test: each.operators for each in _without_known(job) if each.kind == "operator"}
    if not explained:
        return ""
    names = {name for operators in explained.values() for name in operators}
    total = sum(test.status == "new" or test.id in explained for test in job.tests)
    verb = "explains" if len(names) == 1 else "explain"
    return f"{counted(len(names), 'operator')} {verb} {len(explained):,} of {counted(total, 'failure')}"


def summary_of(explanation: Explanation) -> str:
    """Returns the summary, with what was ruled out, and with the run that found it if that is another."""
    ruled_out = f" Ruled out: {'; '.join(explanation.ruled_out)}." if explanation.ruled_out else ""
    origin = f" (Found in run {explanation.run}.)" if explanation.carried else ""
    return explanation.summary + ruled_out + origin


def of_tests(job: JobResult, tests: Sequence[TestResult]) -> list[Explanation]:
    """Returns the job's explanations of these tests."""
    members = {test.id for test in tests} if job.explanations else set()
    return [each for each in job.explanations if each.test in members]


def group_summaries(job: JobResult, tests: Sequence[TestResult]) -> Iterator[str]:
    """Yields each explanation of a group's tests. One that holds for only some of them says for which."""
    explained: dict[str, list[str]] = {}
    for each in of_tests(job, tests):
        explained.setdefault(summary_of(each), []).append(each.test)
    for summary, ids in sorted(explained.items(), key=lambda pair: -len(pair[1]))[:_SUMMARIES_PER_GROUP]:
        yield summary if len(ids) == len(tests) else f"for {named_tests(ids)}: {summary}"


def named_tests(ids: Sequence[str]) -> str:
    more = f" and {len(ids) - 1:,} more" if len(ids) > 1 else ""
    return label(decoded_id(ids[0]), 200) + more


def evidence_details(evidence: OperatorEvidence) -> list[tuple[str, str]]:
    """Returns the name and text of each thing that is known about the call."""
    line = evidence.line
    if evidence.backward:
        line = (
            f"{line} (its backward, {evidence.backward})"
            if line
            else f"the backward node {evidence.backward}"
        )
    known = {
        "call": evidence.call,
        "from": line,
        "fault": evidence.message.removeprefix("result: "),
        "script": evidence.reproducer,
    }
    return [(name, text) for name, text in known.items() if text]


def explanation_lines(explanation: Explanation) -> Iterator[str]:
    """Yields the whole explanation as text."""
    yield label(explanation.test)
    yield f"{explanation.kind}: {summary_of(explanation)}"
    yield from (f"  after: {label(each)}" for each in explanation.after)
    for evidence in explanation.evidence:
        yield ""
        yield from (f"  {name + ':':<8}{label(text, 1000)}" for name, text in evidence_details(evidence))
        if evidence.script:
            yield ""
            yield from (f"    {line}".rstrip() for line in evidence.script.splitlines())
        elif evidence.fault in BUGS and not evidence.reproducer:
            yield "  There is no script for this call."
