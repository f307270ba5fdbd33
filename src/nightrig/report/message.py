"""Words the message that says what changed in a night. It is plain text, which every service can show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nightrig.errors import short_list
from nightrig.report import commands
from nightrig.report.text import counted, headline, label, without_mentions
from nightrig.values.causes import JobSummary, NightChanges, NightSummary
from nightrig.values.result import Cause, RunResult

LIMIT = 2000
"""The bytes of title and body together. WeCom takes 2,048, and the other chat services take more."""

_NAMED = 2
_ENTRY_BYTES = 700
_NOT_PROVED = "its test was skipped or removed, is flaky, or fails in another way"


class Message(NamedTuple):
    title: str
    body: str


def message_of(
    run: RunResult, night: NightSummary, changes: NightChanges, folder: str = "", site_url: str = ""
) -> Message:
    """Returns the message. With `site_url`, it links to the report in this `folder` of the store."""
    page = f"{site_url.rstrip('/')}/{folder}/report.html" if site_url and folder else ""
    unanswered = [job for job in changes.troubled if not job.answered]
    failing = [job for job in changes.troubled if job.answered]
    lasting = [job for job in night.jobs if job.problem and job not in changes.troubled]
    kinds = [
        ("new cause", "", [_cause_entry("NEW", cause, run, page) for cause in changes.new]),
        ("job", " with no answer", [_job_entry("NO ANSWER", job) for job in unanswered]),
        ("failed job", "", [_job_entry("JOB FAILED", job) for job in failing]),
        ("cause", " in more tests", [_cause_entry("MORE TESTS", each, run, page) for each in changes.spread]),
        ("fixed cause", "", [_ended_entry("FIXED", cause) for cause in changes.fixed]),
        ("cause", " gone", [_ended_entry("GONE", cause, _NOT_PROVED) for cause in changes.gone]),
        ("job", " recovered", [_job_entry("RECOVERED", job) for job in changes.recovered]),
    ]
    counts = ", ".join(counted(len(each), noun) + ending for noun, ending, each in kinds if each)
    title = f"nightrig {run.verdict.upper()}: {counts}"
    green = sum(job.verdict == "pass" for job in run.jobs)
    first = _entry(f"Run {run.id}: {green:,} of {counted(len(run.jobs), 'job')} passed.")
    last = page or _entry(f"nightrig open {commands.quote(run.location or run.id)}")
    entries = [entry for _, _, each in kinds for entry in each]
    entries += [_job_entry("AS BEFORE", job) for job in lasting]
    room = LIMIT - len(f"{title}\n\n{first}\n\n{last}".encode())
    return Message(title, "\n\n".join([first, *_within(entries, room), last]))


def _within(entries: Sequence[str], room: int) -> Iterator[str]:
    """Yields the entries that fit into `room` bytes, and then how many are left out."""
    for place, entry in enumerate(entries):
        room -= len(entry.encode()) + 2
        if room < len("... and 1,000,000 more in the report\n\n"):
            yield f"... and {len(entries) - place:,} more in the report"
            return
        yield entry


def _entry(*lines: str) -> str:
    """Joins lines that may hold a test's text. They can then notify nobody, and cannot fill the message."""
    text = without_mentions("\n  ".join(label(line, 300) for line in lines if line))
    return text.encode(errors="replace")[:_ENTRY_BYTES].decode(errors="ignore")


def _heading(word: str, cause: Cause) -> str:
    return f"{word} [{cause.id}] {headline(cause.title, 120)}"


def _cause_entry(word: str, cause: Cause, run: RunResult, page: str) -> str:
    night, history = cause.first_bad, ""
    if night and night.run != run.id:
        history = f"since {night.date or night.run}" + (f", torch {night.torch}" if night.torch else "")
    elif night and night.changes:
        changes = [
            f"{each.name} {each.before or '(none)'} to {each.after or '(none)'}" for each in night.changes
        ]
        history = f"changed: {short_list(changes, _NAMED)}"
    entry = _entry(
        _heading(word, cause),
        f"{counted(cause.new, 'failure')} in {short_list(cause.jobs, _NAMED)}",
        f"operator: {short_list(cause.operators, _NAMED)}" if cause.operators else "",
        f"culprit: {cause.culprit}" if cause.culprit else history,
    )
    return f"{entry}\n  {page}#cause={cause.id}" if page else entry


def _ended_entry(word: str, cause: Cause, remark: str = "") -> str:
    return _entry(_heading(word, cause), f"in {short_list(cause.jobs, _NAMED)}", remark)


def _job_entry(word: str, job: JobSummary) -> str:
    return _entry(f"{word} {job.id}", headline(job.problem, 160))
