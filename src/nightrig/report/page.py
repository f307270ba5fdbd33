"""`report.html`: one file that needs no network. Only the list of all tests needs its script."""

import base64
import functools
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import jinja2
from markupsafe import Markup

from nightrig.report import commands, findings, pagedata, support, text
from nightrig.report.findings import JobView
from nightrig.values.result import FAILING, JobResult, Night, RunResult

_ASSETS = Path(__file__).parent / "assets"
_POLICY = "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'"
_GROUPS = 120
_NIGHTS = 14


def render(run: RunResult, folder: Path) -> Iterator[bytes]:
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
    for data in pagedata.encoded(run, jobs):
        # With no "<" in it, nothing can end the element.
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
    environment.globals |= {"commands": commands, "findings": findings, "shares": _shares, "nights": _nights}
    environment.globals["texts"] = pagedata.texts
    for function in (text.label, text.headline, text.clip, text.ends, text.counted, text.tally, text.elapsed):
        environment.filters[function.__name__] = function
    environment.filters |= {"number": "{:,}".format, "segment": functools.partial(quote, safe="")}
    environment.filters["prose"] = _prose
    return environment.get_template("report.html.j2", globals={"OUTCOMES": text.OUTCOMES})


def _prose(sentence: str, limit: int = 2000) -> Markup:
    """What stands in backticks becomes code. Each piece is escaped by `format` or `join`."""
    pieces = text.spans(text.readable(text.clip(sentence, limit)))
    return Markup().join(Markup("<code>{}</code>").format(piece) if code else piece for piece, code in pieces)


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _matrix(run: RunResult, jobs: Sequence[JobView]) -> tuple[list[str], dict[str, dict[str, list[JobView]]]]:
    """The columns, and each suite's jobs by column."""
    columns = support.columns(run.jobs)
    rows: dict[str, dict[str, list[JobView]]] = defaultdict(dict)
    for view in jobs:
        rows[view.job.axes.get("suite", view.job.id)].setdefault(columns[view.job.id], []).append(view)
    return list(dict.fromkeys(columns.values())), dict(sorted(rows.items()))


def _shares(view: JobView) -> Iterator[tuple[str, float, float]]:
    """The parts of a job's bar: kind, start and width in percent. One failure in a million still shows."""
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
    """The job's trend, ending with this run; empty without history."""
    if not job.comparison or not job.comparison.trend:
        return []
    failing = sum(job.counts.get(outcome, 0) for outcome in FAILING)
    executed = sum(number for outcome, number in job.counts.items() if outcome not in ("skipped", "not_run"))
    return [*job.comparison.trend, Night(run.id, job.verdict, job.torch, executed, failing)][-_NIGHTS:]
