"""Adds explanations to a judged job: those of this run, and those that earlier nights found."""

from collections.abc import Mapping

from msgspec.structs import replace

from nightrig.judge.triage import signature
from nightrig.values.explanation import Explanation
from nightrig.values.history import HistorySummary
from nightrig.values.result import FAILING, JobResult

_NOT_CARRIED = ("not_reproduced", "unexplained")


def with_explanations(
    job: JobResult, own: Mapping[str, Explanation], history: HistorySummary | None
) -> JobResult:
    """Returns the job with an explanation for each test that still fails in the way that was explained."""
    earlier = history.previous.explanations if history and history.previous else ()
    known = {each.test: _carried(each) for each in earlier if each.kind not in _NOT_CARRIED} | dict(own)
    explained = (test for test in job.tests if test.id in known and test.outcome in (*FAILING, "flaky"))
    fitting = (
        known[test.id] for test in explained if known[test.id].signature == signature(test, job.crashes)
    )
    return replace(job, explanations=tuple(fitting)) if known else job


def _carried(explanation: Explanation) -> Explanation:
    """Returns the explanation for a later run. The files of its scripts stay behind, but not their text."""
    evidence = tuple(replace(each, reproducer="") for each in explanation.evidence)
    return replace(explanation, carried=True, reproducer="", evidence=evidence)
