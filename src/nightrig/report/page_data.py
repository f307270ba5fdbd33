"""Writes the data of every test as compact JSON, which the page's script lists and searches."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from nightrig.report import commands, findings
from nightrig.report.findings import FailureGroup, JobView
from nightrig.report.page_evidence import CoreLink, JobEvidence
from nightrig.report.text import OUTCOMES, decoded_id, headline, label, readable
from nightrig.values.result import RunResult, TestResult

_TEXT_BUDGET = 6_000_000
"""The page holds this many characters of tracebacks and output. For the rest, it points to `run.json`."""

_SLICE = 20_000
_CODES = {outcome: str(number) for number, outcome in enumerate(OUTCOMES)}


class _TestDetails(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Holds what the page says of a failed, fixed or flaky test. Equal values are written only once."""

    status: str
    option: str | None = None
    """The option for the repro command. None means `--test` and the id in single quotes."""
    group: int = -1
    reason: str = ""
    since: str = ""
    said: str = ""
    """What the row shows in place of the message: a crash's place, or the failure of a flaky test."""
    core: CoreLink | None = None
    texts: tuple[tuple[str, str], ...] = ()
    cut: bool = False


def cause_title(finding: FailureGroup) -> str:
    """Returns the heading of a group. For a crash, it says where that happened."""
    return headline(finding.group.signature or finding.tests[0].message, 160) or finding.title


def documents(
    run: RunResult, jobs: Sequence[JobView], evidence: Mapping[str, JobEvidence]
) -> Iterator[bytes]:
    """Yields the list of jobs, and then their tests as columns, in slices.

    Each job may use what earlier jobs left of the budget for texts.
    """
    yield msgspec.json.encode([_job(run, view) for view in jobs])
    budget = _TEXT_BUDGET
    jobs_left = sum(bool(view.new or view.known or view.flaky) for view in jobs)
    for number, view in enumerate(jobs):
        details = _details(view, evidence[view.job.id])
        if view.new or view.known or view.flaky:
            budget -= _add_texts(view, evidence[view.job.id], details, budget // jobs_left)
            jobs_left -= 1
        for start in range(0, len(view.job.tests), _SLICE):
            columns = _columns(view.job.tests[start : start + _SLICE], details)
            yield msgspec.json.encode({"job": number} | columns)


def _job(run: RunResult, view: JobView) -> dict[str, object]:
    return {
        "id": label(view.job.id),
        "simulated": view.job.simulated,
        "repro": commands.repro(run, view.job),
        "groups": [_group(finding) for finding in (*view.new, *view.known)],
    }


def _group(finding: FailureGroup) -> dict[str, str]:
    found = (text for name, text in finding.remarks(with_history=False) if name != "hint")
    return {
        "cause": finding.group.id,
        "title": cause_title(finding),
        "began": findings.first_bad_text(finding.first_bad) if finding.first_bad else "",
        "words": label(" ".join([finding.title, *found]), 2000),
    }


def _columns(tests: Sequence[TestResult], details: dict[str, _TestDetails]) -> dict[str, object]:
    messages: dict[str, int] = {}
    distinct: dict[_TestDetails | None, int] = {}
    return {
        "ids": [test.id for test in tests],
        "names": {
            row: label(decoded_id(test.id), 2000)
            for row, test in enumerate(tests)
            if "\\" in test.id or not test.id.isprintable()
        },
        "outcomes": "".join([_CODES[test.outcome] for test in tests]),
        "seconds": [round(test.duration, 2) if test.duration >= 0.005 else 0 for test in tests],
        "said": [messages.setdefault(test.message[:300], len(messages)) for test in tests],
        "messages": [readable(message) for message in messages],
        "noted": [distinct.setdefault(details.get(test.id), len(distinct)) for test in tests],
        "notable": list(distinct),
    }


def _details(view: JobView, evidence: JobEvidence) -> dict[str, _TestDetails]:
    def entry(test: TestResult, status: str, group: int = -1) -> _TestDetails:
        option = commands.test_option(test.id)
        usual = test.id.isprintable() and option in (f"--test {test.id}", f"--test '{test.id}'")
        crash = evidence.crash_of(test)
        said = findings.first_failure(test) if status == "flaky" else ""
        return _TestDetails(
            status,
            None if usual else option,
            group,
            label(test.reason),
            label(test.since),
            (crash and evidence.place(test)) or said,
            evidence.core(crash) if crash else None,
        )

    details = {test.id: entry(test, "fixed") for test in view.fixed}
    details |= {test.id: entry(test, "flaky") for test in view.flaky}
    for group, finding in enumerate((*view.new, *view.known)):
        status = "new" if group < len(view.new) else "known"
        details |= {test.id: entry(test, status, group) for test in finding.tests}
    return details


def _add_texts(view: JobView, evidence: JobEvidence, details: dict[str, _TestDetails], budget: int) -> int:
    """Adds tracebacks and output, first for one test of each group. Returns the characters used."""
    groups = (*view.new, *view.known)
    firsts = [group.tests[0] for group in groups]
    spent = 0
    for test in (*firsts, *view.flaky, *(test for group in groups for test in group.tests[1:])):
        if spent < budget:
            details[test.id] = replace(details[test.id], texts=tuple(evidence.texts(test)))
            spent += sum(len(text) for _, text in details[test.id].texts)
        else:
            details[test.id] = replace(details[test.id], cut=True)
    return spent
