"""`nightrig build` builds the wheels of a saved plan, and puts them in the store."""

import argparse

from nightrig.cli import arguments

EXAMPLES = """
nightrig plan --out plan && nightrig build --plan plan --store s3://ci/nightly
nightrig build --plan plan --device npu --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--plan", required=True, metavar="DIR", help="the folder that `plan --out` saved")
    for flag, name, text in (
        ("--device", "D", "only this device's jobs; default: all"),
        ("--only", "JOB", "only this job, by its id"),
    ):
        add(flag, type=arguments.words, action="extend", default=[], metavar=name, help=text)
    arguments.add_matrix(parser)
    add("--runtime", choices=arguments.RUNTIMES, default="auto", help="the one in which the jobs will run")
    arguments.add_store(parser)
    add("--json", action="store_true", help="print each job's wheels as JSON")


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.flow.building import build_plan
    from nightrig.report.json_output import print_json
    from nightrig.report.text import plain
    from nightrig.values.plan import Choice

    project, choice = Project.find(args.matrix), Choice(devices=tuple(args.device), only=tuple(args.only))
    result, code = build_plan(project, args.plan, choice, args.runtime, args.store, arguments.say)
    for job in result.jobs:
        if job.error:
            arguments.say(f"{job.id}: {job.error}")
        elif not args.json:
            names = ", ".join(wheel.filename for wheel in job.wheels)
            print(plain(f"{job.id}: {names or 'nothing to build'}"))
    if args.json:
        print_json(result)
    return code
