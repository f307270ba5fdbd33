"""Writes the text of an issue for each cause, ready to file, and `issues.md`, which holds these texts.

The text is made only of the run's results, from which secrets were removed when each attempt was sealed.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.report import commands, explanations, findings
from nightrig.report.findings import FailureGroup, JobView
from nightrig.report.markup import block, code, escape, table
from nightrig.report.stacks import short_paths, short_stack, without
from nightrig.report.text import clip, counted, decoded_id, ends, headline, readable
from nightrig.values.result import Cause, JobResult, RunResult

TITLE_LIMIT = 256
BODY_LIMIT = 60_000
"""GitHub takes 256 characters for a title and 65,536 for a body."""

_CAUSES = 200
_JOBS = 10
_TESTS = 15
_CHANGES = 20
_FACTS = ("python", "arch", "device_name", "driver", "toolkit")
"""These facts describe the environment. Others, such as a node's name, are not for a public issue."""
_CUT = "*Cut short here: the run's report has the rest.*"


def render(run: RunResult, folder: Path) -> Iterator[bytes]:
    """Yields `issues.md`. Each text is in a code block, from which it can be copied as it is."""
    run, jobs = commands.located(run, folder), findings.views(run)
    yield f"# Issue texts of run {code(run.id)}: {counted(len(run.causes), 'cause')}\n".encode()
    for cause in run.causes[:_CAUSES]:
        title, body = block(issue_title(cause)), block(issue_text(run, cause, jobs), "markdown")
        yield f"\n## Cause {cause.id}\n\nTitle:\n\n{title}\n\nText:\n\n{body}\n".encode()
    if len(run.causes) > _CAUSES:
        yield f"\nThe {len(run.causes) - _CAUSES:,} smallest causes are left out.\n".encode()


def issue_title(cause: Cause) -> str:
    """Returns a title, as plain text. It ends with the cause's id, by which the issue can be found again."""
    operators = f"{', '.join(cause.operators[:3])}: " if cause.operators else ""
    ending = f" [{cause.id}]"
    return clip(headline(operators + cause.title, 160), TITLE_LIMIT - len(ending)) + ending


def issue_text(run: RunResult, cause: Cause, jobs: Sequence[JobView]) -> str:
    """Returns the issue's body, in Markdown. `jobs` are the run's views."""
    groups = [each for view in jobs for each in (*view.new, *view.known) if each.group.id == cause.id]
    groups.sort(key=lambda each: (each.tests[0].status == "known", each.job.id != cause.jobs[0]))
    kept: list[str] = []
    room = BODY_LIMIT - len(_CUT)
    for part in filter(None, _parts(run, cause, groups)):
        # Bytes are counted, because that is never less than GitHub's count of characters.
        if (size := len(part.encode()) + 2) <= room:
            kept.append(part)
            room -= size
        elif _CUT not in kept:
            kept.append(_CUT)
    return "\n\n".join(kept)


def _parts(run: RunResult, cause: Cause, groups: Sequence[FailureGroup]) -> Iterator[str]:
    """Yields whole blocks of Markdown, so that leaving one out leaves no fence or table open."""
    yield f"{counted(cause.tests, 'failure')} in {counted(len(cause.jobs), 'job')}, with this cause:"
    yield block(clip(cause.title, 1000))
    if groups:
        yield from _history(cause, groups[0])
        yield "### Environment"
        yield _environment(list({each.job.id: each.job for each in groups}.values()))
        yield from _reproducer(run, groups)
        yield from _evidence(groups)
    yield f"Found by nightrig in run {code(run.id)}. Cause id: {code(cause.id)}."


def _history(cause: Cause, group: FailureGroup) -> Iterator[str]:
    night = cause.first_bad
    facts = {
        "First bad night": findings.first_bad_text(night) if night else "",
        "Operator": ", ".join(cause.operators),
        "Culprit": cause.culprit,
        "Limits of the bisection": " ".join(group.group.bisect_notes),
        "On the CPU": group.control,
    }
    yield "\n".join(f"- **{name}:** {code(text, 1000)}" for name, text in facts.items() if text)
    if night and night.changes:
        yield f"Changed on that night, from run {code(night.previous)}:"
        yield _list([findings.change_text(each) for each in night.changes[:_CHANGES]], len(night.changes))


def _list(lines: Sequence[str], total: int) -> str:
    more = [f"- and {total - len(lines):,} more"] if total > len(lines) else []
    return "\n".join([*(f"- {code(line)}" for line in lines), *more])


def _environment(jobs: Sequence[JobResult]) -> str:
    settings = [_settings(job) for job in jobs[:_JOBS]]
    names = list(dict.fromkeys(name for each in settings for name, value in each.items() if value))
    rows = [[_cell(each.get(name, "")) for name in names] for each in settings]
    return table([escape(name.replace("_", " ")) for name in names], rows, len(jobs))


def _settings(job: JobResult) -> dict[str, str]:
    facts = {name: job.facts[name] for name in _FACTS if name in job.facts}
    return {"job": findings.job_name(job), **job.axes, "torch": job.torch, **facts}


def _cell(text: str) -> str:
    """Returns a table cell as code, because GitHub notifies `@name` in any other text, even if escaped."""
    return code(text.replace("|", "¦"), 200)


def _reproducer(run: RunResult, groups: Sequence[FailureGroup]) -> Iterator[str]:
    yield "### To reproduce"
    evidence = (
        each
        for group in groups[:_JOBS]
        for explanation in explanations.of_tests(group.job, group.tests)
        for each in explanation.evidence
    )
    if best := max(evidence, key=lambda each: bool(each.script), default=None):
        details = (pair for pair in explanations.evidence_details(best) if pair[0] != "script")
        yield "\n".join(f"- **{name.capitalize()}:** {code(text, 600)}" for name, text in details)
        if best.script:
            yield "This script fails on the device, and passes on the CPU:"
            yield block(best.script.rstrip(), "python")
    first = groups[0]
    if command := commands.repro(run, first.job, first.tests[0].id):
        yield "With access to the run, this repeats a test with exactly the same packages:"
        yield block(command, "sh")
    else:
        yield f"Run the test {code(first.tests[0].id, 1000)}."


def _evidence(groups: Sequence[FailureGroup]) -> Iterator[str]:
    first, test = groups[0], groups[0].tests[0]
    yield "### Evidence"
    yield _list([*explanations.group_summaries(first.job, first.tests)], 0)
    yield f"**{test.outcome}** {code(decoded_id(test.id))}"
    crash = first.crash
    detail = without(test.detail, crash.python_stack if crash else "").strip()
    if text := (detail or test.message or test.output).strip():
        yield block(ends(short_paths(readable(ends(text, 4000))), 4100))
    if crash:
        for name, whole in (("Python", crash.python_stack), ("Native", crash.native_stack)):
            stack = short_stack(whole).strip()
            yield f"{name} stack:\n\n{block(ends(stack, 3000))}" if stack else ""
    named = list(dict.fromkeys(each.id for group in groups[:_JOBS] for each in group.tests[: _TESTS + 1]))
    if len(named) > 1:
        yield "Among the failed tests:" if len(named) > _TESTS else "The failed tests:"
        yield _list([decoded_id(each) for each in named[:_TESTS]], 0)
