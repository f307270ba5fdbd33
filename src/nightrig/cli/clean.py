"""`nightrig clean` removes orphans, and old images, environments and runs."""

import argparse
from pathlib import Path

from nightrig.cli import arguments

EXAMPLES = """
nightrig clean
nightrig clean --older-than 3d --runs /data/runs
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--older-than",
        type=arguments.seconds,
        default=14 * 86400,
        metavar="TIME",
        help="remove what has not been used for this long; default: 14d",
    )
    add(
        "--runs",
        type=Path,
        default=Path("runs"),
        metavar="DIR",
        help="the folder of run folders; default: runs",
    )
    add(
        "--runtime",
        choices=arguments.RUNTIMES,
        default="auto",
        help="clean up after this runtime, as well as after the local one",
    )
    arguments.add_matrix(parser)


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.flow.cleaning import clean

    clean(Project.find(args.matrix).host(), args.runtime, args.runs, args.older_than, arguments.say)
    return 0
