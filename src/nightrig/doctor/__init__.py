"""Checks a host against the jobs that it is to run. Like `flow`, it joins the stages."""

import itertools
import sys
from collections.abc import Iterable, Sequence

from nightrig import devices, paths
from nightrig.cache import Cache
from nightrig.concurrency import in_parallel
from nightrig.config.jobs import find_jobs, host_arch
from nightrig.config.matrix import load_matrix
from nightrig.config.project import Project
from nightrig.doctor import chips, machine, services
from nightrig.errors import ConfigError, NightrigError
from nightrig.runtime import AUTO, FALLBACK, PREFERRED, runtime_class
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.templates import device_for, filled
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.job import Indexes, Job
from nightrig.values.plan import Choice

__all__ = ["Diagnosis", "examine"]


def examine(project: Project, names: Sequence[str], runtime: str, store: str) -> list[Diagnosis]:
    """It needs no matrix. With one, it checks just what the chosen devices' jobs need."""
    host = project.host()
    cache = Cache(paths.cache_folder(), host)
    grids, indexes = load_matrix(project) if project.matrix_file.exists() else ({}, Indexes())
    jobs = {
        name: find_jobs(project, Choice(devices=(name,))) if name in grids else []
        for name in names or [_own_device(project, list(grids))]
    }
    cells = {
        name: [(j.device, j.indexes) for j in own] or [_default(project, name, indexes)]
        for name, own in jobs.items()
    }
    all_jobs = [job for own in jobs.values() for job in own]

    base_images = dict.fromkeys(
        (name, host.base_images.get(name, device.base_image))
        for name, own in cells.items()
        for device, _ in own
    )
    kind, of_runtime = _check_runtime(runtime, host, cache, list(base_images))
    checks: list[Iterable[Diagnosis]] = [of_runtime]
    if not kind.schedules:
        for name, own in cells.items():
            constraints = sorted({job.settings.get("driver", "") for job in jobs[name]} - {""})
            checks.append(chips.check(name, own[0][0], constraints, local=not kind.contained))
        checks.append(machine.crash_evidence(local=not kind.contained))
    checks += [machine.programs(all_jobs), machine.disks(cache.folder)]
    defaults = dict.fromkeys(urls.default for own in cells.values() for _, urls in own)
    checks += [services.default_index(cache, url) for url in defaults]
    needs = [_torch_index(job) for job in all_jobs if job.settings["torch"] != "none"]
    needs += [("nightly", cells[name][0][1].nightly, False) for name, own in jobs.items() if not own]
    checks += [services.torch_index(cache, *need) for need in dict.fromkeys(needs)]
    checks.append(services.store(project, store))
    # The checks are generators, so each waits for its server in a thread of its own.
    return list(dict.fromkeys(itertools.chain.from_iterable(in_parallel(list, checks, 8))))


def _check_runtime(
    name: str, host: Host, cache: Cache, base_images: Sequence[tuple[str, str]]
) -> tuple[type[Runtime], Iterable[Diagnosis]]:
    """Returns the kind of runtime that jobs would use, and that runtime's own checks."""
    kind = runtime_class(PREFERRED if name == AUTO else name)
    try:
        return kind, kind(host, cache).examine(base_images)
    except NightrigError as error:
        if name != AUTO or isinstance(error, ConfigError):
            return kind, [Diagnosis("engine", "problem", str(error), kind.setup_advice)]
    detail = "no container engine answers, so jobs run locally"
    fallback = runtime_class(FALLBACK)(host, cache)
    return type(fallback), [Diagnosis("engine", "warning", detail, kind.setup_advice), *fallback.examine(())]


def _own_device(project: Project, in_matrix: list[str]) -> str:
    if len(in_matrix) == 1:
        return in_matrix[0]
    return devices.host_device({name: project.device(name) for name in in_matrix or project.names("images")})


def _default(project: Project, name: str, indexes: Indexes) -> tuple[Device, Indexes]:
    """A profile and the indexes, filled in with default axes, for a device that has no job."""
    if name not in project.names("images"):
        raise ConfigError(f"--device: {project.unknown('images', name)}")
    profile = project.device(name)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    settings = {"device": name, "torch": "nightly", "python": python, "arch": host_arch()} | profile.axes
    device = device_for(profile, settings)
    return device, filled(indexes, settings | {"variant": device.variant})


def _torch_index(job: Job) -> tuple[str, str, bool]:
    """Its key under `indexes`, its URL, and whether the job cannot do without it."""
    if job.settings["torch"].startswith("nightly"):
        return "nightly", job.indexes.nightly, True
    return "release", job.indexes.release, not job.device.default_index
