"""`nightrig baseline`: update, check, import and export lists of known failures."""

import argparse
import datetime
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from nightrig.errors import ConfigError, ExitCode

if TYPE_CHECKING:
    from nightrig.judge.baselines.review import Observed
    from nightrig.judge.baselines.rewrite import Sheet
    from nightrig.values.result import JobResult

EXAMPLES = """
nightrig baseline update runs/20260615-020000-ab12
nightrig baseline check runs/20260615-020000-ab12
nightrig baseline import .pytorch-disabled-tests.json --file baselines/pytorch.yaml
nightrig baseline export baselines/pytorch.yaml --axis device=npu > .pytorch-disabled-tests.json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, function: object, summary: str) -> argparse.ArgumentParser:
        own = actions.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(action=function)
        return own

    update = action("update", _update, "add a run's new failures, and remove the tests that pass again")
    check = action("check", _check, "list entries that match nothing, have expired or are malformed")
    update.add_argument("run", metavar="RUN", help="a run's folder, zip or store URL")
    check.add_argument(
        "run", metavar="RUN", nargs="?", help="a run; without one, --file is checked by itself"
    )
    for each in (update, check):
        each.add_argument("--matrix", type=Path, metavar="F", help="the project's matrix.yaml")
        each.add_argument("--file", type=Path, metavar="F", help="the baseline (default: each suite's own)")
    update.add_argument("--reason", default="", metavar="TEXT", help="for new entries")
    update.add_argument("--link", default="", metavar="URL", help="for new entries")

    importing = action("import", _import, "turn a .pytorch-disabled-tests.json into a baseline")
    importing.add_argument("source", type=Path, metavar="JSON")
    importing.add_argument("--file", type=Path, metavar="F", help="add to this baseline (default: print)")

    export = action("export", _export, "print a baseline as a .pytorch-disabled-tests.json")
    export.add_argument("source", type=Path, metavar="BASELINE")
    export.add_argument(
        "--axis",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="for entries with `when`; repeatable",
    )


def main(args: argparse.Namespace) -> int:
    return int(args.action(args))


def _update(args: argparse.Namespace) -> int:
    from nightrig.judge.baselines.update import update

    updated = []
    for path, jobs in _jobs_by_file(args).items():
        sheet = _open_sheet(path)
        updated.append((path, sheet, update(sheet, jobs, _today(), args.reason, args.link)))
        for each in jobs:
            _say_what_stays_red(each.job)
    for path, sheet, counts in updated:
        _save(sheet, path)
        _say(f"{path}: {counts.added} added, {counts.removed} removed, {counts.tightened} tightened")
    return ExitCode.PASS


def _say_what_stays_red(job: "JobResult") -> None:
    from nightrig.judge.baselines.reading import has_teardown_error

    if not_run := job.counts.get("not_run", 0):
        _say(f"{job.id}: {not_run} not run, and so not recorded")
    if teardowns := sum(test.status == "new" and has_teardown_error(test) for test in job.tests):
        _say(f"{job.id}: {teardowns} not recorded, because a baseline never excuses an error in a teardown")
    for reason in job.reasons:
        _say(f"{job.id}: a baseline cannot excuse this: {reason}")


def _check(args: argparse.Namespace) -> int:
    from nightrig.judge.baselines.reading import parse_baseline
    from nightrig.judge.baselines.review import findings
    from nightrig.report.text import label, plain

    if not args.run and not args.file:
        raise ConfigError("give a RUN to hold the baselines against, or --file to check one by itself")
    count = 0
    for path, jobs in (_jobs_by_file(args) if args.run else {args.file: []}).items():
        if partial := [each.job.id for each in jobs if each.job.partial]:
            raise ConfigError(f"{partial[0]} ran only a part of its suite: check against a whole run")
        for key, finding in findings(parse_baseline(_read(path), str(path)), jobs, _today()):
            print(plain(f"{path}: {label(key)} {finding}"))
            count += 1
    _say(f"{count} to look at" if count else "every entry is in order")
    return ExitCode.TESTS_FAILED if count else ExitCode.PASS


def _import(args: argparse.Namespace) -> int:
    from nightrig.judge.baselines.reading import is_disabled_list, malformed_keys, parse_baseline
    from nightrig.judge.baselines.rewrite import Draft, Sheet, write_sheet
    from nightrig.judge.baselines.update import merge

    data = _read(args.source)
    if not is_disabled_list(data):
        raise ConfigError(f"{args.source} is not a .pytorch-disabled-tests.json: that is one JSON object")
    imported = parse_baseline(data, str(args.source))
    for key in malformed_keys(imported):
        _say(f"{args.source}: the key {key!r} is malformed, and matches no test")
    sheet = _open_sheet(args.file) if args.file else Sheet()
    added = merge(sheet, map(Draft, imported.known))
    if args.file:
        _save(sheet, args.file)
        _say(f"{args.file}: {added} added")
    else:
        sys.stdout.buffer.write(write_sheet(sheet))
    return ExitCode.PASS


def _export(args: argparse.Namespace) -> int:
    from nightrig.judge.baselines.disabled_tests import export_disabled
    from nightrig.judge.baselines.reading import holds, parse_baseline

    if wrong := [axis for axis in args.axis if "=" not in axis]:
        raise ConfigError(f"--axis {wrong[0]}: write NAME=VALUE, such as device=npu")
    settings = dict(axis.split("=", 1) for axis in args.axis)
    entries = parse_baseline(_read(args.source), str(args.source)).known
    if unset := sorted({axis for entry in entries for axis in entry.when} - settings.keys()):
        _say(f"left out: entries that depend on {', '.join(unset)}; give --axis {unset[0]}=VALUE")
    text, left_out = export_disabled(
        e for e in entries if holds(e.when, settings) and not e.expired(_today())
    )
    for test in left_out:
        _say(f"left out: {test!r}, as PyTorch's keys name one method of a class")
    sys.stdout.write(text)
    return ExitCode.PASS


def _jobs_by_file(args: argparse.Namespace) -> "dict[Path, list[Observed]]":
    from nightrig.config.project import Project
    from nightrig.flow.stored_run import StoredRun
    from nightrig.judge.baselines.review import Observed
    from nightrig.templates import suite_for
    from nightrig.values.result import CHECK_PREFIX

    project = Project.find(args.matrix)
    stored = StoredRun.open(args.run, project.host())
    if (run := stored.result()) is None:
        raise ConfigError(f"{args.run} has no run.json: finish it with `nightrig run --resume`")
    if run.cancelled:
        raise ConfigError(f"{args.run} was cancelled, so its results are not whole: use a finished run")
    if broken := next((job for job in run.jobs if job.interrupted), None):
        raise ConfigError(f"{broken.id} had an infrastructure error ({broken.reasons[0]}): use a sound run")
    if stored.store.exists("plan.json"):
        plan = stored.plan()
        if plan.choice.repeats:
            raise ConfigError(f"{args.run} is a repro: use the run that it repeats, {plan.choice.repeats}")
        if plan.shard:
            raise ConfigError(f"{args.run} is one shard: merge them all with `nightrig report` first")
    files: dict[Path, list[Observed]] = {}
    for job in run.jobs:
        lock = stored.lock(job.id)
        name = suite_for(lock.suite, lock.device.type, lock.settings).baseline if lock else ""
        if any(test.id.startswith(CHECK_PREFIX) for test in job.tests):
            _say(f"{job.id}: left out, as one of its set-up checks failed")
        elif args.file or name:
            path = args.file or _in_project(project.root, name)
            files.setdefault(path, []).append(Observed(job, lock.settings if lock else job.axes))
        elif job.groups:
            _say(f"{job.id}: left out, as its suite has no `baseline:`")
    if not files:
        raise ConfigError(
            "no job of this run has a baseline to work on: give --file, or the suite a `baseline:`"
        )
    return files


def _in_project(root: Path, name: str) -> Path:
    """The name comes from a lock, which may have been downloaded."""
    path = Path(os.path.normpath(root / name))
    if not path.is_relative_to(os.path.normpath(root)):
        raise ConfigError(f"the run's baseline {name!r} is outside the project: name it with --file")
    return Path(os.path.relpath(path))


def _open_sheet(path: Path) -> "Sheet":
    from nightrig.judge.baselines.reading import is_disabled_list
    from nightrig.judge.baselines.rewrite import read_sheet

    data = _read(path) if path.exists() else b""
    if path.suffix == ".json" or is_disabled_list(data):
        raise ConfigError(
            f"{path} is in PyTorch's format, which holds only skips: make a YAML baseline of it with "
            "`nightrig baseline import`, and name that in the suite"
        )
    return read_sheet(data, str(path))


def _save(sheet: "Sheet", path: Path) -> None:
    from nightrig.judge.baselines.reading import parse_baseline
    from nightrig.judge.baselines.rewrite import write_sheet
    from nightrig.values.base import write_atomically

    data = write_sheet(sheet)
    parse_baseline(data, f"the new {path}")  # Such as one that outgrew the size limit.
    write_atomically(path.resolve(), data)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def _say(text: str) -> None:
    from nightrig.report.text import plain

    print(plain(text), file=sys.stderr)
