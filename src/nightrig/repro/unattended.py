"""`run --bisect`: one bisection for each group of new failures, for as long as the time lasts."""

import threading
import time
from collections.abc import Sequence

from nightrig.concurrency import unless_cancelled
from nightrig.errors import Cancelled, NightrigError
from nightrig.flow.culprits import read_culprits, save_culprit
from nightrig.flow.executor import Executor
from nightrig.flow.run_folder import RunFolder
from nightrig.report.commands import quote
from nightrig.repro.archive import Archive
from nightrig.repro.bisect import Hunt, Quiet, Request, folder_name
from nightrig.repro.recorded import read_job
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
    """Saves each culprit in its job's folder. Whatever goes wrong is said, and changes no verdict."""
    stop = threading.Event()
    threading.Thread(target=_watch, args=(executor.cancel, stop, seconds), daemon=True).start()
    progress = Quiet(executor.progress)
    archive = Archive(executor.project, folder.store, plan, "", progress.say)
    try:
        for job, group, test in _cases(jobs, folder):
            progress.say(f"{job.id}: bisecting {test}")
            try:
                recorded = read_job(folder.store, plan, job.id)
                place = folder.path / "bisections" / folder_name(recorded, test)
                runtime = open_runtime(executor.runtime.name, executor.host, archive.cache)
                limited = Executor(executor.project, archive.cache, runtime, progress, stop, device_ids)
                hunt = Hunt(limited, recorded, archive, Request(str(folder.path), test), place)
                culprit = unless_cancelled(hunt.run, stop).culprit
            except Cancelled:
                if not executor.cancel.is_set():
                    words = (str(folder.path), job.id, "--test", test, "--out", str(place))
                    progress.say(f"the time is up; to go on: nightrig bisect {' '.join(map(quote, words))}")
                break
            except (NightrigError, OSError) as error:
                progress.say(executor.mask.text(f"{job.id}: no culprit: {error}"))
            else:
                save_culprit(folder.store, job.id, group.signature, culprit.summary)
    finally:
        stop.set()


def _cases(jobs: Sequence[JobResult], folder: RunFolder) -> list[tuple[JobResult, Group, str]]:
    """Each group with its quickest test. Those that began tonight come first, then the larger ones."""
    cases = []
    for job in jobs:
        known = read_culprits(folder.store, job.id)
        tests = {test.id: test for test in job.tests if test.status == "new" and test.outcome != "not_run"}
        for group in job.groups if job.reproducible else ():
            members = [tests[test] for test in group.tests if test in tests]
            if members and group.signature not in known:
                test = min(members, key=lambda test: (bool(test.since), test.duration))
                cases.append(((bool(test.since), -group.new), job, group, test.id))
    return [case[1:] for case in sorted(cases, key=lambda case: case[0])]


def _watch(cancel: threading.Event, stop: threading.Event, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not stop.wait(0.05):
        if cancel.is_set() or time.monotonic() >= deadline:
            stop.set()
