"""`nightrig clean` removes orphans, and old images, environments and runs; or a store's old runs."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from nightrig.cli import arguments
from nightrig.errors import ConfigError

if TYPE_CHECKING:
    from nightrig.values.host import Host

EXAMPLES = """
nightrig clean
nightrig clean --older-than 3d --runs /data/runs
nightrig clean --store s3://ci/nightly --older-than 180d --cores-older-than 7d --dry-run
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--older-than",
        type=arguments.seconds,
        metavar="TIME",
        help="remove what has not been used for this long; default: 14d, and 90d with --store",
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
    add = parser.add_argument_group("a store, in place of this host").add_argument
    add("--store", nargs="?", const="", metavar="URL", help="remove its old runs; default: nightrig.yaml's")
    add("--cores-older-than", type=arguments.seconds, metavar="TIME", help="default: 14d")
    add("--dry-run", action="store_true", help="only say what would be removed")


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project

    host = Project.find(args.matrix).host()
    if args.store is not None:
        _clean_store(args, host)
    elif args.dry_run or args.cores_older_than is not None:
        raise ConfigError("--dry-run and --cores-older-than are for a store: add --store")
    else:
        from nightrig.flow.cleaning import clean

        clean(host, args.runtime, args.runs, _seconds(args.older_than, days=14), arguments.say)
    return 0


def _clean_store(args: argparse.Namespace, host: "Host") -> None:
    from nightrig.flow.retention import apply_retention
    from nightrig.store import open_store

    if not (url := args.store or host.store):
        raise ConfigError("nightrig.yaml names no store: write --store s3://bucket/prefix, or a folder")
    runs, cores = _seconds(args.older_than, days=90), _seconds(args.cores_older_than, days=14)
    apply_retention(open_store(url, host.s3), runs, cores, arguments.say, dry_run=args.dry_run)


def _seconds(given: float | None, *, days: int) -> float:
    return days * 86400 if given is None else given
