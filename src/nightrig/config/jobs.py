"""Turns the matrix and the command line's selection into jobs, each with the backend that fits it."""

import platform
import re
import sys
from collections.abc import Sequence
from typing import Protocol, TypeVar

from msgspec.structs import replace

from nightrig.config.matrix import combinations, job_id, load_matrix, value_problem, with_values
from nightrig.config.overrides import split_target, swapped_backend, swapped_suite
from nightrig.config.project import Folder, Project
from nightrig.errors import ConfigError, suggest
from nightrig.templates import TemplateError, device_for, filled, suite_for
from nightrig.values.device import Backend, Device, Release
from nightrig.values.job import ARCH_OF_ALIAS, BY_METADATA, Axes, Grid, Indexes, Job
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice

VERSION = re.compile(r"\d+(\.\d+)+[\w.+]*")


def choose_backend(device: Device, settings: Axes) -> tuple[Backend | None, str, tuple[str, ...]]:
    """Returns the backend, its release (empty for a build from source), and notes for the run."""
    backend, torch, asked = device.backend, settings["torch"], settings.get("backend", "")
    if backend is None or torch == "none":
        if asked:
            raise ConfigError(f"{settings['device']} with torch {torch} has no backend to set to {asked}")
        return None, "", ()
    if VERSION.fullmatch(asked):
        return backend, asked, ()
    if asked:
        return swapped_backend(backend, asked), "", ()
    if torch.startswith("nightly") or not device.releases:
        return backend, "", ()
    release = re.sub(r"^(\d+\.\d+)$", r"\1.0", torch.partition("+")[0])
    rows = [
        r for r in device.releases if all(settings.get(a, "").lower() == v.lower() for a, v in r.when.items())
    ]
    for row in rows:
        if release in row.torch:
            return backend, row.torch[release], (row.note,) if row.note else ()
    if ".dev" not in release and _is_past_table(device, rows, release):
        return backend, BY_METADATA, ()
    if backend.source_accepts(release):
        return backend, "", ()
    raise ConfigError(_refusal(device, backend, settings, release, [t for row in rows for t in row.torch]))


def _is_past_table(device: Device, rows: list[Release], torch: str) -> bool:
    """Returns whether this torch is newer than all in the table, and the job's toolkit is not an old one.

    `rows` are those of the job's toolkit. There are none for a toolkit that is itself newer than the table.
    """
    newest = max((each for row in device.releases for each in row.torch), key=_numbers, default=torch)
    return _numbers(torch) > _numbers(newest) and (not rows or any(newest in row.torch for row in rows))


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _refusal(device: Device, backend: Backend, settings: Axes, torch: str, fitting: list[str]) -> str:
    def named(axes: Axes) -> str:
        return " ".join(f"{axis} {value}" for axis, value in axes.items())

    cell = named({axis: settings.get(axis, "") for row in device.releases for axis in row.when})
    elsewhere = [named(row.when) for row in device.releases if torch in row.torch and not row.note]
    message = f"no {backend.package} release fits torch {torch} on {cell}."
    if fitting:
        message += f" {cell} takes torch {', '.join(fitting)}."
    if elsewhere:
        message += f" torch {torch} needs {' or '.join(elsewhere)}."
    return f"{message} Exclude the cell, or choose the backend yourself with the axis `backend: VERSION`"


class _Cell(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def axes(self) -> Axes: ...


C = TypeVar("C", bound=_Cell)


def matrix_devices(project: Project) -> list[str]:
    return list(load_matrix(project)[0])


def find_jobs(project: Project, choice: Choice) -> list[Job]:
    """Returns the jobs of the matrix that the command line selects."""
    grids, indexes = _grids(project, choice)
    cells: dict[str, tuple[Axes, Grid]] = {}
    for device, grid in grids.items():
        grid = with_values(with_values(grid, "suite", choice.suites), "torch", choice.torches)
        for cell in combinations(grid):
            axes = _complete({"device": device, **cell}, grid)
            other, _ = cells.setdefault(job_id(axes), (axes, grid))
            if other != axes:
                raise ConfigError(f"{grid.where}: {other} and {axes} get the same id: rename one value")
    _check_only(choice.only, list(cells))
    jobs = [_job(project, choice, indexes, name, *cells[name]) for name in choice.only or cells]
    if not jobs:
        raise ConfigError(f"{project.matrix_file}: no job is left: look at `exclude`, --suite and --torch")
    for axis, values in _chosen(choice):
        missing = set(values) - {job.axes[axis] for job in jobs}
        if missing and not choice.only:
            option = f"--{axis} {min(missing)}"
            raise ConfigError(f"{project.matrix_file}: no job is left for {option}: look at `exclude`")
    check_swaps(project, choice, jobs)
    return jobs


def check_swaps(project: Project, choice: Choice, jobs: Sequence[Job]) -> None:
    """Raises ConfigError for a `--backend`, `--source` or `--patch` that applies to none of the jobs."""
    if choice.backend and not any(
        takes_backend(project.device(job.axes["device"]), choice.backend) for job in jobs
    ):
        raise ConfigError(f"no selected job has a backend that --backend {choice.backend} can replace")
    suites = {job.axes["suite"] for job in jobs}
    for target, _ in map(split_target, choice.sources + choice.patches):
        if target and target not in suites:
            raise ConfigError(f"no selected job has the suite {target!r}; {suggest(target, suites)}")


def job_of_lock(project: Project, lock: Lock, choice: Choice) -> Job:
    """Returns the job of another run's lock, with the code that the command line puts into it.

    Its suite has only the patches of the command line. A lock holds no path or password of a host, so the
    repository to which a bare `@REF` refers is the one that the project names now.
    """
    from packaging.utils import canonicalize_name

    name, suite, backend = lock.axes["suite"], lock.suite, lock.device.backend
    if suite.source:
        own = project.suite(name).source if name in project.names("pipelines") else None
        suite = replace(
            suite, source=replace(suite.source, git=(own and own.git) or suite.source.git, patches=())
        )
    profile = project.device(lock.axes["device"])
    profile = device_for(profile, profile.axes | lock.settings)
    release = (
        lock.packages.get(canonicalize_name(backend.package), "")
        if backend and not lock.backend_source
        else ""
    )
    if backend and takes_backend(profile, choice.backend):
        backend = replace(backend, git=profile.backend.git) if profile.backend else backend
        asked = lock.settings | {"backend": choice.backend}
        backend, release, _ = choose_backend(replace(lock.device, backend=backend), asked)
    return Job(
        id=lock.job,
        axes=lock.axes,
        settings=lock.settings,
        suite=swapped_suite(name, suite, choice.sources, choice.patches),
        device=replace(lock.device, backend=backend, host=profile.host),
        backend_version=release,
        indexes=lock.indexes,
        root=project.root,
        template=lock.template,
    )


def select(jobs: Sequence[C], choice: Choice) -> list[C]:
    """Returns the jobs of a saved plan that the command line selects."""
    _check_only(choice.only, [job.id for job in jobs])
    chosen = [job for job in jobs if not choice.only or job.id in choice.only]
    for axis, values in _chosen(choice):
        present = {job.axes[axis] for job in chosen if axis in job.axes}
        for value in set(values) - present:
            raise ConfigError(
                f"the plan has no job with {axis} {value!r}; it has: {', '.join(sorted(present))}"
            )
        chosen = [job for job in chosen if not values or job.axes.get(axis) in values]
    return chosen


def _chosen(choice: Choice) -> list[tuple[str, tuple[str, ...]]]:
    return [("device", choice.devices), ("suite", choice.suites), ("torch", choice.torches)]


def _check_only(only: tuple[str, ...], ids: list[str]) -> None:
    for name in set(only) - set(ids):
        listed = "".join(f"\n  {known}" for known in ids[:50]) + ("\n  ..." if len(ids) > 50 else "")
        raise ConfigError(f"no job {name!r}. The jobs are:{listed}")


def _grids(project: Project, choice: Choice) -> tuple[dict[str, Grid], Indexes]:
    """Returns the selected devices' grids. With --device, --suite and --torch, no matrix is needed."""
    for axis, values in (("suite", choice.suites), ("torch", choice.torches)):
        for value in values:
            if problem := value_problem(project, axis, value):
                raise ConfigError(f"--{axis}: {problem}")
    spelled_out = bool(choice.devices and choice.suites and choice.torches)
    grids: dict[str, Grid] = {}
    indexes = Indexes()
    if project.matrix_file.exists() or not spelled_out:
        grids, indexes = load_matrix(project)
    for device in choice.devices:
        if device not in project.names("images"):
            raise ConfigError(
                f"--device: {project.unknown('images', device)} The matrix has: {', '.join(grids)}"
            )
        if device not in grids and not spelled_out:
            raise ConfigError(
                f"the matrix has no {device} job, only jobs for: {', '.join(grids) or 'no device'}."
                " Add one, or also pass --suite and --torch"
            )
    return {device: grids.get(device, Grid({})) for device in choice.devices or grids}, indexes


def _complete(axes: Axes, grid: Grid) -> Axes:
    for axis, example in (("torch", "`torch: nightly` (or `none`)"), ("suite", "`suite: NAME`")):
        if axis not in axes:
            raise ConfigError(f"{grid.where}: the job {axes} has no {axis}: add {example}")
    return axes


def _job(project: Project, choice: Choice, indexes: Indexes, name: str, axes: Axes, grid: Grid) -> Job:
    profile = project.device(axes["device"])
    host = {"python": f"{sys.version_info.major}.{sys.version_info.minor}", "arch": host_arch()}
    settings = host | profile.axes | axes
    suite = swapped_suite(axes["suite"], project.suite(axes["suite"]), choice.sources, choice.patches)
    if "devices" in axes:
        suite = replace(suite, devices=int(axes["devices"]))
    filling: tuple[Folder, str] = "images", axes["device"]
    try:
        device = device_for(profile, settings)
        filling = "pipelines", axes["suite"]
        suite_for(suite, device.type, settings)
    except TemplateError as error:
        raise ConfigError(f"{project.locate(*filling, error.text)}: {error}") from None
    try:
        asked = {"backend": choice.backend} if takes_backend(device, choice.backend) else {}
        backend, release, notes = choose_backend(device, settings | asked)
        indexes = filled(indexes, settings | {"variant": device.variant})
    except ConfigError as error:
        raise ConfigError(f"{grid.where}: {name}: {error}") from None
    device = replace(device, backend=backend)
    template = project.template(device.template)
    return Job(name, axes, settings, suite, device, release, indexes, project.root, template, notes)


def takes_backend(device: Device, backend: str) -> bool:
    """Returns whether `--backend` applies to the device. A bare ref needs a backend with a repository."""
    return bool(backend and device.backend and (device.backend.git or not backend.startswith("@")))


def host_arch() -> str:
    return ARCH_OF_ALIAS.get(platform.machine().lower(), platform.machine())
