"""Writes folded logs, annotations and the step summary for GitHub Actions.

Workflow commands go to stderr, because stdout may hold `--json`. GitHub's runner reads both.
"""

import itertools
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path

from nightrig.report import commands, findings
from nightrig.report.text import clip, counted, decoded_id, disarm, label, plain, readable
from nightrig.values.result import JobResult, RunResult, TestResult

_LOG_HEAD = 64 * 1024
_LOG_TAIL = 192 * 1024
_ANNOTATIONS = 10
"""GitHub's runner shows this many annotations for each level and step, and drops the rest."""
_ANNOTATION_LENGTH = 4096


def active() -> bool:
    """Returns whether nightrig runs in GitHub Actions."""
    return os.environ.get("GITHUB_ACTIONS") == "true"


def folded_log(job: JobResult, log: Path) -> str:
    """Returns a job's log as a folded group, in which the runner obeys no workflow command."""
    text = plain(_head_and_tail(log)).rstrip("\n")
    if not text:
        return ""
    token = secrets.token_hex(16)
    title = _data(f"Log of {findings.job_name(job)}")
    return f"::group::{title}\n::stop-commands::{token}\n{text}\n::{token}::\n::endgroup::\n"


def _head_and_tail(log: Path) -> str:
    if log.is_symlink() or not log.is_file():
        return ""
    with log.open("rb") as file:
        data = file.read(_LOG_HEAD)
        left_out = log.stat().st_size - _LOG_HEAD - _LOG_TAIL
        if left_out > 0:
            file.seek(left_out, os.SEEK_CUR)
            data += f"\n[... {left_out:,} bytes left out: see output.log ...]\n".encode()
        return (data + file.read(_LOG_TAIL)).decode(errors="replace")


def announce(run: RunResult) -> None:
    """Annotates new failures and writes the step summary. Outside GitHub Actions it does nothing."""
    if not active():
        return
    jobs = findings.views(run)
    _annotate("error", list(_errors(run, jobs)))
    _annotate("warning", list(_warnings(jobs)))
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        _append_summary(run, jobs, Path(path))


def _errors(run: RunResult, jobs: list[findings.JobView]) -> Iterator[tuple[str, str]]:
    """Yields annotations job by job in turn, so that each job gets one before any job gets two."""
    for turn in itertools.zip_longest(*(_job_errors(run, view) for view in jobs)):
        yield from filter(None, turn)


def _job_errors(run: RunResult, view: findings.JobView) -> Iterator[tuple[str, str]]:
    name = findings.job_name(view.job)
    if view.job.verdict != "pass" and view.job.reasons:
        yield name, "\n".join(view.job.reasons)
    for finding in view.new:
        first, others = finding.tests[0], len(finding.tests) - 1
        lines = [
            f"{first.outcome.upper()} {label(decoded_id(first.id))}"
            + (f" and {others:,} more" if others else ""),
            findings.failure_line(first),
            commands.repro(run, view.job, first.id),
            *(f"{name}: {remark}" for name, remark in finding.remarks()),
        ]
        yield f"{name}: {finding.title}", "\n".join(filter(None, lines))


def _warnings(jobs: list[findings.JobView]) -> Iterator[tuple[str, str]]:
    for view in jobs:
        if view.flaky:
            title = f"{findings.job_name(view.job)}: {counted(len(view.flaky), 'flaky test')}"
            yield title, "\n".join(map(_flaky_line, view.flaky[:20]))
        if crashes := view.stray_crashes:
            title = f"{findings.job_name(view.job)}: a crash outside the failed tests"
            yield title, "\n".join(map(findings.crash_line, crashes[:20]))


def _flaky_line(test: TestResult) -> str:
    name = label(decoded_id(test.id))
    return f"{name}: {findings.first_failure(test)}" if any(each.leak for each in test.earlier) else name


def _annotate(level: str, annotations: list[tuple[str, str]]) -> None:
    if len(annotations) > _ANNOTATIONS:
        rest = len(annotations) - _ANNOTATIONS + 1
        annotations[_ANNOTATIONS - 1 :] = [("nightrig", f"{rest:,} more: see the step summary")]
    for title, message in annotations:
        title = _data(clip(title, 250)).replace(":", "%3A").replace(",", "%2C")
        print(f"::{level} title={title}::{_data(message)}", file=sys.stderr, flush=True)


def _data(text: str) -> str:
    return clip(disarm(readable(text)), _ANNOTATION_LENGTH).replace("%", "%25").replace("\n", "%0A")


def _append_summary(run: RunResult, jobs: list[findings.JobView], path: Path) -> None:
    from nightrig.report import markdown

    with path.open("ab") as file:
        file.write(markdown.summary(run, jobs, markdown.LIMIT - file.tell()).encode())
