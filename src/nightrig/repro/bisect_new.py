"""The option `run --bisect`: bisects the groups of new failures, until the time is up.

Tests with one message can have different culprits. So a culprit counts only for the tests that were tried on
both sides of it, and the rest of the group is bisected again after every group has had a turn.
"""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from nightrig.concurrency import Stop, unless_cancelled
from nightrig.errors import Cancelled, NightrigError
from nightrig.flow.culprits import BisectedTest, Culprits
from nightrig.flow.executor import Executor
from nightrig.flow.run_folder import RunFolder
from nightrig.report.commands import quote
from nightrig.report.progress import StepsOnly
from nightrig.repro.bisect import Bisector, BisectRequest, folder_name
from nightrig.repro.probes import FlakyTest
from nightrig.repro.recorded import RecordedJob, RunSources
from nightrig.runtime import open_runtime
from nightrig.values.plan import Plan
from nightrig.values.result import JobResult

MAX_OTHER_TESTS = 100
"""How many of a group's other tests are tried on one culprit."""


def bisect_new(
    executor: Executor,
    folder: RunFolder,
    plan: Plan,
    jobs: Sequence[JobResult],
    seconds: float,
    device_ids: tuple[str, ...],
) -> None:
    """Saves each culprit in its job's folder. An error is reported, and changes no verdict."""
    stop = Stop(executor.cancel, "", at=time.time() + seconds)
    progress = StepsOnly(executor.progress)
    sources = RunSources(executor.project, folder, plan, "", progress.say)

    def save(job: str, tests: Sequence[str], answer: BisectedTest) -> None:
        mask = executor.mask.text
        masked = BisectedTest(mask(answer.culprit), tuple(map(mask, answer.notes)))
        folder.add_culprits(job, Culprits(by_test=dict.fromkeys(tests, masked)))

    try:
        waiting = deque(_groups_to_bisect(jobs, folder))
        while waiting:
            job, (test, *others) = waiting.popleft()
            progress.say(f"{job.id}: bisecting {test}")
            try:
                recorded = RecordedJob(folder, plan, job.id)
                place = folder.path / "bisections" / folder_name(recorded, test)
                runtime = open_runtime(executor.runtime.name, executor.host, sources.cache)
                limited = Executor(executor.project, sources.cache, runtime, progress, stop, device_ids)
                request = BisectRequest(run=folder.url, test=test)
                bisector = Bisector(limited, recorded, sources, request, place)
                found = unless_cancelled(bisector.run, stop)
                answer = BisectedTest(found.culprit.summary(), found.caveats())
                save(job.id, [test], answer)
                alike = unless_cancelled(partial(bisector.share_culprit, others[:MAX_OTHER_TESTS]), stop)
                save(job.id, alike, answer)
                others = [each for each in others if each not in alike]
            except Cancelled:
                if not executor.cancel.is_set():
                    words = (str(folder.path), job.id, "--test", test, "--out", str(place))
                    progress.say(f"the time is up; to go on: nightrig bisect {' '.join(map(quote, words))}")
                break
            except (NightrigError, OSError) as error:
                progress.say(executor.mask.text(f"{job.id}: no culprit: {error}"))
                if not folder.culprits(job.id).has_culprit(test):
                    save(job.id, [test], BisectedTest(notes=(f"No culprit: {error}",)))
                if not isinstance(error, FlakyTest):
                    continue  # The group's other tests would most likely meet the same obstacle.
            if others:
                waiting.append((job, others))
    finally:
        stop.set()


def _groups_to_bisect(jobs: Sequence[JobResult], folder: RunFolder) -> list[tuple[JobResult, list[str]]]:
    """Returns each group's tests that have no culprit yet, the quickest first.

    Groups that began tonight come first, and then the larger ones.
    """
    cases = []
    for job in jobs:
        if not job.reproducible:
            continue
        known = folder.culprits(job.id)
        tests = {test.id: test for test in job.tests if test.status == "new" and test.outcome != "not_run"}
        for group in job.groups:
            members = [tests[test] for test in group.tests if test in tests and not known.has_culprit(test)]
            members.sort(key=lambda test: (bool(test.since), test.duration))
            if members:
                cases.append(((bool(members[0].since), -group.new), job, [test.id for test in members]))
    return [case[1:] for case in sorted(cases, key=lambda case: case[0])]
