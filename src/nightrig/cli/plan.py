"""`nightrig plan` lists the jobs, and can resolve and save them."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from nightrig.cli import arguments
from nightrig.config.github_matrix import github_builds, github_matrix, missing_labels, queue_warnings
from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.errors import ConfigError, ExitCode
from nightrig.runtime import AUTO
from nightrig.values.base import FORMAT
from nightrig.values.job import Job
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan

if TYPE_CHECKING:
    from nightrig.flow.collecting import Listing

EXAMPLES = """
nightrig plan
nightrig plan --device npu --show
nightrig plan --device cpu --resolve --json
nightrig plan --device cpu --suite einops --collect -k reduce
nightrig plan --out plan && nightrig run --plan plan --shard 1/2
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_selection(parser, "all")
    add = parser.add_argument
    add("--resolve", action="store_true", help="also find each job's exact packages and commits")
    add("--out", type=Path, metavar="DIR", help="resolve, and save the run id and locks for `run --plan`")
    arguments.add_store(parser)
    collecting = parser.add_argument_group("listing tests")
    collecting.add_argument(
        "--collect", action="store_true", help="prepare each job on this host and list its tests; none is run"
    )
    collecting.add_argument("--runtime", choices=arguments.RUNTIMES, help="as for `run`")
    arguments.add_keywords(collecting)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--github", action="store_true", help="print a GitHub Actions matrix, and set outputs")
    forms.add_argument("--json", action="store_true", help="print the jobs as JSON")
    forms.add_argument(
        "--show", action="store_true", help="print each job's Dockerfile and container settings"
    )


def main(args: argparse.Namespace) -> int:
    project, choice = Project.find(args.matrix), arguments.choice_of(args)
    if args.collect and (args.github or args.show):
        raise ConfigError("--collect prints the tests as text or with --json: drop --github and --show")
    if not args.collect and (args.keywords or args.runtime):
        raise ConfigError("-k and --runtime go with --collect; a saved plan takes them from `run --plan`")
    if args.collect and not (choice.devices or choice.only):
        from nightrig.flow.run_setup import device_of_host

        choice = replace(choice, devices=(device_of_host(project)[0],))
    reference = None
    if choice.against:
        from nightrig.flow.gating import ReferenceRun

        reference = ReferenceRun.open(project, choice, args.store, arguments.say)
    jobs, choice = (reference.jobs, reference.choice) if reference else (find_jobs(project, choice), choice)
    if warning := project.hidden_settings():
        arguments.say(warning)
    plan: Plan | None = None
    locks: dict[str, Lock] = {}
    if args.resolve or args.out or args.collect:
        from nightrig.flow.planning import resolve_plan

        plan, locks = resolve_plan(
            project, jobs, choice, args.out, args.store, args.refresh, arguments.say, reference
        )
    failed = [job for job in plan.jobs if job.error] if plan else []
    for job in failed:
        arguments.say(f"{job.id}: {job.error}")
    if args.github and len(failed) < len(jobs):
        # The others still run; `report --plan` makes an error of each job that did not resolve.
        _print_github_matrix(project, [job for job in jobs if not plan or job.id in locks], plan, locks)
        return ExitCode.PASS
    listings: dict[str, Listing] = {}
    if plan and args.collect:
        from nightrig.flow.collecting import collect_tests

        listings = collect_tests(project, list(locks.values()), plan.id, args.runtime or AUTO, args.keywords)
    if args.json:
        print(json.dumps(_as_json(jobs, plan, locks, listings), indent=1))
    elif args.collect:
        _print_tests(listings)
    elif args.show:
        _print_dockerfiles(project, jobs)
    else:
        _print_jobs(jobs, locks)
    if any(job.misconfigured for job in failed):
        return ExitCode.USAGE
    if failed:
        return ExitCode.INFRASTRUCTURE
    return max((listing.code for listing in listings.values()), default=ExitCode.PASS)


def _as_json(
    jobs: list[Job], plan: Plan | None, locks: dict[str, Lock], listings: "dict[str, Listing]"
) -> dict[str, object]:
    errors = {job.id: job.error for job in plan.jobs if job.error} if plan else {}
    entries = [
        {"id": job.id, "axes": job.axes}
        | ({"packages": locks[job.id].packages} if job.id in locks else {})
        | ({"error": errors[job.id]} if job.id in errors else {})
        | ({"tests": found.tests, "problems": found.problems} if (found := listings.get(job.id)) else {})
        for job in jobs
    ]
    return {"format": FORMAT, **({"id": plan.id} if plan else {}), "jobs": entries}


def _print_github_matrix(
    project: Project, jobs: list[Job], plan: Plan | None, locks: dict[str, Lock]
) -> None:
    annotation = "::warning::" if os.environ.get("GITHUB_ACTIONS") else "warning: "
    warnings = [missing_labels(job.axes["device"], job.device) for job in jobs]
    if not os.environ.get("NIGHTRIG_MAX_LEGS"):
        warnings += queue_warnings(jobs)
    for warning in dict.fromkeys(filter(None, warnings)):
        arguments.say(annotation + warning)
    base_images = project.host().base_images
    matrix = json.dumps(github_matrix(jobs, base_images), separators=(",", ":"))
    print(matrix)
    from_source = [job for job in jobs if job.id in locks and locks[job.id].backend_source]
    legs = github_builds(from_source, base_images) if plan and plan.store else []
    builds = json.dumps({"include": legs}, separators=(",", ":")) if legs else ""
    if outputs := os.environ.get("GITHUB_OUTPUT"):
        with open(outputs, "a") as file:
            file.write(f"matrix={matrix}\nrun={plan.id if plan else ''}\nbuilds={builds}\n")


def _print_tests(listings: "dict[str, Listing]") -> None:
    """Prints the ids, each after its job's id if there are several jobs. Problems go to stderr."""
    from nightrig.report.text import counted, plain

    for job, listing in listings.items():
        for test in listing.tests:
            print(plain(f"{job}  {test}" if len(listings) > 1 else test))
    for job, listing in listings.items():
        for line in (counted(len(listing.tests), "test"), *listing.problems):
            arguments.say(f"{job}: {line}")


def _print_dockerfiles(project: Project, jobs: list[Job]) -> None:
    from nightrig.runtime.docker.description import describe

    host = project.host()
    for job in jobs:
        print(f"# ===== {job.id} =====\n{describe(job, host)}")


def _print_jobs(jobs: list[Job], locks: dict[str, Lock]) -> None:
    width = max(len(job.id) for job in jobs)
    for job in jobs:
        words = [f"{axis}={value}" for axis, value in job.axes.items()]
        if job.device.backend:
            origin = "from source" if job.builds_backend else job.backend_version or job.backend_wheel
            words.append(f"({job.device.backend.package} {origin or 'from the index'})")
        if job.device.simulated:
            words.append("(simulated)")
        if lock := locks.get(job.id):
            words.append(f"-> torch {lock.torch or 'none'}, {len(lock.packages)} packages")
        print(f"{job.id:{width}}  {' '.join(words)}")
        for note in lock.notes if lock else job.notes:
            arguments.say(f"{job.id}: {note}")
