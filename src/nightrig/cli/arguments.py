"""Defines the options and the output that several commands share."""

import argparse
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from nightrig import runtime
from nightrig.errors import ConfigError

if TYPE_CHECKING:
    from nightrig.config.project import Project
    from nightrig.values.plan import Choice
    from nightrig.values.result import RunResult

RUNTIMES = runtime.CHOICES
RUN_HELP = "a run's folder, zip or URL; or `latest`, a name or an id in the store"


def add_matrix(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--matrix", type=Path, metavar="FILE", help="default: ./matrix.yaml")


def add_selection(parser: argparse.ArgumentParser, devices: str) -> None:
    group = parser.add_argument_group("selection (repeat an option, or use commas, for several)")
    add_matrix(group)
    for flag, name, text in (
        ("--device", "D", f"only this device's jobs; default: {devices}"),
        ("--only", "JOB", "only this job, by its id"),
        ("--suite", "S", "this suite in place of the matrix's"),
        ("--torch", "T", "nightly, nightly-YYYYMMDD, a version or none, in place of the matrix's"),
    ):
        group.add_argument(flag, type=words, action="extend", default=[], metavar=name, help=text)
    group = parser.add_argument_group("other code (PLACE is URL, URL@REF, @REF or a folder)")
    for flag, name, text in (
        ("--source", "[SUITE=]PLACE", "take a suite's tests from a mirror, a fork or a folder"),
        ("--patch", "[SUITE=]FILE", "apply a patch to a suite's source"),
    ):
        group.add_argument(flag, action="append", default=[], metavar=name, help=text)
    group.add_argument(
        "--backend",
        default="",
        metavar="PLACE",
        help="build the backend from there; or a version, or FILE.whl",
    )
    group.add_argument(
        "--against",
        default="",
        metavar="RUN",
        help="put that code into the locks of RUN, such as `latest`, and fail only for what gets worse",
    )
    group.add_argument(
        "--refresh", action="store_true", help="ask the indexes again for unpinned requirements"
    )


def add_keywords(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "-k",
        dest="keywords",
        type=_keywords,
        default="",
        metavar="EXPRESSION",
        help="only those of each suite's tests that match, as in pytest: 'conv and not float64'",
    )


def _keywords(text: str) -> str:
    from nightrig.agent.keywords import keyword_matcher

    try:
        if text.strip():
            keyword_matcher(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text[:200]!r} is not an expression: {error}") from None
    return text.strip()


def add_results(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="the run's folder; default: runs/<run id>")
    add_store(parser)
    parser.add_argument("--json", action="store_true", help="print run.json")


def add_store(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument("--store", default="", metavar="URL", help="s3://bucket/prefix, or a folder")


def run_location(text: str, project: "Project", store: str, job: str = "") -> str:
    """Returns the folder, zip or URL of the run that a RUN argument names. `latest` must have `job`."""
    from nightrig.flow.named_runs import locate_for_job

    return locate_for_job(text, project.host(), store, say, job)


def choice_of(args: argparse.Namespace) -> "Choice":
    """Returns what the selection options ask for."""
    from nightrig.values.plan import Choice

    backend = args.backend
    if backend and not re.fullmatch(r"\d+(\.\d+)+[\w.+]*", backend):
        backend = _absolute_place(backend, "--backend")
    return Choice(
        devices=tuple(dict.fromkeys(args.device)),
        only=tuple(dict.fromkeys(args.only)),
        suites=tuple(args.suite),
        torches=tuple(args.torch),
        sources=tuple(_absolute_place(place, "--source") for place in args.source),
        patches=tuple(_absolute_place(file, "--patch") for file in args.patch),
        backend=backend,
        against=args.against,
    )


def _absolute_place(text: str, flag: str) -> str:
    """Makes a folder or file absolute: on the command line, paths start at the current folder."""
    from nightrig.config.overrides import is_folder, split_target

    suite, place = split_target(text)
    if not is_folder(place):
        return text
    path = os.path.abspath(os.path.expanduser(place))
    if not (place and os.path.exists(path)):
        raise ConfigError(f"{flag} {text}: no such file or folder; a git ref is written @{place}")
    return f"{suite}={path}" if suite else path


def words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def seconds(text: str) -> float:
    from nightrig.config.yamlfile import read_seconds

    try:
        return read_seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def say(text: str) -> None:
    """Prints a line on stderr, with any job's text made safe."""
    from nightrig.report.text import plain

    print(plain(text), file=sys.stderr)


def show_run(run: "RunResult", folder: Path, as_json: bool) -> None:
    """Prints a run's summary, its annotations on GitHub, and `run.json` if it was asked for."""
    from nightrig.report import github, json_output
    from nightrig.report.terminal import print_summary

    github.announce(run)
    print_summary(run, folder, stderr=as_json)
    if as_json:
        sys.stdout.buffer.writelines(json_output.render(run, folder))
