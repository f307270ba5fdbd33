"""`nightrig history`: a job's nights, or one test's."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from nightrig.errors import ConfigError, ExitCode, suggest

if TYPE_CHECKING:
    from nightrig.judge.history import Story
    from nightrig.values.history import Record
    from nightrig.values.result import Change

EXAMPLES = """
nightrig history
nightrig history JOB --store s3://bucket/nightrig
nightrig history --test 'tests/test_models.py::test_model_backward[2-resnet18]'
"""

_SHOWN_CHANGES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", nargs="?", help="a job's id (default: every recorded job)")
    parser.add_argument("--test", metavar="ID", help="show its first bad night, flake rate and durations")
    parser.add_argument("--nights", type=int, default=30, metavar="N", help="how many runs to read (30)")
    parser.add_argument("--matrix", type=Path, metavar="F", help="the project's matrix.yaml")
    parser.add_argument("--store", metavar="URL", help="s3://bucket/prefix, or a folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.flow.stores import history_store
    from nightrig.judge.history import join_tries
    from nightrig.store.records import read_history, recorded_jobs

    if args.nights < 1:
        raise ConfigError("--nights takes a number from 1")
    store = history_store(Project.find(args.matrix), args.store)
    jobs = recorded_jobs(store)
    if not jobs:
        raise ConfigError(f"{store.url} holds no history: it starts with the first `nightrig run`")
    if args.job and args.job not in jobs:
        raise ConfigError(f"no history of a job {args.job!r}; {suggest(args.job, jobs)}")
    histories = (
        join_tries(read_history(store, job, None, args.nights)) for job in ([args.job] if args.job else jobs)
    )
    if args.test:
        _show_test(args.test, histories, args.json)
    else:
        _show_jobs(filter(None, histories), args.json)
    return ExitCode.PASS


def _show_jobs(histories: "Iterable[list[Record]]", as_json: bool) -> None:
    from msgspec.structs import asdict

    from nightrig.judge.history import changes_since, night_of

    jobs = []
    for records in histories:
        changes = [
            (),
            *(changes_since(a, b.lock, b.driver) for a, b in pairwise(records)),
        ]
        nights = list(zip(map(night_of, records), changes, strict=True))
        jobs.append({"id": records[0].job, "nights": [asdict(n) | {"changes": c} for n, c in nights]})
        if not as_json:
            rows = [
                (n.run, n.verdict, n.torch, n.executed, n.failing, n.flaky, n.tries, _changes(c))
                for n, c in nights
            ]
            _print(
                [
                    records[0].job,
                    *_table(
                        ("run", "verdict", "torch", "executed", "failing", "flaky", "tries", "changed"), rows
                    ),
                ]
            )
    if as_json:
        _print_json("jobs", jobs)


def _show_test(test: str, histories: "Iterable[list[Record]]", as_json: bool) -> None:
    from nightrig.judge.history import story_of

    stories = []
    similar: set[str] = set()
    for records in histories:
        if story := story_of(test, records):
            stories.append(story)
        elif records:
            similar.update(name for tests in records[-1].tests.values() for name in tests if test in name)
    if not stories:
        names = "".join(f"\n  {name}" for name in sorted(similar)[:10])
        advice = f"give its whole id, such as{names}" if names else "give its whole id"
        raise ConfigError(f"no recorded night has a test {test!r}: {advice}")
    if as_json:
        _print_json("tests", stories)
    else:
        for story in stories:
            _print(_story_lines(story))


def _story_lines(story: "Story") -> Iterator[str]:
    yield f"{story.test} in {story.job}"
    yield f"  first bad night: {story.first_bad or 'none; it did not fail when it last ran'}"
    if story.last_good:
        yield f"  last good night: {story.last_good}"
        yield f"  changed between: {_changes(story.changes, len(story.changes)) or 'nothing recorded'}"
    yield f"  flake rate:      {story.flake_rate:.0%}"
    yield f"  median duration: {story.median_duration:.2f}s"
    rows = [(night.run, night.outcome, night.torch, f"{night.duration:.2f}s") for night in story.nights]
    yield from _table(("run", "outcome", "torch", "duration"), rows)


def _changes(changes: "Sequence[Change]", limit: int = _SHOWN_CHANGES) -> str:
    from nightrig.report.findings import change_text

    shown = [change_text(each) for each in changes[:limit]]
    return ", ".join(shown + ([f"and {len(changes) - limit} more"] if len(changes) > limit else []))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def _print(lines: Iterable[str]) -> None:
    from nightrig.report.text import plain

    print(plain("\n".join(lines)), end="\n\n")


def _print_json(key: str, value: object) -> None:
    from nightrig.values.base import FORMAT, encode

    sys.stdout.buffer.write(encode({"format": FORMAT, key: value}))
