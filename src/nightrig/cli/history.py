"""`nightrig history`: shows the earlier nights of each job, or of one test."""

import argparse
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

from msgspec.structs import asdict

from nightrig.cli import arguments
from nightrig.config.project import Project
from nightrig.errors import ConfigError, ExitCode, suggest
from nightrig.flow.stores import history_store
from nightrig.judge.history import TestHistory, changes_since, history_of_test, join_tries, night_of
from nightrig.report.findings import changes_text
from nightrig.report.json_output import print_json
from nightrig.report.text import decoded_id, elapsed, plain
from nightrig.store import Store
from nightrig.store.records import read_history, recorded_jobs
from nightrig.values.base import FORMAT
from nightrig.values.history import Record
from nightrig.values.result import Change

EXAMPLES = """
nightrig history
nightrig history JOB --store s3://bucket/nightrig
nightrig history --stale 36h
nightrig history --test 'tests/test_models.py::test_model_backward[2-resnet18]'
"""

_SHOWN_CHANGES = 3
_NIGHT_COLUMNS = ("run", "verdict", "torch", "executed", "failing", "flaky", "tries")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("job", metavar="JOB", nargs="?", help="a job's id (default: every recorded job)")
    question = parser.add_mutually_exclusive_group()
    question.add_argument("--test", metavar="ID", help="show its first bad night, flake rate and durations")
    question.add_argument(
        "--stale",
        type=arguments.seconds,
        metavar="TIME",
        help="exit 1 if a job's last night began longer ago than this, such as 36h, or if there is none",
    )
    parser.add_argument("--nights", type=int, default=30, metavar="N", help="how many runs to read (30)")
    parser.add_argument("--matrix", type=Path, metavar="F", help="the project's matrix.yaml")
    parser.add_argument("--store", metavar="URL", help="s3://bucket/prefix, or a folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    if args.nights < 1:
        raise ConfigError("--nights takes a number from 1")
    store = history_store(Project.find(args.matrix), args.store)
    if args.stale is not None:
        return _check_silence(store, args.job, args.stale, args.json)
    jobs = recorded_jobs(store)
    if not jobs:
        raise ConfigError(f"{store.url} holds no history: it starts with the first `nightrig run`")
    if args.job and args.job not in jobs:
        raise ConfigError(f"no history of a job {args.job!r}; {suggest(args.job, jobs)}")
    chosen = [args.job] if args.job else jobs
    histories = (join_tries(read_history(store, job, None, args.nights)) for job in chosen)
    if args.test:
        _show_test(args.test, histories, args.json)
    else:
        _show_jobs(filter(None, histories), args.json)
    return ExitCode.PASS


def _check_silence(store: Store, job: str | None, limit: float, as_json: bool) -> ExitCode:
    from nightrig.flow.silence import last_night_starts

    nights = {id: began for id, began in last_night_starts(store).items() if job in (None, id)}
    ages = {id: (datetime.now(UTC) - began).total_seconds() for id, began in nights.items()}
    is_stale = not ages or max(ages.values()) > limit
    if as_json:
        jobs = [{"id": id, "started": nights[id], "stale": age > limit} for id, age in ages.items()]
        print_json({"format": FORMAT, "stale": is_stale, "jobs": jobs})
    elif ages:
        rows = [("STALE" if age > limit else "ok", id, f"{elapsed(age)} ago") for id, age in ages.items()]
        _print(_table(("state", "job", "last night began"), rows))
    else:
        _print([f"STALE: {store.url} holds no night" + (f" of the job {job!r}" if job else "")])
    return ExitCode.TESTS_FAILED if is_stale else ExitCode.PASS


def _show_jobs(histories: Iterable[list[Record]], as_json: bool) -> None:
    jobs = []
    for records in histories:
        nights = [asdict(night_of(record)) | {"changes": ()} for record in records]
        for night, (before, record) in zip(nights[1:], pairwise(records), strict=True):
            night["changes"] = changes_since(before, record.lock, record.facts)
        jobs.append({"id": records[0].job, "nights": nights})
        if not as_json:
            rows = [[*map(night.get, _NIGHT_COLUMNS), _changes(night["changes"])] for night in nights]
            _print([records[0].job, *_table([*_NIGHT_COLUMNS, "changed"], rows)])
    if as_json:
        print_json({"format": FORMAT, "jobs": jobs})


def _show_test(test: str, histories: Iterable[list[Record]], as_json: bool) -> None:
    found = []
    similar: set[str] = set()
    for records in histories:
        if history := history_of_test(test, records):
            found.append(history)
        elif records:
            similar.update(name for tests in records[-1].tests.values() for name in tests if test in name)
    if not found:
        names = "".join(f"\n  {name}" for name in sorted(similar)[:10])
        advice = f"give its whole id, such as{names}" if names else "give its whole id"
        raise ConfigError(f"no recorded night has a test {test!r}: {advice}")
    if as_json:
        print_json({"format": FORMAT, "tests": found})
    else:
        for history in found:
            _print(_test_lines(history))


def _test_lines(history: TestHistory) -> Iterator[str]:
    yield f"{decoded_id(history.test)} in {history.job}"
    yield f"  first bad night: {history.first_bad or 'none; it did not fail when it last ran'}"
    if history.last_good:
        yield f"  last good night: {history.last_good}"
        yield f"  changed between: {changes_text(history.changes, len(history.changes))}"
    yield f"  flake rate:      {history.flake_rate:.0%}"
    yield f"  median duration: {history.median_duration:.2f}s"
    rows = [(night.run, night.outcome, night.torch, f"{night.duration:.2f}s") for night in history.nights]
    yield from _table(("run", "outcome", "torch", "duration"), rows)


def _changes(changes: Sequence[Change]) -> str:
    return changes_text(changes, _SHOWN_CHANGES) if changes else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in cells]


def _print(lines: Iterable[str]) -> None:
    print(plain("\n".join(lines)), end="\n\n")
