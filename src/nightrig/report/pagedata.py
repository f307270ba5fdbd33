"""Every test, in the form that the page's script searches: JSON columns, a slice of a job at a time."""

from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from nightrig.report import commands
from nightrig.report.findings import JobView, failure_line
from nightrig.report.text import OUTCOMES, ends, label, readable
from nightrig.values.result import RunResult, TestResult

_TEXT_BUDGET = 6_000_000
"""Characters of tracebacks and output on one page. Past it, the page points to `run.json`."""

_SLICE = 20_000
_CODES = {outcome: str(number) for number, outcome in enumerate(OUTCOMES)}


class _Notable(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Equal ones are written once, so a wall of failures costs the page little more than as many passes."""

    status: str
    option: str | None = None
    """For the repro command. None stands for `--test` and the id in single quotes."""
    group: int = -1
    reason: str = ""
    since: str = ""
    crash: str = ""
    texts: tuple[tuple[str, str], ...] = ()
    cut: bool = False


def encoded(run: RunResult, jobs: Sequence[JobView]) -> Iterator[bytes]:
    """Jobs share the budget, and each hands on what it leaves."""
    budget = _TEXT_BUDGET
    sharers = sum(bool(view.new or view.known or view.flaky) for view in jobs)
    for number, view in enumerate(jobs):
        notable = _notable(view)
        if view.new or view.known or view.flaky:
            budget -= _add_texts(view, notable, budget // sharers)
            sharers -= 1
        job = {
            "job": number,
            "id": label(view.job.id),
            "simulated": view.job.simulated,
            "repro": commands.repro(run, view.job),
            "groups": [finding.title for finding in (*view.new, *view.known)],
        }
        for start in range(0, len(view.job.tests), _SLICE):
            yield msgspec.json.encode(job | _columns(view.job.tests[start : start + _SLICE], notable))


def _columns(tests: Sequence[TestResult], notable: dict[str, _Notable]) -> dict[str, object]:
    messages: dict[str, int] = {}
    distinct: dict[_Notable | None, int] = {}
    return {
        "ids": [test.id if test.id.isprintable() else label(test.id) for test in tests],
        "outcomes": "".join([_CODES[test.outcome] for test in tests]),
        "seconds": [round(test.duration, 2) if test.duration >= 0.005 else 0 for test in tests],
        "said": [messages.setdefault(test.message[:300], len(messages)) for test in tests],
        "messages": [readable(message) for message in messages],
        "noted": [distinct.setdefault(notable.get(test.id), len(distinct)) for test in tests],
        "notable": list(distinct),
    }


def _notable(view: JobView) -> dict[str, _Notable]:
    def entry(test: TestResult, status: str, group: int = -1) -> _Notable:
        option = commands.test_option(test.id)
        usual = test.id.isprintable() and option in (f"--test {test.id}", f"--test '{test.id}'")
        return _Notable(
            status, None if usual else option, group, label(test.reason), label(test.since), label(test.crash)
        )

    notable = {test.id: entry(test, "fixed") for test in view.fixed}
    notable |= {test.id: entry(test, "flaky") for test in view.flaky}
    for group, finding in enumerate((*view.new, *view.known)):
        status = "new" if group < len(view.new) else "known"
        notable |= {test.id: entry(test, status, group) for test in finding.tests}
    return notable


def _add_texts(view: JobView, notable: dict[str, _Notable], budget: int) -> int:
    """The first test of every group, then the rest, new before known. Returns how much was spent."""
    findings = (*view.new, *view.known)
    firsts = [finding.tests[0] for finding in findings]
    spent = 0
    for test in (*firsts, *view.flaky, *(test for finding in findings for test in finding.tests[1:])):
        if spent < budget:
            notable[test.id] = replace(notable[test.id], texts=tuple(texts(test)))
            spent += sum(len(text) for _, text in notable[test.id].texts)
        else:
            notable[test.id] = replace(notable[test.id], cut=True)
    return spent


def texts(test: TestResult) -> list[tuple[str, str]]:
    """All that a test said, each part with its title."""
    long_message = test.message if len(test.message) > 200 or "\n" in test.message.strip() else ""
    parts = [("Message", long_message), ("Traceback", test.detail), ("Output", test.output)]
    if test.was:
        parts.insert(0, ("Not the failure that the baseline recorded", failure_line(test)))
    if test.outcome == "flaky" and test.earlier:
        parts.clear()
    for number, earlier in enumerate(test.earlier, 1):
        said = "\n\n".join(filter(None, [earlier.message, earlier.detail, earlier.output]))
        parts.append((f"Try {number}: {earlier.outcome}", said))
    return [(title, readable(ends(text, 8000))) for title, text in parts if text]
