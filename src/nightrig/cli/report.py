"""`nightrig report` merges, judges and publishes runs and JUnit files."""

import argparse
from pathlib import Path

from nightrig.cli import arguments

EXAMPLES = """
nightrig report parts/* --plan plan --store s3://ci/nightly
nightrig report build/test-results/*.xml --out merged
nightrig report runs/20261225-020000-1a2b3c --support model
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths", nargs="+", metavar="PATH", help="run folders, zips or URLs, JUnit files, or folders of these"
    )
    add("--plan", default="", metavar="DIR", help="the saved plan: a job of it that is missing is an error")
    arguments.add_matrix(parser)
    arguments.add_results(parser)
    add("--support", choices=("suite", "model"), help="print a Markdown table of support by device")
    add("--relay", type=Path, metavar="FILE", help="write the inputs for PyTorch's cross-repository CI relay")


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.flow.relaying import write_relay_inputs
    from nightrig.flow.report import report
    from nightrig.flow.run_folder import RunFolder
    from nightrig.report.support import support_table

    project = Project.find(args.matrix)
    paths = [arguments.run_location(path, project, args.store) for path in args.paths]
    run, folder, code = report(project, paths, args.plan, args.out, args.store, arguments.say)
    if args.support:
        print(support_table(run, args.support))
    else:
        arguments.show_run(run, folder, args.json)
    if args.relay:
        write_relay_inputs(run, RunFolder(folder), args.relay, arguments.say)
    return code
