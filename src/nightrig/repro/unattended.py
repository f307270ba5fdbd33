"""The option `run --bisect`: bisects one test of each group of new failures, until the time is up."""

import threading
import time
from collections.abc import Sequence

from nightrig.concurrency import unless_cancelled
from nightrig.errors import Cancelled, NightrigError
from nightrig.flow.culprits import BisectedTest, Culprits
from nightrig.flow.executor import Executor
from nightrig.flow.run_folder import RunFolder
from nightrig.report.commands import quote
from nightrig.repro.bisect import Bisector, BisectRequest, StepsOnly, folder_name
from nightrig.repro.recorded import RecordedJob, RunSources
from nightrig.runtime import open_runtime
from nightrig.values.plan import Plan
from nightrig.values.result import Group, JobResult


def bisect_new(
    executor: Executor,
    folder: RunFolder,
    plan: Plan,
    jobs: Sequence[JobResult],
    seconds: float,
    device_ids: tuple[str, ...],
) -> None:
    """Saves each culprit in its job's folder. An error is printed, and changes no verdict."""
    stop = threading.Event()
    threading.Thread(target=_stop_in_time, args=(executor.cancel, stop, seconds), daemon=True).start()
    progress = StepsOnly(executor.progress)
    sources = RunSources(executor.project, folder, plan, "", progress.say)
    try:
        for job, _, test in _tests_to_bisect(jobs, folder):
            progress.say(f"{job.id}: bisecting {test}")
            try:
                recorded = RecordedJob(folder, plan, job.id)
                place = folder.path / "bisections" / folder_name(recorded, test)
                runtime = open_runtime(executor.runtime.name, executor.host, sources.cache)
                limited = Executor(executor.project, sources.cache, runtime, progress, stop, device_ids)
                request = BisectRequest(run=folder.url, test=test)
                culprit = unless_cancelled(
                    Bisector(limited, recorded, sources, request, place).run, stop
                ).culprit
            except Cancelled:
                if not executor.cancel.is_set():
                    words = (str(folder.path), job.id, "--test", test, "--out", str(place))
                    progress.say(f"the time is up; to go on: nightrig bisect {' '.join(map(quote, words))}")
                break
            except (NightrigError, OSError) as error:
                progress.say(executor.mask.text(f"{job.id}: no culprit: {error}"))
            else:
                answer = BisectedTest(culprit.summary(), culprit.notes)
                folder.add_culprits(job.id, Culprits(by_test={test: answer}))
    finally:
        stop.set()


def _tests_to_bisect(jobs: Sequence[JobResult], folder: RunFolder) -> list[tuple[JobResult, Group, str]]:
    """Returns each group with its quickest test. Groups that began tonight come first, then larger ones."""
    cases = []
    for job in jobs:
        if not job.reproducible:
            continue
        known = folder.culprits(job.id)
        tests = {test.id: test for test in job.tests if test.status == "new" and test.outcome != "not_run"}
        for group in job.groups:
            members = [tests[test] for test in group.tests if test in tests]
            if members and not any(map(known.has_culprit, group.tests)):
                test = min(members, key=lambda test: (bool(test.since), test.duration))
                cases.append(((bool(test.since), -group.new), job, group, test.id))
    return [case[1:] for case in sorted(cases, key=lambda case: case[0])]


def _stop_in_time(cancel: threading.Event, stop: threading.Event, seconds: float) -> None:
    """Sets `stop` when the run is cancelled, or after `seconds`."""
    deadline = time.monotonic() + seconds
    while not stop.wait(0.05):
        if cancel.is_set() or time.monotonic() >= deadline:
            stop.set()
