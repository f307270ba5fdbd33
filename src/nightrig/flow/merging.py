"""`report`: run folders and other tools' JUnit files become one run, judged from its events."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from nightrig.concurrency import on_signals
from nightrig.config.project import Project
from nightrig.errors import ConfigError, ExitCode
from nightrig.flow import planning
from nightrig.flow.culprits import read_culprits, save_culprit
from nightrig.flow.publishing import Publisher
from nightrig.flow.run_folder import RunFolder, new_run, read_plan
from nightrig.flow.run_setup import RUNS, refuse_repro
from nightrig.flow.stores import find_runs, open_run
from nightrig.report.foreign import read_junit
from nightrig.store import Store
from nightrig.values.base import Say, decode, replacing
from nightrig.values.events import event_line
from nightrig.values.host import Host
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice, Plan, Planned
from nightrig.values.result import JobResult, RunResult

_JOINED = ("events.jsonl", "output.log")


@dataclass(frozen=True)
class _Source:
    store: Store
    plan: Plan


def report(
    project: Project, paths: Sequence[str], saved: str, out: Path | None, store: str, say: Say
) -> tuple[RunResult, Path, ExitCode]:
    host = project.host()
    planned = _source(open_run(saved, host)) if saved else None
    runs, files = _inputs(paths, host, say if planned else None)
    runs = [run for run in runs if not planned or _answers_for(run, planned.plan, say)]
    for source in runs:
        refuse_repro(source.plan, source.store.url)
    alone = runs[0] if len(runs) == 1 and not (files or planned or runs[0].plan.part) else None
    plan = replace(alone.plan if alone else _merged_plan(runs, planned), store=store)
    here = Path(alone.store.url) if alone and Path(alone.store.url).is_dir() else None
    folder = RunFolder(out or here or RUNS / plan.id)
    with folder.held(), on_signals() as cancel:
        if folder.path != here:
            if any(source.store.url == str(folder.path) for source in [*runs, *filter(None, [planned])]):
                raise ConfigError(f"{folder.path} is one of the inputs: choose another --out")
            folder.make_room()
            folder.write_plan(plan)
            jobs = [_gather(job, runs, planned, folder) for job in plan.jobs]
            plan = replace(plan, jobs=(*jobs, *_import_junit(files, folder, {job.id for job in jobs})))
            folder.write_plan(plan)
        publisher = Publisher(project, folder, plan, planning.open_cache(host, folder.store))
        publisher.check()
        compared, results = _compared(runs), []
        for job in plan.jobs:
            before = None if job.error else compared.get(job.id)
            nights = {record.run for record in publisher.records(job.id)} if before else set()
            if before and before.comparison and before.comparison.previous not in nights:
                say(f"{job.id} keeps its verdict: the history that it was judged by is not in this store")
                results.append(before)
            else:
                results.append(publisher.judge(job))
            publisher.job_ended(results[-1])
        run, code = publisher.finish(results, cancel)
    return run, folder.path, code


def _compared(runs: Sequence[_Source]) -> dict[str, JobResult]:
    """Results that history had a say in. Without it, a job that lost most of its tests would pass."""
    texts = ((run, run.store.get("run.json")) for run in runs if not run.plan.shard)
    recorded = (decode(text, RunResult, f"{run.store.url}/run.json") for run, text in texts if text)
    return {job.id: job for run in recorded for job in run.jobs if job.comparison}


def _source(store: Store) -> _Source:
    return _Source(store, read_plan(store))


def _answers_for(run: _Source, plan: Plan, say: Say) -> bool:
    """Last night's folder, or a repro's, may have the same locks, and must not stand in for a part."""
    if run.plan.id < plan.id:
        say(f"{run.store.url} is left out: its run, {run.plan.id}, is older than the plan {plan.id}")
    elif run.plan.choice.repeats != plan.choice.repeats:
        say(f"{run.store.url} is left out: it is a repro, and no part of the plan {plan.id}")
    else:
        return True
    return False


def _inputs(paths: Sequence[str], host: Host, tolerate: Say | None) -> tuple[list[_Source], list[Path]]:
    """With a plan, a path with nothing in it is tolerated: its jobs will be reported as missing."""
    stores: dict[str, Store] = {}
    files: list[Path] = []
    for text in paths:
        path = Path(text)
        if path.is_file() and path.suffix != ".zip" and path.name not in ("run.json", "plan.json"):
            files.append(path)
            continue
        runs = {run.url: run for run in find_runs(text, host)}
        loose, archives = (_outside(runs, path.rglob(pattern)) for pattern in ("*.xml", "*.zip"))
        runs |= {run.url: run for archive in archives for run in find_runs(str(archive), host)}
        if not (runs or loose):
            problem = f"{text}: no run folder or JUnit file there"
            if not tolerate:
                raise ConfigError(problem)
            tolerate(problem)
        stores |= runs
        files += loose
    return list(map(_source, stores.values())), list({file.resolve(): file for file in files}.values())


def _outside(runs: dict[str, Store], files: Iterable[Path]) -> list[Path]:
    return sorted(f for f in files if f.is_file() and runs.keys().isdisjoint(map(os.path.abspath, f.parents)))


def _merged_plan(runs: Sequence[_Source], planned: _Source | None) -> Plan:
    plans = [source.plan for source in [*filter(None, [planned]), *runs]]
    jobs = {job.id: job for plan in plans for job in plan.jobs}
    if len({source.plan.rerun_disabled for source in runs}) > 1:
        raise ConfigError("only some of these runs used --rerun-disabled: report them apart")
    if planned or len({plan.id for plan in plans}) == 1:
        run, started = plans[0].id, plans[0].started
    else:
        run, started = new_run()
    return Plan(
        id=run,
        started=started,
        jobs=tuple(jobs.values()),
        choice=next((plan.choice for plan in plans if plan.choice.is_experiment), Choice()),
        rerun_disabled=any(source.plan.rerun_disabled for source in runs),
    )


def _gather(job: Planned, runs: Sequence[_Source], planned: _Source | None, folder: RunFolder) -> Planned:
    """Join the job's files from every run that has them. An error that an earlier merge found stays."""
    prefix, target = f"jobs/{job.id}", folder.job(job.id)
    having = _distinct(job.id, [run for run in runs if run.store.exists(f"{prefix}/events.jsonl")])
    locked = [
        (s, lock)
        for s in [*having, *(filter(None, [planned]) if planned else runs)]
        if (lock := _lock(s, job.id))
    ]
    for source, lock in locked[:1]:
        target.write_lock(lock)
        planning.copy_blobs(lock, source.store, folder)
    for source in having:
        for signature, culprit in read_culprits(source.store, job.id).items():
            save_culprit(folder.store, job.id, signature, culprit)
        for key in source.store.keys(prefix):
            name = key.removeprefix(f"{prefix}/")
            if name in _JOINED:
                target.path.mkdir(parents=True, exist_ok=True)
                with (
                    tempfile.TemporaryFile(dir=target.path) as copy,
                    (target.path / name).open("ab") as joined,
                ):
                    source.store.read_into(key, copy)
                    copy.seek(0)
                    shutil.copyfileobj(copy, joined)
            elif name.startswith(("crashes/", "artifacts/")):
                source.store.download(key, target.path / name)
    if len({lock.fingerprint() for _, lock in locked}) > 1:
        places = ", ".join(source.store.url for source, _ in locked)
        return replace(job, error=f"its locks differ between {places}: run every part from one `plan --out`")
    own = [entry for source in having for entry in source.plan.jobs if entry.id == job.id]
    return next((entry for entry in own if entry.error), Planned(job.id, job.axes)) if having else job


def _distinct(job: str, sources: list[_Source]) -> list[_Source]:
    """Two results of the same work are never merged: a failure and a pass would fold into `flaky`."""
    kept: list[_Source] = []
    for source in sources:
        shard = source.plan.shard
        rivals = [
            k
            for k in kept
            if not (shard and k.plan.shard) or k.plan.shard.count != shard.count or k.plan.shard == shard
        ]
        key = f"jobs/{job}/events.jsonl"
        if not rivals:
            kept.append(source)
        elif rivals[0].store.get(key) != source.store.get(key):
            raise ConfigError(
                f"{rivals[0].store.url} and {source.store.url} hold different results of {job}: give just one"
            )
    return kept


def _lock(source: _Source, job: str) -> Lock | None:
    data = source.store.get(f"jobs/{job}/lock.json")
    return decode(data, Lock, f"{source.store.url}/jobs/{job}/lock.json") if data else None


def _import_junit(files: Sequence[Path], folder: RunFolder, taken: set[str]) -> list[Planned]:
    jobs = []
    for file in files:
        stem = re.sub(r"[^A-Za-z0-9._-]+", "_", file.stem).strip(".-")[:80] or "junit"
        name = next(n for n in (stem, *(f"{stem}-{i + 2}" for i in range(len(taken)))) if n not in taken)
        taken.add(name)
        with replacing(folder.job(name).events_file) as events:
            events.writelines(map(event_line, read_junit(file)))
        jobs.append(Planned(name, {"suite": file.stem}))
    return jobs
