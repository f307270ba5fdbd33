"""Writes `report.html`, one file that needs no network. Only the list of all tests needs JavaScript."""

import base64
import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import jinja2
import msgspec
from markupsafe import Markup
from msgspec.structs import replace

from nightrig.report import commands, explanations, findings, support, text
from nightrig.report.findings import JobView, failure_line
from nightrig.report.text import OUTCOMES, ends, label, readable
from nightrig.values.result import FAILING, JobResult, Night, RunResult, TestResult

_ASSETS = Path(__file__).parent / "assets"
_POLICY = "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'"
_GROUPS = 120
_NIGHTS = 14


def render(run: RunResult, folder: Path) -> Iterator[bytes]:
    """Yields the page: its HTML, then the data of every test, then the script that searches that data."""
    run, jobs = commands.located(run, folder), findings.views(run)
    style, script = ((_ASSETS / name).read_text("utf-8") for name in ("report.css", "report.js"))
    troubled = [view for view in jobs if view.needs_attention]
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
            style=Markup(style),
            policy=f"{_POLICY}; style-src {_hash(style)}; script-src {_hash(script)}",
        )
        .encode()
    )
    for data in _test_data(run, jobs):
        # Without any "<", the data cannot close its script element.
        yield b'<script type="application/json">' + data.replace(b"<", rb"\u003c") + b"</script>\n"
    yield f"<script>{script}</script>\n</body>\n</html>\n".encode()


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.readable(value) if type(value) is str else value,
    )
    environment.globals |= {"commands": commands, "explanations": explanations, "findings": findings}
    environment.globals |= {"bar_parts": _bar_parts, "nights": _nights, "texts": texts}
    for function in (text.label, text.headline, text.clip, text.ends, text.counted, text.tally, text.elapsed):
        environment.filters[function.__name__] = function
    environment.filters |= {"number": "{:,}".format, "segment": functools.partial(quote, safe="")}
    environment.filters["prose"] = _prose
    return environment.get_template("report.html.j2", globals={"OUTCOMES": text.OUTCOMES})


def _prose(sentence: str, limit: int = 2000) -> Markup:
    """Returns a sentence as escaped HTML, with the parts in backticks as code."""
    pieces = text.spans(text.readable(text.clip(sentence, limit)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if code else piece for piece, code in pieces)


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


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
    crash: str = ""
    texts: tuple[tuple[str, str], ...] = ()
    cut: bool = False


def _test_data(run: RunResult, jobs: Sequence[JobView]) -> Iterator[bytes]:
    """Yields every test as JSON columns, in slices. Each job may use what earlier jobs left of the budget."""
    budget = _TEXT_BUDGET
    jobs_left = sum(bool(view.new or view.known or view.flaky) for view in jobs)
    for number, view in enumerate(jobs):
        details = _details(view)
        if view.new or view.known or view.flaky:
            budget -= _add_texts(view, details, budget // jobs_left)
            jobs_left -= 1
        job = {
            "job": number,
            "id": label(view.job.id),
            "simulated": view.job.simulated,
            "repro": commands.repro(run, view.job),
            "groups": [finding.title for finding in (*view.new, *view.known)],
        }
        for start in range(0, len(view.job.tests), _SLICE):
            yield msgspec.json.encode(job | _columns(view.job.tests[start : start + _SLICE], details))


def _columns(tests: Sequence[TestResult], details: dict[str, _TestDetails]) -> dict[str, object]:
    messages: dict[str, int] = {}
    distinct: dict[_TestDetails | None, int] = {}
    return {
        "ids": [test.id if test.id.isprintable() else label(test.id) for test in tests],
        "outcomes": "".join([_CODES[test.outcome] for test in tests]),
        "seconds": [round(test.duration, 2) if test.duration >= 0.005 else 0 for test in tests],
        "said": [messages.setdefault(test.message[:300], len(messages)) for test in tests],
        "messages": [readable(message) for message in messages],
        "noted": [distinct.setdefault(details.get(test.id), len(distinct)) for test in tests],
        "notable": list(distinct),
    }


def _details(view: JobView) -> dict[str, _TestDetails]:
    def entry(test: TestResult, status: str, group: int = -1) -> _TestDetails:
        option = commands.test_option(test.id)
        usual = test.id.isprintable() and option in (f"--test {test.id}", f"--test '{test.id}'")
        return _TestDetails(
            status, None if usual else option, group, label(test.reason), label(test.since), label(test.crash)
        )

    details = {test.id: entry(test, "fixed") for test in view.fixed}
    details |= {test.id: entry(test, "flaky") for test in view.flaky}
    for group, finding in enumerate((*view.new, *view.known)):
        status = "new" if group < len(view.new) else "known"
        details |= {test.id: entry(test, status, group) for test in finding.tests}
    return details


def _add_texts(view: JobView, details: dict[str, _TestDetails], budget: int) -> int:
    """Adds tracebacks and output, first for one test of each group. Returns the characters used."""
    groups = (*view.new, *view.known)
    firsts = [group.tests[0] for group in groups]
    spent = 0
    for test in (*firsts, *view.flaky, *(test for group in groups for test in group.tests[1:])):
        if spent < budget:
            details[test.id] = replace(details[test.id], texts=tuple(texts(test)))
            spent += sum(len(text) for _, text in details[test.id].texts)
        else:
            details[test.id] = replace(details[test.id], cut=True)
    return spent


def texts(test: TestResult) -> list[tuple[str, str]]:
    """Returns the titles and texts of a test's message, traceback, output and earlier tries."""
    long_message = test.message if len(test.message) > 200 or "\n" in test.message.strip() else ""
    parts = [("Message", long_message), ("Traceback", test.detail), ("Output", test.output)]
    if test.was:
        parts.insert(0, ("Not the failure that the baseline recorded", failure_line(test)))
    if test.outcome == "flaky" and test.earlier:
        parts.clear()
    for number, earlier in enumerate(test.earlier, 1):
        whole = "\n\n".join(filter(None, [earlier.message, earlier.detail, earlier.output]))
        parts.append((f"Try {number}: {earlier.outcome}", whole))
    return [(title, readable(ends(text, 8000))) for title, text in parts if text]
