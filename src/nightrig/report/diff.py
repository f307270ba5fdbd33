"""Writes the differences between two runs as Markdown, for the terminal and for release notes."""

from collections.abc import Iterator, Sequence

from nightrig.report.findings import change_text
from nightrig.report.markup import code, prose
from nightrig.report.text import counted, decoded_id, elapsed
from nightrig.values.diff import JobDiff, RunDiff, SupportChange

_LISTED = 100
_SENTENCES = {
    "pass": "Nothing got worse",
    "fail": "Something got worse",
    "error": "Some jobs could not be compared",
}
_WORDS = {"pass": "not worse", "fail": "worse", "error": "not judged"}


def diff_markdown(diff: RunDiff, before: str, after: str) -> str:
    """Returns the text. `before` and `after` are what the user calls the two sides."""
    blocks = [f"# Changes from {code(before)} to {code(after)}"]
    runs = f"the run {code(diff.before)}" + (f" and {code(diff.after)}" if diff.after != diff.before else "")
    blocks.append(f"**{_SENTENCES[diff.verdict]}.** Compared {counted(len(diff.jobs), 'job')} of {runs}.")
    blocks += [prose(note, 600) + "." for note in diff.notes]
    unchanged = []
    for job in sorted(diff.jobs, key=lambda job: ("fail", "error", "pass").index(job.verdict)):
        sections = [
            f"### {title} ({len(lines):,})\n\n{_bullets(lines)}" for title, lines in _lists(job) if lines
        ]
        partner = f", compared with {code(job.before)}" if job.before not in ("", job.id) else ""
        if sections or job.notes:
            blocks.append(f"## {code(job.id)}{partner}: {_WORDS[job.verdict]}")
            blocks += [*(f"Note: {prose(note, 600)}." for note in job.notes), *sections]
        else:
            unchanged.append(code(job.id) + partner)
    if unchanged:
        blocks.append(f"## Unchanged\n\n{_bullets(unchanged)}")
    return "\n\n".join(blocks)


def _lists(job: JobDiff) -> Iterator[tuple[str, list[str]]]:
    def tests(ids: Sequence[str]) -> list[str]:
        return [code(decoded_id(test)) for test in ids]

    def by_harm(title: str, ids: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
        yield f"{title}, and passed before", tests([test for test in ids if test in job.worse])
        yield f"{title}, and did not pass before", tests([test for test in ids if test not in job.worse])

    yield "Problems of the job", [prose(problem, 1000) for problem in job.problems]
    yield "Broken", tests(job.broken)
    yield "Failures that became a crash or a hang", tests(job.crashed)
    yield "No longer on the device", tests(job.left_device)
    yield from by_harm("Skipped", job.skipped)
    yield from by_harm("Vanished", job.vanished)
    yield "Fixed", tests(job.fixed)
    yield "Added", tests(job.added)
    yield (
        "Changed failures",
        [f"{code(decoded_id(t.id))}: was {code(t.before)}, now {code(t.after)}" for t in job.changed],
    )
    yield (
        "Slower",
        [f"{code(decoded_id(t.id))}: {elapsed(t.before)} -> {elapsed(t.after)}" for t in job.slower],
    )
    yield "Operators that gained support", _operators(job.support_gained)
    yield "Operators that lost support", _operators(job.support_lost)
    yield "Changed in the lock", [code(change_text(change)) for change in job.changes]


def _operators(cells: Sequence[SupportChange]) -> list[str]:
    """Returns one line for the dtypes of an operator that changed in the same way."""
    dtypes: dict[tuple[str, str, str, str], list[str]] = {}
    for cell in cells:
        dtypes.setdefault((cell.operator, cell.check, cell.before, cell.after), []).append(cell.dtype)
    return [
        f"{code(operator)} in " + prose(f"{', '.join(names)} ({check}): was {before}, now {after}", 600)
        for (operator, check, before, after), names in dtypes.items()
    ]


def _bullets(lines: Sequence[str]) -> str:
    rest = [f"and {len(lines) - _LISTED:,} more, which `--json` lists"] if len(lines) > _LISTED else []
    return "\n".join(f"- {line}" for line in (*lines[:_LISTED], *rest))
