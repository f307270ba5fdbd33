"""Writes `summary.md`, which is also the step summary on GitHub."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.report import commands, explanations, findings, support
from nightrig.report.findings import FailureGroup, JobView
from nightrig.report.markup import block, code, escape, prose, table
from nightrig.report.stacks import short_stack
from nightrig.report.text import counted, decoded_id, elapsed, ends, headline, label
from nightrig.values.events import Crash
from nightrig.values.result import JobResult, RunResult

LIMIT = 1_000_000
"""GitHub drops a step summary of more than 1,048,576 bytes whole."""

_MARKS = {"pass": "✅", "fail": "❌", "error": "⚠️"}
_CUT = "*Cut short here: `report.html` has the rest.*\n\n"
_JOBS = 300
_GROUPS = 60
_TESTS = 5
_LISTED = 50
_ROWS = 200


def render(run: RunResult, folder: Path) -> Iterator[bytes]:
    """Yields `summary.md`."""
    yield summary(commands.located(run, folder), findings.views(run)).encode()


def summary(run: RunResult, jobs: Sequence[JobView], limit: int = LIMIT) -> str:
    """Returns the summary in at most `limit` bytes. A section may use the room that earlier ones left."""
    sections = [
        (1, _verdict(run, jobs)),
        (2, _grid(jobs)),
        (8, _failures(run, jobs)),
        (3, _lists(jobs)),
        (4, _tables(run)),
        (2, _support(run)),
    ]
    shares = sum(share for share, _ in sections)
    parts: list[str] = []
    for share, blocks in sections:
        parts.append(_within(blocks, limit * share // shares))
        limit -= len(parts[-1].encode())
        shares -= share
    return "".join(parts)


def _within(blocks: Iterator[str], room: int) -> str:
    """Joins as many whole blocks as fit, so that no code fence or table is left open."""
    if room < len(_CUT):
        return ""
    kept = []
    for text in blocks:
        room -= len(text.encode()) + 2
        if room < len(_CUT):
            kept.append(_CUT)
            break
        kept.append(f"{text}\n\n")
    return "".join(kept)


def _bullets(lines: Sequence[str], total: int = 0) -> str:
    shown = list(lines[:_LISTED])
    if (more := max(total, len(lines)) - _LISTED) > 0:
        shown.append(f"and {more:,} more")
    return "\n".join(f"- {line}" for line in shown)


def _name(job: JobResult) -> str:
    return code(job.id) + (" (simulated)" if job.simulated else "")


def _verdict(run: RunResult, jobs: Sequence[JobView]) -> Iterator[str]:
    yield f"# {_MARKS[run.verdict]} {findings.verdict_word(run)}: nightrig run {code(run.id)}"
    yield findings.verdict_sentence(run, jobs) + "."
    if notes := findings.notes(run):
        yield _bullets([prose(note, 600) for note in notes])


def _grid(jobs: Sequence[JobView]) -> Iterator[str]:
    rows = [
        [
            f"{_MARKS[view.job.verdict]} {view.job.verdict}",
            escape(findings.job_name(view.job)),
            escape(view.job.torch),
            findings.job_tally(view.job),
            findings.status_tally(findings.statuses([view])),
            elapsed(view.job.duration),
        ]
        for view in jobs[:_JOBS]
    ]
    if rows:
        yield table(["Verdict", "Job", "torch", "Tests", "Failures", "Time"], rows, len(jobs))


def _failures(run: RunResult, jobs: Sequence[JobView]) -> Iterator[str]:
    troubled = [view for view in jobs if view.needs_attention]
    groups = max(2, _GROUPS // max(1, len(troubled)))
    if troubled:
        all_passed = all(view.job.verdict == "pass" and not view.new for view in troubled)
        yield "## Crashes that failed no test" if all_passed else "## New failures"
    for view in troubled:
        job = view.job
        yield f"### {_MARKS[job.verdict]} {_name(job)}"
        if job.reasons:
            yield _bullets([prose(reason, 1000) for reason in job.reasons])
        if not view.new and job.reproducible:
            yield block(commands.repro(run, job), "sh")
        if job.comparison and view.shows_changes:
            yield f"Changed since {code(job.comparison.previous)}:"
            yield _bullets([code(findings.change_text(change)) for change in view.changes])
        yield from _operators(job)
        for finding in view.new[:groups]:
            yield from _finding(run, finding)
        if rest := view.new[groups:]:
            yield f"And {findings.size(rest):,} more in {counted(len(rest), 'group')}."
        for crash in view.stray_crashes[:3]:
            yield escape(findings.crash_line(crash))
            yield from _crash(run, job, crash)


def _operators(job: JobResult) -> Iterator[str]:
    if sentence := explanations.operators_sentence(job):
        yield f"**{sentence}.**"
    for operator in explanations.faulty_operators(job):
        yield f"#### {escape(operator.title)}"
        yield _bullets([f"**{name.capitalize()}:** {code(text, 600)}" for name, text in operator.details()])
        if operator.evidence.script:
            yield block(ends(operator.evidence.script, 4000).rstrip(), "python")


def _finding(run: RunResult, finding: FailureGroup) -> Iterator[str]:
    cause = f", cause {code(finding.group.id)}" if finding.group.id else ""
    yield f"#### {escape(finding.title)} ({counted(len(finding.tests), 'test')}){cause}"
    if remarks := [f"**{name.capitalize()}:** {prose(text, 600)}" for name, text in finding.remarks()]:
        yield _bullets(remarks)
    for test in finding.tests[:_TESTS]:
        message = code(findings.failure_line(test), 600)
        yield f"**{test.outcome}** {code(decoded_id(test.id))}<br>{message}".removesuffix("<br>")
        if command := commands.repro(run, finding.job, test.id):
            yield block(command, "sh")
    if len(finding.tests) > _TESTS:
        yield f"And {len(finding.tests) - _TESTS:,} more."
    if crash := finding.crash:
        yield from _crash(run, finding.job, crash)


def _crash(run: RunResult, job: JobResult, crash: Crash) -> Iterator[str]:
    parts = [crash.cause, short_stack(crash.python_stack), short_stack(crash.native_stack), crash.note]
    stacks = block("\n\n".join(ends(part, 3000) for part in parts if part))
    yield f"<details><summary>Stacks</summary>\n\n{stacks}\n\n</details>"
    if command := commands.debug(run, job, crash):
        yield block(command, "sh")


def _lists(jobs: Sequence[JobView]) -> Iterator[str]:
    for title, entries in findings.lists(jobs).items():
        if entries:
            lines = [
                f"{code(decoded_id(id))} in {_name(job)} {code(remark)}".rstrip()
                for job, id, remark in entries[:_LISTED]
            ]
            yield f"## {title}\n\n{_bullets(lines, len(entries))}"
    if known := sorted(
        (finding for view in jobs for finding in view.known), key=lambda each: -len(each.tests)
    ):
        lines = [
            f"{len(each.tests):,} in {_name(each.job)}, {escape(each.title)} "
            + code(headline(each.tests[0].reason or each.tests[0].message))
            for each in known[:_LISTED]
        ]
        yield f"## Known failures\n\n{_bullets(lines, len(known))}"


def _tables(run: RunResult) -> Iterator[str]:
    """Yields the suites' tables, the shortest first, so that a long table does not displace the others."""
    tables = [(job, each) for job in run.jobs for each in job.tables if each.columns]
    for job, each in sorted(tables, key=lambda pair: len(pair[1].rows)):
        header, *rows = (
            [escape(cell, 120) for cell in row[:20]] for row in (each.columns, *each.rows[:_ROWS])
        )
        source = _name(job) + (f" ({findings.coverage_text([job.coverage])})" if job.coverage else "")
        yield f"## {escape(label(each.title))}: {source}\n\n{table(header, rows, len(each.rows))}"


def _support(run: RunResult) -> Iterator[str]:
    if text := support.support_table(run).rstrip():
        yield f"## Support\n\n{text}"
