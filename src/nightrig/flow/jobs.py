"""Load and expand: from a project and a choice to its jobs."""

import platform
import sys
from collections.abc import Sequence
from typing import Protocol, TypeVar

from msgspec.structs import replace

from nightrig.config.matrix import load_matrix, value_problem
from nightrig.config.project import Folder, Project
from nightrig.errors import ConfigError, suggest
from nightrig.expand.backend import choose_backend
from nightrig.expand.cells import combinations, job_id, with_values
from nightrig.expand.swaps import split_target, swapped_suite
from nightrig.templates import TemplateError, device_for, filled, suite_for
from nightrig.values.device import Device
from nightrig.values.job import Axes, Grid, Indexes, Job
from nightrig.values.plan import Choice


class _Cell(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def axes(self) -> Axes: ...


C = TypeVar("C", bound=_Cell)


def matrix_devices(project: Project) -> list[str]:
    return list(load_matrix(project)[0])


def find_jobs(project: Project, choice: Choice) -> list[Job]:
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
    for axis, values in _chosen(choice) if not choice.only else ():
        for value in set(values) - {job.axes[axis] for job in jobs}:
            raise ConfigError(
                f"{project.matrix_file}: no job is left for --{axis} {value}: look at `exclude`"
            )
    if choice.backend and not any(_takes(project.device(job.axes["device"]), choice.backend) for job in jobs):
        raise ConfigError(f"no selected job has a backend that --backend {choice.backend} can replace")
    suites = {job.axes["suite"] for job in jobs}
    for target, _ in map(split_target, choice.sources + choice.patches):
        if target and target not in suites:
            raise ConfigError(f"no selected job has the suite {target!r}; {suggest(target, suites)}")
    return jobs


def select(jobs: Sequence[C], choice: Choice) -> list[C]:
    """Those of a saved plan's jobs that the command line asks for."""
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
    """With --device, --suite and --torch all given, a job needs no entry in the matrix, and no matrix."""
    for axis, values in (("suite", choice.suites), ("torch", choice.torches)):
        for value in values:
            if problem := value_problem(project, axis, value):
                raise ConfigError(f"--{axis}: {problem}")
    spelled_out = bool(choice.devices and choice.suites and choice.torches)
    grids, indexes = (
        ({}, Indexes()) if spelled_out and not project.matrix_file.exists() else load_matrix(project)
    )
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
    filling: tuple[Folder, str] = "images", axes["device"]
    try:
        device = device_for(profile, settings)
        filling = "pipelines", axes["suite"]
        suite_for(suite, device.type, settings)
    except TemplateError as error:
        raise ConfigError(f"{project.locate(*filling, error.text)}: {error}") from None
    try:
        asked = {"backend": choice.backend} if _takes(device, choice.backend) else {}
        backend, release, notes = choose_backend(device, settings | asked)
        indexes = filled(indexes, settings | {"variant": device.variant})
    except ConfigError as error:
        raise ConfigError(f"{grid.where}: {name}: {error}") from None
    device = replace(device, backend=backend)
    template = project.template(device.template)
    return Job(name, axes, settings, suite, device, release, indexes, project.root, template, notes)


def _takes(device: Device, backend: str) -> bool:
    """A bare ref is for backends that have a repository."""
    return bool(backend and device.backend and (device.backend.git or not backend.startswith("@")))


def host_arch() -> str:
    return {"arm64": "aarch64", "AMD64": "x86_64"}.get(platform.machine(), platform.machine())
