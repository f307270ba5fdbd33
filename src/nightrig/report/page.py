"""Writes `report.html`, one file that needs no network. Its list of tests and its links need JavaScript."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from nightrig.report import commands, explanations, findings, html_pages, page_data, support, text
from nightrig.report.findings import FailureGroup, JobView
from nightrig.report.issue_text import issue_text, issue_title
from nightrig.report.page_evidence import JobEvidence, stacks_of
from nightrig.values.result import FAILING, Cause, JobResult, Night, RunResult

_GROUPS = 120
_NIGHTS = 14
_ISSUE_BUDGET = 1_500_000
"""The page holds this many characters of issue texts. For the rest, it points to `issues.md`."""


def render(run: RunResult, folder: Path) -> Iterator[bytes]:
    """Yields the page: its HTML, then the data of every test, then the script that searches that data."""
    stored, runs_folder = bool(run.location), _runs_folder(run, folder)
    run, jobs = commands.located(run, folder), findings.views(run)
    style, script = html_pages.assets("report.css"), html_pages.assets("report.js")
    troubled = [view for view in jobs if view.needs_attention]
    evidence = {job.id: JobEvidence(run, job, folder) for job in run.jobs}
    yield (
        _template()
        .render(
            run=run,
            jobs=jobs,
            numbers={view.job.id: number for number, view in enumerate(jobs)},
            troubled=troubled,
            groups=max(2, _GROUPS // max(1, len(troubled))),
            statuses=findings.statuses(jobs),
            matrix=_matrix(run, jobs),
            evidence=evidence,
            causes={cause.id: cause for cause in run.causes},
            issues=_IssueTexts(run, jobs),
            stored=stored,
            runs_folder=runs_folder,
            style=style,
            policy=html_pages.policy(style, script),
        )
        .encode()
    )
    for data in page_data.documents(run, jobs, evidence):
        # Without any "<", the data cannot close its script element.
        yield b'<script type="application/json">' + data.replace(b"<", rb"\u003c") + b"</script>\n"
    yield f"<script>{script}</script>\n</body>\n</html>\n".encode()


def _runs_folder(run: RunResult, folder: Path) -> str:
    """Returns the relative address of the folder that holds the other nights, or nothing if none is known."""
    if f"/{run.id}/parts/" in run.location:
        return "../../../"
    return "../" if run.location or folder.name == run.id else ""


class _IssueTexts:
    """Gives out the issue texts of a run's causes, until the budget is used."""

    def __init__(self, run: RunResult, jobs: Sequence[JobView]) -> None:
        self._run, self._jobs = run, jobs
        self._room = _ISSUE_BUDGET

    def take(self, cause: Cause) -> tuple[str, str] | None:
        """Returns the issue's title and body."""
        if self._room <= 0:
            return None
        body = issue_text(self._run, cause, self._jobs)
        self._room -= len(body)
        return issue_title(cause), body


@functools.cache
def _template() -> jinja2.Template:
    environment = html_pages.environment()
    environment.globals |= {"commands": commands, "explanations": explanations, "findings": findings}
    environment.globals |= {"bar_parts": _bar_parts, "nights": _nights, "address": _address}
    environment.globals |= {"stacks_of": stacks_of, "cause_title": page_data.cause_title}
    environment.globals["operators_of"] = _operators_of
    environment.filters |= {"prose": _prose, "test_name": lambda id: text.label(text.decoded_id(id))}
    return environment.get_template("report.html.j2", globals={"OUTCOMES": text.OUTCOMES})


def _prose(sentence: str, limit: int = 2000) -> Markup:
    """Returns a sentence as escaped HTML, with the parts in backticks as code."""
    pieces = text.spans(text.readable(text.clip(sentence, limit)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if code else piece for piece, code in pieces)


def _address(**values: str) -> str:
    """Returns a link within the page. `assets/report.js` lists the keys."""
    return "#" + urlencode(values)


def _operators_of(job: JobResult, groups: Sequence[FailureGroup]) -> list[explanations.FaultyOperator]:
    """Returns the faulty operators that explain a test of these groups."""
    operators = explanations.faulty_operators(job, with_known=True)
    tests = {test.id for group in groups for test in group.tests} if operators else set()
    return [operator for operator in operators if tests.intersection(operator.tests)]


def _matrix(run: RunResult, jobs: Sequence[JobView]) -> tuple[list[str], dict[str, dict[str, list[JobView]]]]:
    """Returns the matrix's columns, and each suite's jobs by column."""
    columns = support.columns(run.jobs)
    rows: dict[str, dict[str, list[JobView]]] = defaultdict(dict)
    for view in jobs:
        rows[view.job.axes.get("suite", view.job.id)].setdefault(columns[view.job.id], []).append(view)
    return list(dict.fromkeys(columns.values())), dict(sorted(rows.items()))


def _bar_parts(view: JobView) -> Iterator[tuple[str, float, float]]:
    """Yields the kind, start and width (in percent) of each part of a job's bar. A tiny part still shows."""
    counts = Counter(view.job.counts)
    sizes = {
        "new": findings.size(view.new),
        "known": findings.size(view.known),
        "flaky": counts["flaky"],
        "passed": counts["passed"] + counts["xpassed"],
        "skipped": counts["skipped"] + counts["xfailed"],
    }
    weights = {kind: max(size, sum(sizes.values()) / 50) for kind, size in sizes.items() if size}
    start = 0.0
    for kind, weight in weights.items():
        width = 100 * weight / sum(weights.values())
        yield kind, round(start, 2), round(width, 2)
        start += width


def _nights(run: RunResult, job: JobResult) -> list[Night]:
    """Returns the job's trend, which ends with this run. It is empty without history."""
    if not job.comparison or not job.comparison.trend:
        return []
    failing = sum(job.counts.get(outcome, 0) for outcome in FAILING)
    executed = sum(number for outcome, number in job.counts.items() if outcome not in ("skipped", "not_run"))
    return [*job.comparison.trend, Night(run.id, job.verdict, job.torch, executed, failing)][-_NIGHTS:]
