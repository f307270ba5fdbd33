import argparse
import sys
from pathlib import Path

from nightrig.cli import arguments
from nightrig.cli.repro import add_recorded, add_run
from nightrig.errors import ExitCode

EXAMPLES = """
nightrig bisect s3://ci/nightly/20261225-020000-1a2b3c --test 'tests/test_ops.py::test_gelu'
nightrig bisect runs/20261225-020000-1a2b3c --test 'tests/test_ops.py::test_gelu' --good nightly-20261101
nightrig bisect runs/20261225-020000-1a2b3c --test nightrig::backend-build
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run(parser)
    add("job", nargs="?", default="", metavar="JOB", help="default: the only failed one that has the test")
    add("--test", required=True, metavar="ID", help="a test that failed in RUN")
    ends = "nightly-YYYYMMDD, a version of torch, PACKAGE==VERSION, or a run"
    add("--good", default="", metavar="END", help=f"{ends}; default: the test's last pass in history")
    add("--bad", default="", metavar="END", help="the same; default: RUN")
    add(
        "--repeat",
        type=arguments.positive,
        metavar="N",
        help="passes that make a probe good; default: measured",
    )
    add("--out", type=Path, metavar="DIR", help="keeps the probes; default: runs/<run id>-bisect-<hash>")
    add("--json", action="store_true", help="print the culprit and every probe")
    add_recorded(parser)


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.flow.named_runs import RUN_ID
    from nightrig.report.json_output import print_json
    from nightrig.report.text import plain
    from nightrig.repro.bisect import BisectRequest, bisect
    from nightrig.repro.endpoints import torch_named

    project = Project.find(args.matrix)

    def end(text: str) -> str:
        is_torch_or_run_id = torch_named(text) or RUN_ID.fullmatch(text)  # History is asked for an id.
        return text if is_torch_or_run_id else arguments.run_location(text, project, args.store, args.job)

    request = BisectRequest(
        run=arguments.run_location(args.run, project, args.store, args.job),
        job=args.job,
        test=args.test,
        good=end(args.good),
        bad=end(args.bad),
        repeat=args.repeat or 0,
        runtime=args.runtime,
        store=args.store,
        trust=args.trust,
        out=args.out,
    )
    found = bisect(project, request)
    print(plain("\n".join(["", *found.culprit.lines()])), file=sys.stderr if args.json else sys.stdout)
    if args.json:
        print_json(found)
    return ExitCode.PASS
