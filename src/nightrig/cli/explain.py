"""`nightrig explain` finds out why a recorded test failed."""

import argparse
import sys
from pathlib import Path

from nightrig.cli.arguments import run_location
from nightrig.cli.repro import add_recorded, add_run
from nightrig.errors import ExitCode

EXAMPLES = """
nightrig explain runs/20261225-020000-1a2b3c --test 'tests/test_models.py::test_training'
nightrig explain s3://ci/nightly/20261225-020000-1a2b3c npu-nightly-timm --test 'test_a.py::test_b' --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run(parser)
    add("job", nargs="?", default="", metavar="JOB", help="default: the only failed one that has the test")
    add("--test", required=True, metavar="ID", help="a test that failed in RUN")
    add("--out", type=Path, metavar="DIR", help="for logs and scripts; default: runs/<run id>-explain-<hash>")
    add("--json", action="store_true", help="print the explanation as JSON")
    add_recorded(parser)


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.explain.command import ExplainRequest, explain_test
    from nightrig.report.explanations import explanation_lines
    from nightrig.report.json_output import print_json
    from nightrig.report.text import plain

    project = Project.find(args.matrix)
    request = ExplainRequest(
        run=run_location(args.run, project, args.store, args.job),
        job=args.job,
        test=args.test,
        runtime=args.runtime,
        store=args.store,
        trust=args.trust,
        out=args.out,
    )
    found = explain_test(project, request)
    print(plain("\n".join(["", *explanation_lines(found)])), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print_json(found)
    return ExitCode.PASS
