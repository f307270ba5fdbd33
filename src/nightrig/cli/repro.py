import argparse
import sys
from pathlib import Path

from nightrig.cli import arguments
from nightrig.errors import ConfigError

EXAMPLES = """
nightrig repro s3://ci/nightly/20261225-020000-1a2b3c --test 'tests/test_ops.py::test_gelu'
nightrig repro artifact.zip npu-nightly-timm --device cpu
nightrig repro runs/20261225-020000-1a2b3c --test 'tests/test_ops.py::test_gelu' --repeat 20
nightrig repro runs/20261225-020000-1a2b3c --shell --source ~/src/timm
"""


def add_recorded(parser: argparse.ArgumentParser) -> None:
    """Adds the options that `repro`, `bisect` and `debug` share."""
    group = parser.add_argument_group("this host")
    group.add_argument(
        "--runtime",
        choices=arguments.RUNTIMES,
        default="",
        help="default: the recorded one; for a zip, docker",
    )
    group.add_argument(
        "--trust", action="store_true", help="treat a zip or another user's run as yours, and give it secrets"
    )
    group.add_argument("--store", default="", metavar="URL", help="where history, names and kept wheels are")
    group.add_argument("--matrix", type=Path, metavar="FILE", help="the project whose nightrig.yaml applies")


def add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help=arguments.RUN_HELP)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run(parser)
    add(
        "job",
        nargs="?",
        default="",
        metavar="JOB",
        help="default: the only job that has the test, or that failed",
    )
    add("--test", action="append", default=[], metavar="ID", help="only this test; several run in this order")
    add("--out", type=Path, metavar="DIR", help="the new run's folder; default: runs/<run id>-repro")
    add("--json", action="store_true", help="print its run.json")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--repeat", type=arguments.positive, default=1, metavar="N", help="try N times, for a failure rate")
    for mode, text in (
        ("shell", "open a shell inside the job, with the test command in its history"),
        ("pdb", "stop in pdb at a failure"),
        ("gdb", "run the tests under gdb"),
    ):
        add(f"--{mode}", dest="mode", action="store_const", const=mode, help=text)
    add = parser.add_argument_group("changes").add_argument
    add("--device", default="", metavar="cpu", help="run on this host's processor, whatever its architecture")
    add("--source", type=Path, metavar="DIR", help="a checkout in place of the suite's locked source")
    add("--backend", type=Path, metavar="PATH", help="a checkout or a wheel in place of the locked backend")
    add_recorded(parser)


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.report.text import plain
    from nightrig.repro.rerun import ReproRequest, interact, repro, summary_lines

    project = Project.find(args.matrix)
    request = ReproRequest(
        run=arguments.run_location(args.run, project, args.store, args.job),
        job=args.job,
        tests=tuple(dict.fromkeys(args.test)),
        repeat=args.repeat,
        device=args.device,
        source=args.source and args.source.expanduser(),
        backend=args.backend and args.backend.expanduser(),
        runtime=args.runtime,
        store=args.store,
        trust=args.trust,
        out=args.out,
    )
    if args.mode:
        if args.json or args.out:
            raise ConfigError(f"--{args.mode} writes no results: remove --json and --out")
        return interact(project, request, args.mode)
    result, folder, code = repro(project, request, arguments.say)
    arguments.show_run(result, folder, args.json)
    if not result.cancelled:
        text = "\n".join(["", *summary_lines(result)])
        print(plain(text), file=sys.stderr if args.json else sys.stdout)
    return code
