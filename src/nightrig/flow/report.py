"""The `report` command: merges its inputs into one run, judges that from its events, and publishes it."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from nightrig.concurrency import on_signals
from nightrig.config.project import Project
from nightrig.errors import ExitCode, short_list
from nightrig.flow import merging, planning
from nightrig.flow.judging import FolderJudge
from nightrig.flow.publishing import Publisher
from nightrig.flow.report_inputs import InputRun, ReportInputs, find_inputs
from nightrig.flow.run_folder import RUNS, RunFolder
from nightrig.flow.stored_run import job_key
from nightrig.flow.stores import chosen_store, history_store, is_known_store, remember_store
from nightrig.store import Store
from nightrig.values.base import Say, encode
from nightrig.values.history import HistorySummary, Record
from nightrig.values.plan import Plan, Planned
from nightrig.values.result import JobResult, RunResult

_NAMED_FAILURES = 5


def report(
    project: Project, paths: Sequence[str], saved_plan: str, out: Path | None, store: str, say: Say
) -> tuple[RunResult, Path, ExitCode]:
    """A single whole run is judged in its own folder, unless `out` names another."""
    inputs = find_inputs(paths, saved_plan, project.host(), say)
    single = _single_whole_run(inputs)
    plan = single.plan if single else merging.merged_plan(inputs)
    store = _store_to_publish(project, plan, store, say)
    history = history_store(project, store)
    own_folder = Path(single.files.url) if single and Path(single.files.url).is_dir() else None
    folder = RunFolder(out or own_folder or RUNS / plan.id)
    if store:
        history.check()
        remember_store(store)
    with folder.held(), on_signals() as cancel:
        if folder.path != own_folder:
            plan = merging.merge_into(folder, plan, inputs)
        plan = _with_history(folder, plan, inputs, store, history, say)
        cache = planning.open_cache(project.host(), folder.store)
        judge = FolderJudge(project, folder, plan, cache)
        earlier = {job.id: _judge_earlier_tries(judge, job, inputs) for job in plan.jobs}
        plan = replace(plan, jobs=tuple(_noting_failures(job, earlier[job.id]) for job in plan.jobs))
        if plan != folder.plan():
            folder.write_plan(plan)
        target = history if store or _uses_local_history(project, plan) else None
        publisher = Publisher(project, folder, plan, cache, target, upload=bool(store))
        results = [judge.judge(job) for job in plan.jobs]
        for result in results:
            publisher.job_ended(result, upload=not cancel.is_set())
        run, code = publisher.finish(results, cancel, (each for tries in earlier.values() for each in tries))
    return run, folder.path, code


def _single_whole_run(inputs: ReportInputs) -> InputRun | None:
    if len(inputs.runs) != 1 or inputs.junit_files or inputs.saved_plan or inputs.runs[0].plan.part:
        return None
    return inputs.runs[0]


def _store_to_publish(project: Project, plan: Plan, option: str, say: Say) -> str:
    """Returns the store of `--store`, or else the run's own store if this host uses it, or else nothing."""
    if option:
        return chosen_store(project.host(), option)
    if plan.choice.against:
        return ""  # A gate is published only on request.
    if plan.store and not is_known_store(project.host(), plan.store):
        say(f"not publishing: this host has not used the run's store, {plan.store}. To publish, give --store")
        return ""
    return plan.store


def _uses_local_history(project: Project, plan: Plan) -> bool:
    """Returns whether the run is this project's own, and the project keeps its history in the cache."""
    return not (plan.store or project.host().store) and plan.matrix == str(project.matrix_file.absolute())


def _with_history(
    folder: RunFolder, plan: Plan, inputs: ReportInputs, store: str, history: Store, say: Say
) -> Plan:
    """Reads history for the jobs that came without it, and returns the plan with where it came from."""
    jobs = []
    recorded = None
    for job in plan.jobs:
        jobs.append(planning.save_history_or_say(folder, replace(plan, store=store), job, history, say))
        if jobs[-1].history and not job.history:
            recorded = _recorded_results(inputs) if recorded is None else recorded
            if job.id in recorded:
                _keep_recorded_comparison(folder, recorded[job.id])
    return replace(plan, jobs=tuple(jobs), store=store or plan.store)


def _recorded_results(inputs: ReportInputs) -> dict[str, JobResult]:
    results = (run.files.result() for run in inputs.runs if not run.plan.shard)
    return {job.id: job for result in results if result for job in result.jobs}


def _keep_recorded_comparison(folder: RunFolder, job: JobResult) -> None:
    """Rebuilds the history of a run of the first release from its run.json, if the store does not have it.

    Without that history, a job that had lost most of its tests would now pass.
    """
    comparison, found = job.comparison, folder.history(job.id)
    if comparison is None or (found and comparison.previous in {night.run for night in found.trend}):
        return
    summary = HistorySummary(
        previous=Record(run=comparison.previous, job=job.id, verdict="error", complete=False),
        since={test.id: test.since for test in job.tests if test.since},
        trend=comparison.trend,
        expected=comparison.expected,
    )
    folder.store.put(job_key(job.id, "history.json"), encode(summary))


def _judge_earlier_tries(judge: FolderJudge, job: Planned, inputs: ReportInputs) -> list[JobResult]:
    if job.error:
        return []
    return [
        judge.judge(job, events=events) for events in merging.events_of_earlier_tries(job.id, inputs.runs)
    ]


def _noting_failures(job: Planned, earlier_tries: Sequence[JobResult]) -> Planned:
    """Returns the job with a note for each earlier try that did not pass."""
    notes = list(job.notes)
    for number, result in enumerate(earlier_tries, 1):
        if result.verdict != "pass":
            causes = [test.id for test in result.tests if test.status == "new"] or result.reasons
            named = short_list(causes, _NAMED_FAILURES)
            notes.append(f"this job was run again, and try {number} did not pass: {named}")
    return replace(job, notes=tuple(notes))
