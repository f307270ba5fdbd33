"""`nightrig doctor` checks whether this host can run the matrix's jobs."""

import argparse

from nightrig.cli import arguments
from nightrig.errors import ExitCode

EXAMPLES = """
nightrig doctor
nightrig doctor --device npu --contract
nightrig doctor --device npu --runtime docker --store s3://ci/nightly --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_matrix(parser)
    parser.add_argument(
        "--device",
        type=arguments.words,
        action="extend",
        default=[],
        metavar="D",
        help="check for this device's jobs; default: this host's",
    )
    parser.add_argument("--runtime", choices=arguments.RUNTIMES, default="auto", help="default: auto")
    arguments.add_store(parser)
    parser.add_argument(
        "--contract",
        action="store_true",
        help="install the backend and try its contract; default: only if the profile has contract.load",
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def main(args: argparse.Namespace) -> int:
    from nightrig.config.project import Project
    from nightrig.doctor import examine
    from nightrig.report.json_output import print_json
    from nightrig.report.text import counted, plain
    from nightrig.values.base import FORMAT

    findings = examine(Project.find(args.matrix), args.device, args.runtime, args.store, args.contract)
    states = [finding.state for finding in findings]
    if args.json:
        print_json({"format": FORMAT, "ok": "problem" not in states, "findings": findings})
    else:
        for finding in findings:
            text = finding.detail + (f"\nfix: {finding.fix}" if finding.fix else "")
            print(plain(f"{finding.state:8} {finding.check:8} {text}").replace("\n", "\n" + " " * 18))
        problems, warnings = states.count("problem"), states.count("warning")
        print(f"\n{counted(problems, 'problem')}, {counted(warnings, 'warning')}")
    return ExitCode.INFRASTRUCTURE if "problem" in states else ExitCode.PASS
