"""Joins runs, shards and other tools' JUnit files into one run folder."""

import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from nightrig.errors import ConfigError
from nightrig.flow.job_folder import free_path
from nightrig.flow.report_inputs import InputRun, ReportInputs
from nightrig.flow.run_folder import RunFolder, new_run
from nightrig.flow.stored_run import REFERENCE_RESULT, job_key
from nightrig.report.foreign import read_junit
from nightrig.values.base import replacing
from nightrig.values.events import Event, event_line
from nightrig.values.plan import Choice, Limits, Plan, Planned

_CONCATENATED = ("events.jsonl", "output.log")
_OF_RERUNS = re.compile(r"reruns/[a-z-]+/(events\.jsonl|output\.log)")


def merged_plan(inputs: ReportInputs) -> Plan:
    """Returns a plan with the jobs of all inputs. It keeps their id if they are parts of one plan."""
    plans = [run.plan for run in inputs.plans_and_runs]
    rerun_disabled = {run.plan.rerun_disabled for run in inputs.runs}
    if len(rerun_disabled) > 1:
        raise ConfigError("only some of these runs used --rerun-disabled: report them separately")
    if len({bool(plan.choice.against) for plan in plans}) > 1:
        raise ConfigError("only some of these runs used --against: report them separately")
    if inputs.saved_plan or len({plan.id for plan in plans}) == 1:
        run_id, started = plans[0].id, plans[0].started
    else:
        run_id, started = new_run()
    jobs = {job.id: job for plan in plans for job in plan.jobs}
    shared_choice = plans[0].choice if plans and run_id == plans[0].id else Choice()
    matrices = {plan.matrix for plan in plans}
    return Plan(
        id=run_id,
        started=started,
        jobs=tuple(jobs.values()),
        other_jobs=tuple(sorted({job for plan in plans for job in plan.other_jobs} - jobs.keys())),
        choice=next((plan.choice for plan in plans if plan.choice.is_experiment), shared_choice),
        rerun_disabled=any(rerun_disabled),
        limits=next((plan.limits for plan in plans if plan.limits != Limits()), Limits()),
        matrix=matrices.pop() if len(matrices) == 1 else "",
        store=inputs.store,
    )


def merge_into(folder: RunFolder, plan: Plan, inputs: ReportInputs) -> Plan:
    """Copies the latest try of each job into the folder, and returns the plan with what merging found."""
    if any(run.files.url == folder.url for run in inputs.plans_and_runs):
        raise ConfigError(f"{folder.path} is one of the inputs: choose another --out")
    folder.make_room()
    folder.write_plan(plan)
    jobs = [_merge_job(job, inputs, folder) for job in plan.jobs]
    jobs += _import_junit(inputs.junit_files, folder, {job.id for job in jobs})
    plan = replace(plan, jobs=tuple(jobs))
    folder.write_plan(plan)
    return plan


def events_of_earlier_tries(job: str, runs: Sequence[InputRun]) -> Iterator[Iterator[Event]]:
    """Yields the job's events as they were before each part was run again, oldest first."""
    having = _having_events(job, runs)
    states = []
    latest, replaced = _latest_tries(job, having)
    while replaced:
        again = [run for run in latest if any(_overlap(run, earlier) for earlier in replaced)]
        having = [run for run in (*latest, *replaced) if run not in again]
        latest, replaced = _latest_tries(job, having)
        states.append(latest)
    for state in reversed(states):
        yield itertools.chain.from_iterable(run.files.events(job) for run in state)


def _having_events(job: str, runs: Sequence[InputRun]) -> list[InputRun]:
    return [run for run in runs if run.files.store.exists(job_key(job, "events.jsonl"))]


def _latest_tries(job: str, runs: Sequence[InputRun]) -> tuple[list[InputRun], list[InputRun]]:
    """Returns the runs whose results of the job count, and the earlier tries that these replace.

    Two results of the same work are never joined, because a failure and a pass would become one flaky test.
    Of two copies of one result, the first is used.
    """
    key = job_key(job, "events.jsonl")
    latest: list[InputRun] = []
    replaced: list[InputRun] = []
    for run in sorted(runs, key=lambda run: run.plan.try_id, reverse=True):
        rivals = [other for other in (*latest, *replaced) if _overlap(run, other)]
        if not rivals:
            latest.append(run)
        elif any(rival.files.store.get(key) == run.files.store.get(key) for rival in rivals):
            continue
        elif all(_is_earlier_try(run.plan, rival.plan) for rival in rivals):
            replaced.append(run)
        else:
            raise ConfigError(
                f"{rivals[0].files.url} and {run.files.url} hold different results of {job}: give just one"
            )
    return sorted(latest, key=lambda run: run.plan.shard.index if run.plan.shard else 0), replaced


def _overlap(one: InputRun, other: InputRun) -> bool:
    """Returns False only for two different shards of the same split."""
    first, second = one.plan.shard, other.plan.shard
    return not (first and second and first.count == second.count and first.index != second.index)


def _is_earlier_try(plan: Plan, later: Plan) -> bool:
    return plan.id == later.id and "" < plan.try_id < later.try_id


def _merge_job(job: Planned, inputs: ReportInputs, folder: RunFolder) -> Planned:
    """Joins the job's files from each run that has them. An error that an earlier merge found stays."""
    parts, _ = _latest_tries(job.id, _having_events(job.id, inputs.runs))
    others = [inputs.saved_plan] if inputs.saved_plan else inputs.runs
    entries = {run: own for run in (*parts, *others) for own in run.plan.jobs if own.id == job.id}
    if parts:
        own = [entries.get(run, job) for run in parts]
        job = next((entry for entry in own if entry.error or entry.misconfigured), own[0])
        started = max(entry.started or run.plan.started for run, entry in zip(parts, own, strict=True))
        job = replace(job, started=started)
    try:
        for run in parts:
            _copy_results(job.id, run, folder)
        job = _copy_lock(job, list(dict.fromkeys([*parts, *others])), folder)
        return _copy_history(job, entries, folder)
    except ConfigError as error:
        return replace(job, error=str(error))


def _copy_results(job: str, run: InputRun, folder: RunFolder) -> None:
    target, shard = folder.job(job).path, run.plan.shard
    target.mkdir(parents=True, exist_ok=True)
    for key in run.files.store.keys(job_key(job)):
        name = key.removeprefix(job_key(job))
        kind, _, below = name.partition("/")
        if name in _CONCATENATED or _OF_RERUNS.fullmatch(name):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=target) as copy, (target / name).open("ab") as joined:
                run.files.store.read_into(key, copy)
                copy.seek(0)
                shutil.copyfileobj(copy, joined)
        elif kind == "reproducers" and below:
            run.files.store.download(key, target / kind / Path(below).name)
        elif kind in ("crashes", "artifacts") and below:
            subfolder = f"shard-{shard.index}of{shard.count}" if shard else "merged"
            run.files.store.download(key, free_path(target / kind, below, subfolder))
    folder.add_culprits(job, run.files.culprits(job))
    folder.save_explanations(job, run.files.explanations(job).values())


def _copy_lock(job: Planned, runs: Sequence[InputRun], folder: RunFolder) -> Planned:
    """Copies the job's lock and blobs. Returns the job with an error if the runs tested different things."""
    locks = {run: lock for run in runs if (lock := run.files.lock(job.id))}
    if not locks:
        return job
    folder.job(job.id).write_lock(next(iter(locks.values())))
    for run, lock in locks.items():
        folder.copy_blobs(lock, run.files)
    folder.copy_reference(job.id, next(iter(locks)).files)
    if len({lock.fingerprint() for lock in locks.values()}) > 1:
        places = ", ".join(run.files.url for run in locks)
        return replace(job, error=f"its locks differ between {places}: run every part from one `plan --out`")
    if len({run.files.store.get(job_key(job.id, REFERENCE_RESULT)) for run in locks}) > 1:
        return replace(job, error="its parts were compared with different runs: give each the same --against")
    digests = sorted({lock.base_digest.rpartition("@")[2] for lock in locks.values()} - {""})
    if len(digests) > 1:
        note = f"its shards ran on different builds of the base image: {', '.join(digests)}"
        return replace(job, notes=(note,))
    return job


def _copy_history(job: Planned, entries: dict[InputRun, Planned], folder: RunFolder) -> Planned:
    """Copies the job's history. If the runs have different ones, it takes the one that expects most tests."""
    histories = {run: history for run in entries if (history := run.files.history(job.id))}
    if not histories:
        return job
    best = max(histories, key=lambda run: (entries[run].history == "store", histories[run].expected))
    best.files.download(job.id, "history.json", folder.job(job.id).path / "history.json")
    return replace(job, history=entries[best].history)


def _import_junit(files: Sequence[Path], folder: RunFolder, taken: set[str]) -> list[Planned]:
    """Makes a job of each JUnit file, named after the file."""
    jobs = []
    for file in files:
        stem = re.sub(r"[^A-Za-z0-9._-]+", "_", file.stem).strip(".-")[:80] or "junit"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        name = next(name for name in names if name not in taken)
        taken.add(name)
        with replacing(folder.job(name).events_file) as events:
            events.writelines(map(event_line, read_junit(file)))
        jobs.append(Planned(name, {"suite": file.stem}))
    return jobs
