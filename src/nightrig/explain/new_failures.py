"""The option `run --explain`: explains a job's new failures, until its time is up."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest

from nightrig.concurrency import stop_reason
from nightrig.errors import Cancelled
from nightrig.explain.command import keep_in_run
from nightrig.explain.explainer import Explainer
from nightrig.flow.executor import Executor
from nightrig.flow.judging import error_text
from nightrig.flow.run_folder import RunFolder
from nightrig.judge.explanations import with_explanations
from nightrig.report import commands
from nightrig.report.text import counted
from nightrig.repro.recorded import RecordedJob
from nightrig.values.explanation import Explanation
from nightrig.values.plan import Plan
from nightrig.values.result import CHECK_PREFIX, JobResult

MAX_OTHER_KINDS = 2
"""A group is left once this many of its tests have an explanation that names no faulty operator."""


def explain_new(executor: Executor, folder: RunFolder, plan: Plan, job: JobResult) -> None:
    """Saves explanations in the job's folder, until the executor is cancelled. An error is only printed."""
    say = executor.progress.say
    if not job.reproducible or not (waiting := tests_to_explain(job)):
        return
    try:
        recorded = RecordedJob(folder, plan, job.id)
        work = folder.path / "explaining" / job.id
        explainer = Explainer(
            executor, recorded, recorded.lock, work, work, lambda text: say(f"{job.id}: {text}")
        )
        # An explanation of last night, or of before a resume, holds for as long as nothing has changed.
        for known in with_explanations(job, folder.explanations(job.id), folder.history(job.id)).explanations:
            if known.fingerprint == explainer.fingerprint and known.kind != "unexplained":
                waiting.pop(known.test, None)
        with contextlib.suppress(Cancelled):
            _explain_all(executor, explainer, recorded, waiting)
    except Exception as error:  # The run's results must not be lost to it.
        say(executor.mask.text(f"{job.id}: no explanation: {error_text(error)}"))
        return
    if waiting and stop_reason(executor.cancel):
        command = f"nightrig explain {commands.quote(str(folder.path))} {commands.quote(job.id)}"
        say(
            f"{job.id}: the time for explaining is up, with {counted(len(waiting), 'failure')} left. "
            f"To go on: {command} {commands.test_option(next(iter(waiting)))}"
        )


def tests_to_explain(job: JobResult) -> dict[str, int]:
    """Maps each new failure to the number of its group. Groups take turns, quickest tests first."""
    new = {
        test.id: test.duration
        for test in job.tests
        if test.status == "new" and test.outcome != "not_run" and not test.id.startswith(CHECK_PREFIX)
    }
    groups = [
        [(test, number) for test in sorted(filter(new.__contains__, group.tests), key=new.__getitem__)]
        for number, group in enumerate(job.groups)
    ]
    return dict(filter(None, chain.from_iterable(zip_longest(*groups))))


def _explain_all(
    executor: Executor, explainer: Explainer, recorded: RecordedJob, waiting: dict[str, int]
) -> None:
    """Explains the waiting tests one by one, and removes each from `waiting` once it is explained."""
    other_kinds: Counter[int] = Counter()
    tried: set[tuple[str, ...]] = set()

    def keep(explanations: Sequence[Explanation]) -> None:
        keep_in_run(recorded, explanations)
        for each in explanations:
            del waiting[each.test]

    while test := next(
        (test for test, group in waiting.items() if other_kinds[group] < MAX_OTHER_KINDS), None
    ):
        executor.progress.say(f"{recorded.lock.job}: explaining {test}")
        found = explainer.explain(test)
        if found.kind == "unexplained" and executor.cancel.is_set():
            return
        other_kinds[waiting[test]] += found.kind != "operator"
        keep([found])
        # Each operator of a pair is tried alone first, so that no test gets one that it does not need.
        for operators in (*((name,) for name in found.operators), found.operators):
            if operators and waiting and operators not in tried:
                tried.add(operators)
                keep(explainer.explain_by(operators, list(waiting)))
