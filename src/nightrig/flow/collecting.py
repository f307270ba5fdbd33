"""Lists the tests of each job for `plan --collect`: it prepares the job, collects, and runs no test."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import ExitCode
from nightrig.flow.executor import Executor, effective_suite
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.job_runner import JobRunner
from nightrig.flow.planning import open_cache
from nightrig.judge.attempts import attempt_logs
from nightrig.report.progress import display
from nightrig.runtime import open_runtime
from nightrig.values.events import Check, Event, Problem
from nightrig.values.lock import Lock
from nightrig.values.result import FAILING


class Listing(NamedTuple):
    """What one job collected."""

    tests: list[str]
    problems: list[str]
    code: ExitCode


def collect_tests(
    project: Project, locks: Sequence[Lock], run_id: str, runtime_name: str, keywords: str
) -> dict[str, Listing]:
    """Returns each job's listing. A job that cannot be collected does not stop the others."""
    cache = open_cache(project.host())
    runtime = open_runtime(runtime_name, project.host(), cache)
    with (
        on_signals() as cancel,
        display([lock.job for lock in locks]) as progress,
        tempfile.TemporaryDirectory(prefix="nightrig-collect-") as scratch,
    ):
        executor = Executor(project, cache, runtime, progress, cancel)

        def collect(lock: Lock) -> Listing:
            runner = JobRunner(executor, lock, JobFolder(Path(scratch, lock.job), executor.mask), run_id)
            if runner.prepare():
                runner.collect(keywords)
            listing = _listing(lock, runner.events(), keywords)
            return listing._replace(code=ExitCode.USAGE) if runner.misconfigured else listing

        return unless_cancelled(lambda: {lock.job: collect(lock) for lock in locks}, cancel)


def _listing(lock: Lock, events: Sequence[Event], keywords: str) -> Listing:
    """Returns the collected tests, with each problem that would fail the job whatever its tests did."""
    attempt = attempt_logs(events)[-1]
    # Files that cannot be loaded, or that skip themselves, are the only results.
    files = {result.id: result for result in attempt.results}
    tests = [test for test in attempt.collected() if test not in files]
    problems = [f"{check.name}: {check.message}" for check in attempt.all(Check)]
    problems += [problem.message for problem in attempt.all(Problem)]
    problems += [f"{id}: {result.message}" for id, result in files.items() if result.outcome in FAILING]
    if attempt.errors:
        return Listing(tests, attempt.errors + problems, ExitCode.INFRASTRUCTURE)
    suite = effective_suite(lock)
    # A command may report any number of cases, and only when it runs.
    least = 1 if keywords else min(suite.min_tests, 1) if suite.commands else suite.min_tests
    if not problems and len(tests) < least:
        too_few = f"{len(tests)} collected, and min_tests is {least}: check the suite's paths and -k"
        problems.append(f"-k `{keywords}` selects no test" if keywords else too_few)
    return Listing(tests, problems, ExitCode.TESTS_FAILED if problems else ExitCode.PASS)
