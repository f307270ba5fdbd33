import argparse

from nightrig.cli.arguments import run_location
from nightrig.cli.repro import add_recorded, add_run

EXAMPLES = """
nightrig debug runs/20261225-020000-1a2b3c
nightrig debug s3://ci/nightly/20261225-020000-1a2b3c 'tests/test_ops.py::test_gelu' --job npu-nightly-timm
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run(parser)
    add("crash", nargs="?", default="", metavar="CRASH", help="its name or its test; default: the only core")
    add("--job", default="", metavar="JOB", help="default: the only one that has this crash")
    add_recorded(parser)


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.repro.debug import debug
    from nightrig.repro.session import RecordedRequest

    project = Project.find(args.matrix)
    run = run_location(args.run, project, args.store, args.job)
    request = RecordedRequest(run=run, job=args.job, runtime=args.runtime, store=args.store, trust=args.trust)
    return debug(project, request, args.crash)
