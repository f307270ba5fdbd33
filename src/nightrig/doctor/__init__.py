"""Checks a host against the jobs that it is to run. Like `flow`, it joins the stages."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from nightrig import devices, paths
from nightrig.cache import Cache
from nightrig.config.jobs import find_jobs, host_arch
from nightrig.config.matrix import load_matrix
from nightrig.config.project import Project
from nightrig.doctor import chips, machine, services
from nightrig.doctor.finding import Finding
from nightrig.errors import ConfigError
from nightrig.templates import device_for, filled
from nightrig.values.device import Device
from nightrig.values.job import Indexes, Job
from nightrig.values.plan import Choice

__all__ = ["Finding", "examine"]


def examine(project: Project, names: Sequence[str], runtime: str, store: str) -> list[Finding]:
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

    engine, first = services.open_engine(runtime, host, cache)
    local = engine is None and runtime in ("auto", "local")
    checks: list[Iterable[Finding]] = [[first]]
    for name, own in cells.items():
        variants = [device for device, _ in own]
        if engine:
            bases = dict.fromkeys(host.base_images.get(name, device.base_image) for device in variants)
            checks += [services.base_image(engine, name, base) for base in bases]
        if runtime != "kubernetes":
            constraints = sorted({job.settings.get("driver", "") for job in jobs[name]} - {""})
            checks.append(chips.check(name, variants[0], constraints, local=local))
    if runtime != "kubernetes":
        checks.append(machine.crash_evidence(local=local))
    checks += [machine.programs(all_jobs, local=local), machine.disks(cache.folder)]
    defaults = dict.fromkeys(urls.default for own in cells.values() for _, urls in own)
    checks += [services.default_index(cache, url) for url in defaults]
    needs = [_torch_index(job) for job in all_jobs if job.settings["torch"] != "none"]
    needs += [("nightly", cells[name][0][1].nightly, False) for name, own in jobs.items() if not own]
    checks += [services.torch_index(cache, *need) for need in dict.fromkeys(needs)]
    checks.append(services.store(project, store))
    # The checks are generators, so each waits for its server in a thread of its own.
    with ThreadPoolExecutor(8) as pool:
        return list(dict.fromkeys(itertools.chain.from_iterable(pool.map(list, checks))))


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
