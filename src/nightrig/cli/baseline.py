"""`nightrig baseline`: update, check, import and export lists of known failures."""

import argparse
import datetime
import os
import sys
from pathlib import Path

from nightrig.agent.matching import Patterns
from nightrig.cli.arguments import RUN_HELP, add_store, say
from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.errors import ConfigError, ExitCode
from nightrig.flow.named_runs import open_run
from nightrig.judge.baselines import reading, rewrite
from nightrig.judge.baselines.dead_keys import follow_renames, prune
from nightrig.judge.baselines.disabled_tests import export_disabled
from nightrig.judge.baselines.review import ReviewedJob, findings
from nightrig.judge.baselines.update import merge, update
from nightrig.paths import builtin_folder
from nightrig.report.text import label, plain
from nightrig.templates import suite_for
from nightrig.values.base import write_atomically
from nightrig.values.job import Axes
from nightrig.values.plan import Choice
from nightrig.values.result import CHECK_PREFIX, FAILING, JobResult

EXAMPLES = """
nightrig baseline update runs/20260615-020000-ab12
nightrig baseline update latest --group 'test_fft.py::test_c2c[8]' --link https://example.org/issues/12
nightrig baseline update latest --prune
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

    updating = action("update", _update, "record a run's failures, and remove the tests that pass again")
    check = action("check", _check, "list entries that match nothing, have expired or are malformed")
    updating.add_argument("run", metavar="RUN", help=RUN_HELP)
    check.add_argument(
        "run", metavar="RUN", nargs="?", help="a run; without one, --file is checked by itself"
    )
    for each in (updating, check):
        each.add_argument("--matrix", type=Path, metavar="F", help="the project's matrix.yaml")
        each.add_argument("--file", type=Path, metavar="F", help="the baseline (default: each suite's own)")
        add_store(each)
    add = updating.add_argument
    add("--reason", default="", metavar="TEXT", help="for new entries, and for the chosen tests")
    add("--link", default="", metavar="URL", help="for new entries, and for the chosen tests")
    scope = updating.add_mutually_exclusive_group()
    scope.add_argument(
        "--test",
        action="append",
        metavar="ID",
        help="choose this test, file or glob, and change no other; repeatable",
    )
    scope.add_argument("--group", metavar="ID", help="choose the group of failures that this test is in")
    scope.add_argument("--prune", action="store_true", help="also drop entries that match no failing test")
    add("--flaky", action="store_true", help="list the chosen tests as flaky, with the failure that they had")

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
    files = _jobs_by_file(args)
    every_job = [each.job for jobs in files.values() for each in jobs]
    chosen = _chosen_tests(args, every_job)
    if args.prune:
        _require_whole(every_job, "prune with")
    updated = []
    for path, jobs in files.items():
        file = _open_baseline(_own_or_shipped(path, args))
        absent = _absent_jobs(args, path, jobs)
        lines = [
            f"renamed {label(old)} to {label(new)}" for old, new in follow_renames(file, jobs, absent, chosen)
        ]
        counts = update(file, jobs, _today(), args.reason, args.link, chosen=chosen, flaky=args.flaky)
        summary = f"{counts.added} added, {counts.removed} removed, {counts.tightened} tightened"
        if counts.relabelled:
            summary += f", {counts.relabelled} relabelled"
        if args.prune:
            pruned = prune(file, jobs, absent)
            lines += [f"pruned {label(key)}" for key in pruned]
            summary += f", {len(pruned)} pruned"
            if absent:
                lines.append(f"kept the entries of {len(absent)} job(s) of the matrix that this run lacks")
        updated.append((path, file, [*lines, summary]))
        for each in jobs:
            _say_what_stays_red(each.job)
    for path, file, lines in updated:
        _save(file, path)
        for line in lines:
            say(f"{path}: {line}")
    return ExitCode.PASS


def _chosen_tests(args: argparse.Namespace, jobs: list[JobResult]) -> set[str] | None:
    """Returns the ids that `--test` or `--group` chooses, or None without these options."""
    if args.group is not None:
        groups = [group for job in jobs for group in job.groups if args.group in group.tests]
        if not groups:
            raise ConfigError(f"--group {args.group}: give the whole id of a test that failed in this run")
        causes = {(group.category, group.signature) for group in groups}
        alike = (group for job in jobs for group in job.groups if (group.category, group.signature) in causes)
        return {test for group in alike for test in group.tests}
    if not args.test:
        if args.flaky:
            raise ConfigError("--flaky needs --test or --group, to say which tests are flaky")
        return None
    chosen: set[str] = set()
    for key in args.test:
        match = Patterns([key]).match
        tests = [test for job in jobs for test in job.tests if match(test.id)]
        if not tests:
            raise ConfigError(f"--test {key}: no test of this run has that id, or is in that file or class")
        if args.flaky and not (tests := [t for t in tests if t.outcome in FAILING or t.outcome == "flaky"]):
            raise ConfigError(f"--test {key}: it did not fail in this run, so there is no failure to record")
        chosen.update(test.id for test in tests)
    return chosen


def _absent_jobs(args: argparse.Namespace, path: Path, jobs: list[ReviewedJob]) -> list[Axes]:
    """Returns the settings of the matrix's jobs that use this baseline, and are not among these jobs."""
    project, present = Project.find(args.matrix), {each.job.id for each in jobs}
    try:
        absent = [job for job in find_jobs(project, Choice()) if job.id not in present]
    except ConfigError:
        if args.prune and project.matrix_file.exists():
            raise
        return []  # A run can be recorded without its matrix.
    names = ((job, suite_for(job.suite, job.device.type, job.settings).baseline) for job in absent)
    return [job.settings for job, name in names if name and (project.root / name).resolve() == path.resolve()]


def _require_whole(jobs: list[JobResult], action: str) -> None:
    if partial := [job.id for job in jobs if job.partial]:
        raise ConfigError(f"{partial[0]} ran only a part of its suite: {action} a whole run")


def _say_what_stays_red(job: JobResult) -> None:
    if not_run := job.counts.get("not_run", 0):
        say(f"{job.id}: {not_run} not run, and so not recorded")
    if teardowns := sum(test.status == "new" and reading.has_teardown_error(test) for test in job.tests):
        say(f"{job.id}: {teardowns} not recorded, because a baseline never excuses an error in a teardown")
    for reason in job.reasons:
        say(f"{job.id}: a baseline cannot excuse this: {reason}")


def _check(args: argparse.Namespace) -> int:
    if not args.run and not args.file:
        raise ConfigError("give a RUN to compare the baselines with, or --file to check one by itself")
    count = 0
    for path, jobs in (_jobs_by_file(args) if args.run else {args.file: []}).items():
        _require_whole([each.job for each in jobs], "check against")
        path = _own_or_shipped(path, args)
        for key, finding in findings(reading.parse_baseline(_read(path), str(path)), jobs, _today()):
            print(plain(f"{path}: {label(key)} {finding}"))
            count += 1
    say(f"{count} to look at" if count else "every entry is in order")
    return ExitCode.TESTS_FAILED if count else ExitCode.PASS


def _import(args: argparse.Namespace) -> int:
    data = _read(args.source)
    if not reading.is_disabled_list(data):
        raise ConfigError(f"{args.source} is not a .pytorch-disabled-tests.json: that is one JSON object")
    imported = reading.parse_baseline(data, str(args.source))
    for key in reading.malformed_keys(imported):
        say(f"{args.source}: the key {key!r} is malformed, and matches no test")
    file = _open_baseline(args.file) if args.file else rewrite.CommentedBaseline()
    added = merge(file, map(rewrite.CommentedEntry, imported.known))
    if args.file:
        _save(file, args.file)
        say(f"{args.file}: {added} added")
    else:
        sys.stdout.buffer.write(rewrite.write_commented(file))
    return ExitCode.PASS


def _export(args: argparse.Namespace) -> int:
    if wrong := [axis for axis in args.axis if "=" not in axis]:
        raise ConfigError(f"--axis {wrong[0]}: write NAME=VALUE, such as device=npu")
    settings = dict(axis.split("=", 1) for axis in args.axis)
    entries = reading.parse_baseline(_read(args.source), str(args.source)).known
    if unset := sorted({axis for entry in entries for axis in entry.when} - settings.keys()):
        say(f"left out: entries that depend on {', '.join(unset)}; give --axis {unset[0]}=VALUE")
    text, left_out = export_disabled(
        each for each in entries if reading.holds(each.when, settings) and not each.expired(_today())
    )
    for test in left_out:
        say(f"left out: {test!r}, as PyTorch's keys name one method of a class")
    sys.stdout.write(text)
    return ExitCode.PASS


def _jobs_by_file(args: argparse.Namespace) -> dict[Path, list[ReviewedJob]]:
    """Returns the run's jobs, grouped by their baseline. Refuses a run whose results are not complete."""
    project = Project.find(args.matrix)
    stored = open_run(args.run, project.host(), args.store, say)
    if (run := stored.result()) is None:
        raise ConfigError(f"{args.run} has no run.json: finish it with `nightrig run --resume`")
    if run.cancelled:
        raise ConfigError(f"{args.run} was cancelled, so some results are missing: use a finished run")
    if broken := next((job for job in run.jobs if job.interrupted), None):
        raise ConfigError(f"{broken.id} had an infrastructure error ({broken.reasons[0]}): use another run")
    if stored.store.exists("plan.json"):
        plan = stored.plan()
        if plan.choice.repeats:
            raise ConfigError(f"{args.run} is a repro: use the run that it repeats, {plan.choice.repeats}")
        if plan.choice.against:
            raise ConfigError(f"{args.run} is a gate, whose failures are judged by another run: use a night")
        if plan.shard:
            raise ConfigError(f"{args.run} is one shard: merge them all with `nightrig report` first")
    files: dict[Path, list[ReviewedJob]] = {}
    for job in run.jobs:
        lock = stored.lock(job.id)
        name = suite_for(lock.suite, lock.device.type, lock.settings).baseline if lock else ""
        if any(test.id.startswith(CHECK_PREFIX) for test in job.tests):
            say(f"{job.id}: left out, as one of its set-up checks failed")
        elif args.file or name:
            path = args.file or _in_project(project.root, name)
            files.setdefault(path, []).append(ReviewedJob(job, lock.settings if lock else job.axes))
        elif job.groups:
            say(f"{job.id}: left out, as its suite has no `baseline:`")
    if not files:
        raise ConfigError(
            "no job of this run has a baseline to work on: give --file, or the suite a `baseline:`"
        )
    return files


def _in_project(root: Path, name: str) -> Path:
    """Returns the baseline's path. It must be inside the project, as the lock may come from someone else."""
    path = Path(os.path.normpath(root / name))
    if not path.is_relative_to(os.path.normpath(root)):
        raise ConfigError(f"the run's baseline {name!r} is outside the project: name it with --file")
    return Path(os.path.relpath(path))


def _own_or_shipped(path: Path, args: argparse.Namespace) -> Path:
    """Returns the file that judged the run: a suite's built-in baseline, until the project has its own."""
    shipped = builtin_folder() / os.path.relpath(path, Project.find(args.matrix).root)
    return shipped if not args.file and not path.exists() and shipped.is_file() else path


def _open_baseline(path: Path) -> rewrite.CommentedBaseline:
    data = _read(path) if path.exists() else b""
    if path.suffix == ".json" or reading.is_disabled_list(data):
        raise ConfigError(
            f"{path} is in PyTorch's format, which holds only skips: make a YAML baseline of it with "
            "`nightrig baseline import`, and name that in the suite"
        )
    return rewrite.read_commented(data, str(path))


def _save(file: rewrite.CommentedBaseline, path: Path) -> None:
    data = rewrite.write_commented(file)
    reading.parse_baseline(data, f"the new {path}")  # Refuses a file that is over the size limit.
    write_atomically(path.resolve(), data)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()
