"""Checks a host against the jobs that it is to run. Like `flow`, it joins the stages."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from nightrig import devices, places
from nightrig.cache import Cache
from nightrig.config.project import Project
from nightrig.doctor import chips, machine, services
from nightrig.doctor.finding import Finding
from nightrig.errors import ConfigError
from nightrig.flow.jobs import find_jobs, host_arch, matrix_devices
from nightrig.templates import device_for, filled
from nightrig.values.device import Device
from nightrig.values.job import Indexes, Job
from nightrig.values.plan import Choice

__all__ = ["Finding", "examine"]


def examine(project: Project, names: Sequence[str], runtime: str, store: str) -> list[Finding]:
    """It needs no matrix. With one, it checks just what the chosen devices' jobs need."""
    host = project.host()
    cache = Cache(places.cache_folder(), host)
    in_matrix = matrix_devices(project) if project.matrix_file.exists() else []
    jobs = {
        name: find_jobs(project, Choice(devices=(name,))) if name in in_matrix else []
        for name in names or [_own_device(project, in_matrix)]
    }
    profiles = {name: [job.device for job in own] or [_default(project, name)] for name, own in jobs.items()}
    all_jobs = [job for own in jobs.values() for job in own]

    engine, first = services.open_engine(runtime, host, cache)
    local = engine is None and runtime in ("auto", "local")
    checks: list[Iterable[Finding]] = [[first]]
    for name, variants in profiles.items():
        if engine:
            bases = dict.fromkeys(host.base_images.get(name, device.base_image) for device in variants)
            checks += [services.base_image(engine, name, base) for base in bases]
        if runtime != "kubernetes":
            constraints = sorted({job.settings.get("driver", "") for job in jobs[name]} - {""})
            checks.append(chips.check(name, variants[0], constraints, local=local))
    if runtime != "kubernetes":
        checks.append(machine.crash_evidence(local=local))
    checks += [machine.programs(all_jobs, local=local), machine.disks(cache.folder)]
    checks += [
        services.default_index(cache, url) for url in {job.indexes.default for job in all_jobs} or {""}
    ]
    checks += [services.torch_index(cache, *need) for need in _torch_indexes(all_jobs, profiles)]
    checks.append(services.store(project, store))
    # The checks are generators, so each waits for its server in a thread of its own.
    with ThreadPoolExecutor(8) as pool:
        return list(dict.fromkeys(itertools.chain.from_iterable(pool.map(list, checks))))


def _own_device(project: Project, in_matrix: list[str]) -> str:
    if len(in_matrix) == 1:
        return in_matrix[0]
    return devices.host_device({name: project.device(name) for name in in_matrix or project.names("images")})


def _default(project: Project, name: str) -> Device:
    """A profile with its default axes, for a device that has no job."""
    if name not in project.names("images"):
        raise ConfigError(f"--device: {project.unknown('images', name)}")
    profile = project.device(name)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return device_for(
        profile, {"device": name, "torch": "nightly", "python": python, "arch": host_arch()} | profile.axes
    )


def _torch_indexes(all_jobs: list[Job], profiles: dict[str, list[Device]]) -> list[tuple[str, str, bool]]:
    """Each as its key under `indexes`, its URL, and whether a job cannot do without it."""
    needs = [
        ("nightly", job.indexes.nightly, True)
        if job.settings["torch"].startswith("nightly")
        else ("release", job.indexes.release, not job.device.default_index)
        for job in all_jobs
        if job.settings["torch"] != "none"
    ]
    if not all_jobs:
        variants = (own[0].variant for own in profiles.values())
        needs = [("nightly", filled(Indexes(), {"variant": variant}).nightly, False) for variant in variants]
    return list(dict.fromkeys(needs))
