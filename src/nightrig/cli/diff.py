"""`nightrig diff` compares two runs, or two jobs."""

import argparse

from nightrig.cli import arguments

EXAMPLES = """
nightrig diff v2.1.0 latest --store s3://ci/nightly > notes.md
nightrig diff runs/20261224-020000-9f8e7d runs/20261225-020000-1a2b3c --json
nightrig diff latest/jobs/cpu-nightly-timm latest/jobs/npu-nightly-timm
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="A", help=f"{arguments.RUN_HELP}; RUN/jobs/JOB is one job")
    add("after", metavar="B", help="the same; the exit code is 1 if B is worse than A")
    add("--json", action="store_true", help="print JSON in place of Markdown")
    arguments.add_matrix(parser)
    arguments.add_store(parser)


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.flow.comparing import diff_runs, open_compared
    from nightrig.judge.verdict import EXIT_CODES
    from nightrig.report.diff import diff_markdown
    from nightrig.report.json_output import print_json

    host = Project.find(args.matrix).host()
    before, after = (
        open_compared(text, host, args.store, arguments.say) for text in (args.before, args.after)
    )
    diff = diff_runs(before, after)
    if args.json:
        print_json(diff)
    else:
        print(diff_markdown(diff, args.before, args.after))
    return EXIT_CODES[diff.verdict]
