"""Decides what `run` does: start from the matrix, run a saved plan, or resume an interrupted run."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from nightrig.config.jobs import find_jobs, matrix_devices, select
from nightrig.config.project import Project
from nightrig.devices.discovery import host_device
from nightrig.errors import ConfigError
from nightrig.flow.gating import ReferenceRun
from nightrig.flow.planning import new_plan
from nightrig.flow.run_folder import RUNS, RunFolder, new_run
from nightrig.flow.stored_run import StoredRun, job_key
from nightrig.flow.stores import chosen_store, is_known_store
from nightrig.runtime import AUTO
from nightrig.values.attempt import Shard
from nightrig.values.base import digest
from nightrig.values.job import Job
from nightrig.values.plan import Choice, Limits, Plan


@dataclass(frozen=True)
class RunRequest:
    """The command line of `run`."""

    matrix: Path | None = None
    choice: Choice = Choice()  # noqa: RUF009
    plan: str = ""
    resume: Path | None = None
    out: Path | None = None
    store: str = ""
    runtime: str = ""
    shard: Shard | None = None
    parallel: int = 0
    device_ids: tuple[str, ...] = ()
    control_seconds: float = 300
    explain_seconds: float | None = None
    """None leaves the choice to each job."""
    bisect_seconds: float = 0
    rerun_disabled: bool = False
    refresh: bool = False
    limits: Limits = Limits()  # noqa: RUF009
    started: float = field(default_factory=time.time)
    """When the command began. A budget counts from then."""


@dataclass(frozen=True)
class RunSetup:
    """What a run will do, and in which folder."""

    project: Project
    plan: Plan
    folder: Path
    unresolved: tuple[Job, ...] = ()
    """The jobs that still have to be resolved."""
    saved_plan: StoredRun | None = None
    """The saved plan whose locks are copied."""
    in_place: bool = False
    notes: tuple[str, ...] = ()
    reference: ReferenceRun | None = None
    """The run of `--against`, from which the unresolved jobs take their locks."""


def open_request(request: RunRequest) -> RunSetup:
    if request.resume:
        return _resumed(request, request.resume)
    return _from_plan(request) if request.plan else _from_matrix(request)


def _from_matrix(request: RunRequest) -> RunSetup:
    project, choice = Project.find(request.matrix), request.choice
    notes: tuple[str, ...] = ()
    if not (choice.devices or choice.only or (choice.against and not project.matrix_file.exists())):
        device, notes = device_of_host(project)
        choice = replace(choice, devices=(device,))
    said = list(notes)
    reference = ReferenceRun.open(project, choice, request.store, said.append) if choice.against else None
    jobs, choice = (reference.jobs, reference.choice) if reference else (find_jobs(project, choice), choice)
    plan = _with_options(project, new_plan(project, jobs, choice), request)
    folder = request.out or _default_folder(plan)
    if reference:
        reference.refuse_as_output(folder)
    return RunSetup(project, plan, folder, tuple(jobs), notes=tuple(said), reference=reference)


def device_of_host(project: Project) -> tuple[str, tuple[str, ...]]:
    """Returns the matrix's device that this host has.

    If that is the CPU, a note says so, because a host whose driver has failed looks the same.
    """
    profiles = {name: project.device(name) for name in matrix_devices(project)}
    if not profiles:
        raise ConfigError(f"{project.matrix_file} has no job: add a device under `matrix`")
    if len(profiles) == 1:
        return next(iter(profiles)), ()
    found = host_device(profiles)
    real = [name for name, profile in profiles.items() if profile.type != "cpu" and not profile.simulated]
    if found not in profiles:
        return [*real, *profiles][0], ()  # The check of the host then says what is missing.
    if found in real or not real:
        return found, ()
    return found, (f"this host has no {' or '.join(real)} chip, so only the cpu jobs run; --device chooses",)


def _from_plan(request: RunRequest) -> RunSetup:
    if request.choice.is_experiment:
        raise ConfigError(
            "a saved plan's sources are locked: give --source, --patch, --backend and --against to `plan`"
        )
    project = Project.find(request.matrix)
    source = StoredRun.open(request.plan, project.host())
    saved = source.plan()
    jobs = tuple(select(saved.jobs, request.choice))
    part = ""
    if len(jobs) < len(saved.jobs):
        part = jobs[0].id if len(jobs) == 1 else digest([job.id for job in jobs])[:8]
    chosen = {job.id for job in jobs}
    others = tuple(job.id for job in saved.jobs if job.id not in chosen)
    plan = _with_options(project, replace(saved, jobs=jobs, part=part, other_jobs=others), request)
    folder = request.out or _default_folder(plan)
    if os.path.abspath(folder) != source.url:
        return RunSetup(project, plan, folder, saved_plan=source)
    if plan.part or source.store.exists("run.json"):
        raise ConfigError(f"running in {folder} would change the saved plan: choose another --out")
    return RunSetup(project, plan, folder, in_place=True)


def _resumed(request: RunRequest, folder: Path) -> RunSetup:
    run = RunFolder(folder)
    plan = run.plan()
    refuse_repro(plan, str(folder))
    elsewhere = request.out and os.path.abspath(request.out) != os.path.abspath(folder)
    if request.plan or elsewhere or request.shard not in (None, plan.shard):
        raise ConfigError("--resume continues the run as it was started: drop --plan, --out and --shard")
    if not _chooses_same_jobs(request, plan):
        raise ConfigError(f"--resume continues the jobs of {folder}: drop the options that choose other jobs")
    matrix = Path(plan.matrix)
    project = Project.find(request.matrix or (matrix if matrix.is_file() else None))
    store = _store_to_resume(project, plan, request.store)
    plan = replace(plan, store=store, runtime=request.runtime or plan.runtime or AUTO)
    plan = replace(plan, limits=_limits_to_resume(plan.limits, request.limits))
    unlocked = tuple(job.id for job in plan.jobs if not run.store.exists(job_key(job.id, "lock.json")))
    if unlocked and plan.choice.against:
        reference = ReferenceRun.open(project, plan.choice, store, lambda _: None)
        waiting = tuple(job for job in reference.jobs if job.id in unlocked)
        return RunSetup(project, plan, folder, waiting, in_place=True, reference=reference)
    jobs = find_jobs(project, replace(plan.choice, only=unlocked)) if unlocked else []
    return RunSetup(project, plan, folder, tuple(jobs), in_place=True)


def _limits_to_resume(began: Limits, asked: Limits) -> Limits:
    """Returns the limits with which the run began. A new `--budget` or `--fail-fast` applies from now on."""
    if asked.keywords not in ("", began.keywords):
        raise ConfigError("--resume continues with the tests that the run began with: drop -k")
    return Limits(began.keywords, asked.budget or began.budget, asked.fail_fast or began.fail_fast)


def _store_to_resume(project: Project, plan: Plan, option: str) -> str:
    if option or not plan.store:
        return _store_of(project, plan, option)
    if not is_known_store(project.host(), plan.store):
        raise ConfigError(
            f"this run was started with the store {plan.store}, which this host has not used: "
            "give that store, or another one, with --store"
        )
    return plan.store


def _store_of(project: Project, plan: Plan, option: str) -> str:
    """Returns the store to which the run is uploaded. A gate is uploaded only if `--store` asks for it."""
    return chosen_store(project.host(), option) if option or not plan.choice.against else ""


def refuse_repro(plan: Plan, place: str) -> None:
    if plan.choice.repeats:
        raise ConfigError(
            f"{place} is a repro, which is not judged as a run: use the run {plan.choice.repeats}"
        )


def _chooses_same_jobs(request: RunRequest, plan: Plan) -> bool:
    """Returns whether the options fit the run. Repeating the first command line is allowed."""
    asked, began = request.choice, plan.choice
    swaps = (asked.sources, began.sources), (asked.patches, began.patches), (asked.backend, began.backend)
    return (
        all(not now or now == then for now, then in swaps)
        and bool(began.against or not asked.against)
        and (plan.rerun_disabled or not request.rerun_disabled)
        and len(select(plan.jobs, asked)) == len(plan.jobs)
    )


def _with_options(project: Project, plan: Plan, request: RunRequest) -> Plan:
    if plan.choice.against and (request.rerun_disabled or request.bisect_seconds):
        raise ConfigError("a gate tests one change against one run: drop --rerun-disabled and --bisect")
    shard = request.shard if request.shard and request.shard.count > 1 else None
    return replace(
        plan,
        shard=shard,
        part="-".join(filter(None, [plan.part, f"{shard.index}of{shard.count}" if shard else ""])),
        rerun_disabled=request.rerun_disabled,
        limits=request.limits,
        runtime=request.runtime or AUTO,
        store=_store_of(project, plan, request.store),
        try_id=new_run()[0],
    )


def _default_folder(plan: Plan) -> Path:
    return RUNS / "-".join(filter(None, [plan.id, plan.part]))
