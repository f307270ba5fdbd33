"""`nightrig run` runs the matrix's jobs, a saved plan, or the rest of an interrupted run."""

import argparse
import re
import time
from pathlib import Path

from nightrig.cli import arguments
from nightrig.values.attempt import Shard

EXAMPLES = """
nightrig run
nightrig run --device npu --store s3://ci/nightly
nightrig run --device sim --suite parity-smoke --torch 2.13.0
nightrig run --budget 15m --fail-fast -k 'not float64'
nightrig run --against latest --backend ~/src/torch_npu
nightrig run --resume runs/20261225-020000-1a2b3c
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_selection(parser, "this host's")
    group = parser.add_argument_group("running")
    add = group.add_argument
    add("--runtime", choices=arguments.RUNTIMES, help="default: docker if an engine answers, else local")
    add(
        "-j",
        "--jobs",
        type=arguments.positive,
        metavar="N",
        help="jobs to run at once; default: one for each chip",
    )
    add("--device-ids", type=arguments.words, default=[], metavar="0,1", help="lease only these chips")
    add("--plan", default="", metavar="DIR", help="run the locks that `plan --out` saved, without resolving")
    add(
        "--shard",
        type=_shard,
        metavar="I/N",
        help="run this machine's share of each job; `report` merges them",
    )
    add("--resume", type=Path, metavar="DIR", help="continue a run that was interrupted")
    add(
        "--rerun-disabled",
        action="store_true",
        help="run only the tests that baselines skip, to see which pass",
    )
    add(
        "--cpu-control",
        type=arguments.seconds,
        default=300,
        metavar="TIME",
        help="time for each job to rerun new failures on the CPU; default: 5m; 0 also turns off --explain",
    )
    add(
        "--explain",
        type=arguments.seconds,
        metavar="TIME",
        help="time for each job to explain its new failures; default: 10m on an accelerator; 0 is off",
    )
    add(
        "--bisect",
        type=arguments.seconds,
        nargs="?",
        const=3600,
        default=0,
        metavar="TIME",
        help="find the culprit of each group of new failures, within this total time; default: 1h",
    )
    part = parser.add_argument_group("a quick answer from a part of the tests")
    arguments.add_keywords(part)
    part.add_argument(
        "--budget",
        type=_budget,
        default=0,
        metavar="TIME",
        help="end the whole command within this time, such as 15m; the tests most likely to fail run first",
    )
    part.add_argument("--fail-fast", action="store_true", help="stop at the first new failure")
    arguments.add_results(parser.add_argument_group("results"))


def main(args: argparse.Namespace) -> int:
    started = time.time()  # The imports below count against a budget too.
    from nightrig.flow.run import run
    from nightrig.flow.run_setup import RunRequest
    from nightrig.values.plan import Limits

    request = RunRequest(
        matrix=args.matrix,
        choice=arguments.choice_of(args),
        plan=args.plan,
        resume=args.resume,
        out=args.out,
        store=args.store,
        runtime=args.runtime or "",
        shard=args.shard,
        parallel=args.jobs or 0,
        device_ids=tuple(args.device_ids),
        control_seconds=args.cpu_control,
        explain_seconds=args.explain,
        bisect_seconds=args.bisect,
        rerun_disabled=args.rerun_disabled,
        refresh=args.refresh,
        limits=Limits(args.keywords, args.budget, args.fail_fast),
        started=started,
    )
    result, folder, code = run(request)
    arguments.show_run(result, folder, args.json)
    return code


def _budget(text: str) -> float:
    if not (seconds := arguments.seconds(text)):
        raise argparse.ArgumentTypeError("a budget of 0 leaves no time for any test")
    return seconds


def _shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,4})/(\d{1,4})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 1/4")
    return Shard(int(match[1]), int(match[2]))
