"""`nightrig name` keeps a run under a name, or lists the names."""

import argparse

from nightrig.cli import arguments
from nightrig.errors import ConfigError, ExitCode

EXAMPLES = """
nightrig name latest v2.1.0 --store s3://ci/nightly
nightrig name --store s3://ci/nightly
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", nargs="?", metavar="RUN", help=f"{arguments.RUN_HELP}; without one, the names are listed")
    add("name", nargs="?", metavar="NAME", help="such as a release's version")
    add("--force", action="store_true", help="move the name, if another run has it")
    arguments.add_matrix(parser)
    arguments.add_store(parser)


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.flow import named_runs
    from nightrig.report.text import plain

    host = Project.find(args.matrix).host()
    store = named_runs.store_of_runs(host, args.store)
    if args.run is None:
        names = named_runs.names(store)
        for name, folder in names.items():
            print(plain(f"{name}  {folder}"))
        if not names:
            arguments.say(f"no run in {store.url} has a name")
        return ExitCode.PASS
    if args.name is None:
        raise ConfigError("give both a run and its name, such as: nightrig name latest v2.1.0")
    run = named_runs.open_run(args.run, host, args.store, arguments.say)
    folder = named_runs.give_name(store, run, args.name, move=args.force)
    arguments.say(f"{args.name} is now the name of the run {folder} in {store.url}")
    return ExitCode.PASS
