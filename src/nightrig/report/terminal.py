"""Prints the summary at the end of a run. It stays a few screens long, however many tests failed."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from nightrig.report import commands, explanations, findings
from nightrig.report.findings import FailureGroup, JobView
from nightrig.report.stacks import short_stack
from nightrig.report.text import counted, decoded_id, disarm, elapsed, headline, label, readable
from nightrig.values.events import Crash, Table
from nightrig.values.result import CHECK_PREFIX, JobResult, RunResult, TestResult

_STYLES = {"pass": "bold green", "fail": "bold red", "error": "bold yellow"}
_GROUPS = 30
_TESTS = 40
_LISTED = 10
_STACK_LINES = 8
_LOG_LINES = 12
_SCRIPT_LINES = 30
_ROWS = 25
_JOBS = 50


def print_summary(run: RunResult, folder: Path, *, stderr: bool = False) -> None:
    run = commands.located(run, folder)
    stream = sys.stderr if stderr else sys.stdout
    # Lines are not wrapped: commands must paste whole, and GitHub obeys "::" at the start of a line.
    console = Console(file=stream, soft_wrap=True)
    with console.capture() as capture:
        console.print(Text("\n").join(_lines(run, folder)))
    stream.write(disarm(capture.get()).encode(console.encoding, "backslashreplace").decode(console.encoding))
    stream.flush()


def _lines(run: RunResult, folder: Path) -> Iterator[Text]:
    jobs = findings.views(run)
    yield from _failures(run, jobs)
    yield from _section("Known failures", "bold", _known(jobs))
    for title, entries in findings.lists(jobs).items():
        style = "bold green" if title == "Fixed" else "bold yellow"
        yield from _section(title, style, _entries(run, entries, repro=title == "Flaky"))
    for job in run.jobs[:_JOBS]:
        for table in job.tables[:_LISTED]:
            yield from _section(f"{label(table.title)}: {findings.table_source(job)}", "bold", _table(table))
    yield from _section("Jobs", "bold", _jobs(jobs))
    notes = findings.notes(run)
    yield from _listed([Text(f"  note: {_indented(note)}", "dim") for note in notes], _JOBS)
    yield Text()
    verdict = findings.verdict_word(run), _STYLES[run.verdict]
    yield Text.assemble(verdict, "  ", findings.verdict_sentence(run, jobs))
    yield Text(f"Report: {label(str(folder / 'report.html'), 4096)}")
    if run.location != str(folder):
        yield Text(f"Stored: {label(run.location, 4096)}")


def _section(title: str, style: str, lines: Iterable[Text]) -> list[Text]:
    body = list(lines)
    return [Text(), Text(title, style), *body] if body else []


def _listed(lines: Sequence[Text], limit: int = _LISTED) -> Iterator[Text]:
    yield from lines[:limit]
    yield from _more(len(lines) - limit, "  ")


def _more(number: int, indent: str) -> Iterator[Text]:
    if number > 0:
        yield Text(f"{indent}... and {number:,} more", "dim")


def _indented(message: str) -> str:
    return "\n      ".join(label(line, 1000) for line in readable(message[:8000]).strip().split("\n")[:12])


def _command(command: str, indent: str = "      ") -> Iterator[Text]:
    if command:
        yield Text(indent + command, "cyan")


def _failures(run: RunResult, jobs: Sequence[JobView]) -> Iterator[Text]:
    """Yields the failures. Each job gets equal room, so that one with many failures hides no other."""
    troubled = [job for job in jobs if job.needs_attention]
    groups = max(2, _GROUPS // max(1, len(troubled)))
    tests = max(1, _TESTS // max(1, sum(min(groups, len(job.new)) for job in troubled)))
    for view in troubled[:_GROUPS]:
        job, new = view.job, findings.size(view.new)
        title = f"{job.verdict.upper()} {findings.job_name(job)}"
        yield Text()
        yield Text(title + (f": {counted(new, 'new failure')}" if new else ""), _STYLES[job.verdict])
        yield from _listed([Text(f"  {_indented(reason)}", "yellow") for reason in job.reasons])
        if job.verdict != "pass" and not new:
            yield from _command(commands.repro(run, job))
        if job.comparison and view.shows_changes:
            yield Text(f"  changed since {label(job.comparison.previous)}:")
            yield from _listed([Text(f"    {findings.change_text(change)}") for change in view.changes])
        yield from _operators(job)
        for finding in view.new[:groups]:
            yield from _finding(run, finding, tests)
        if rest := view.new[groups:]:
            yield Text(f"  ... and {findings.size(rest):,} more in {counted(len(rest), 'group')}", "dim")
        for crash in view.stray_crashes[:3]:
            yield Text(f"  {findings.crash_line(crash)}")
            yield from _crash(run, job, crash)
    if len(troubled) > _GROUPS:
        yield Text(f"\n... and {counted(len(troubled) - _GROUPS, 'more job')}", "dim")


def _operators(job: JobResult) -> Iterator[Text]:
    """Yields the operators that were proved to be at fault, each with its call and its script."""
    if sentence := explanations.operators_sentence(job):
        yield Text(f"  {sentence}", "bold")
    for operator in explanations.faulty_operators(job):
        yield Text()
        yield Text(f"  {operator.title}", "bold red")
        for name, detail in operator.details():
            yield Text.assemble((f"    {name}: ", "dim"), label(detail, 600))
        script = readable(operator.evidence.script).splitlines()[:_SCRIPT_LINES]
        yield from (Text(f"      {label(line, 600)}", "cyan") for line in script if line)


def _finding(run: RunResult, finding: FailureGroup, limit: int) -> Iterator[Text]:
    yield Text()
    yield Text.assemble(
        "  ",
        (finding.title, "bold"),
        f" ({counted(len(finding.tests), 'test')})",
        (f"  cause {finding.group.id}" if finding.group.id else "", "dim"),
    )
    for name, remark in finding.remarks():
        yield Text.assemble((f"    {name}: ", "dim"), _indented(remark))
    for test in finding.tests[:limit]:
        yield Text.assemble("    ", (test.outcome.upper(), "red"), " ", label(decoded_id(test.id)))
        yield from _message(test)
        yield from _command(commands.repro(run, finding.job, test.id))
    yield from _more(len(finding.tests) - limit, "    ")
    if crash := finding.crash:
        yield from _crash(run, finding.job, crash)


def _message(test: TestResult) -> Iterator[Text]:
    """Yields a test's message. A failed set-up check also shows its fix and the end of its log."""
    if test.id.startswith(CHECK_PREFIX):
        message = _indented(test.message)
        yield Text(f"      {message}")
        said = {line.strip() for line in message.split("\n")}
        log = readable(test.detail[-8000:]).strip("\n").splitlines()[-_LOG_LINES:]
        yield from (Text(f"      | {label(line, 200)}", "dim") for line in log if line.strip() not in said)
    elif message := findings.failure_line(test):
        yield Text(f"      {message}")


def _crash(run: RunResult, job: JobResult, crash: Crash) -> Iterator[Text]:
    for kind, stack in (("Python", crash.python_stack), ("native", crash.native_stack)):
        if lines := short_stack(readable(stack)).strip("\n").splitlines():
            yield Text(f"    {kind} stack:", "dim")
            yield from (Text(f"      {label(line, 200)}") for line in lines[:_STACK_LINES])
            yield from _more(len(lines) - _STACK_LINES, "      ")
    if crash.note:
        yield Text(f"    {_indented(crash.note)}", "dim")
    yield from _command(commands.debug(run, job, crash), "    ")


def _known(jobs: Sequence[JobView]) -> Iterator[Text]:
    known = sorted((finding for job in jobs for finding in job.known), key=lambda each: -len(each.tests))
    for finding in known[:_LISTED]:
        first = finding.tests[0]
        yield Text.assemble(
            f"  {len(finding.tests):,} in {findings.job_name(finding.job)}, {finding.title}  ",
            (headline(first.reason or first.message, 120), "dim"),
        )
    yield from _more(findings.size(known[_LISTED:]), "  ")


def _entries(run: RunResult, entries: Sequence[tuple[JobResult, str, str]], *, repro: bool) -> Iterator[Text]:
    for job, id, remark in entries[:_LISTED]:
        where = f"  in {findings.job_name(job)}  {headline(remark, 160)}".rstrip()
        yield Text.assemble(f"  {label(decoded_id(id))}", (where, "dim"))
        if repro:
            yield from _command(commands.repro(run, job, id), "    ")
    yield from _more(len(entries) - _LISTED, "  ")


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row):
            widths[column] = max(widths.get(column, 0), cell_len(cell))
    padded = (
        (cell + " " * (widths[column] - cell_len(cell)) for column, cell in enumerate(row)) for row in rows
    )
    return [("  " + "  ".join(row)).rstrip() for row in padded]


def _table(table: Table) -> Iterator[Text]:
    header, *rows = _aligned(
        [[label(cell, 60) for cell in row[:20]] for row in (table.columns, *table.rows[:_ROWS])]
    )
    yield Text(header, "dim")
    yield from map(Text, rows)
    yield from _more(len(table.rows) - _ROWS, "  ")


def _jobs(jobs: Sequence[JobView]) -> Iterator[Text]:
    shown = jobs[:_JOBS]
    rows = [
        (
            view.job.verdict.upper(),
            findings.job_name(view.job),
            elapsed(view.job.duration),
            "; ".join(
                filter(None, [findings.job_tally(view.job), findings.status_tally(findings.statuses([view]))])
            ),
        )
        for view in shown
    ]
    for view, row in zip(shown, _aligned(rows), strict=True):
        line = Text(row)
        line.stylize(_STYLES[view.job.verdict], 2, 2 + len(view.job.verdict))
        yield line
    yield from _more(len(jobs) - _JOBS, "  ")
