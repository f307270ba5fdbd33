"""Checks a host, its indexes and its store against the jobs that it is to run."""

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence

from nightrig import paths
from nightrig.cache import Cache
from nightrig.cache.urls import scrub
from nightrig.concurrency import in_parallel
from nightrig.config.github_matrix import missing_labels
from nightrig.config.jobs import find_jobs, host_arch
from nightrig.config.matrix import load_matrix
from nightrig.config.project import Project
from nightrig.devices.discovery import host_device
from nightrig.doctor import host_checks, job_checks
from nightrig.doctor.contract_checks import check_contract
from nightrig.errors import ConfigError, InfrastructureError, NightrigError
from nightrig.flow.stores import history_store
from nightrig.runtime import AUTO, FALLBACK, PREFERRED, runtime_class
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.templates import device_for, filled
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.job import Indexes, Job
from nightrig.values.plan import Choice

_NETWORK = "Set HTTPS_PROXY, or `ca_bundle` or `mirrors` in nightrig.yaml"


def examine(
    project: Project, names: Sequence[str], runtime: str, store: str, contract: bool = False
) -> list[Diagnosis]:
    """Runs all checks for these devices. With a matrix, it checks only what their jobs need.

    A backend's contract is tried if the profile loads the backend with its own code, or with `contract`.
    """
    host = project.host()
    cache = Cache(paths.cache_folder(), host)
    grids, indexes = load_matrix(project) if project.matrix_file.exists() else ({}, Indexes())
    jobs: list[Job] = []
    profiles: list[tuple[str, Device, Indexes]] = []
    torch_indexes: list[tuple[str, str, bool]] = []
    names = names or [_own_device(project, list(grids))]
    for name in names:
        own = find_jobs(project, Choice(devices=(name,))) if name in grids else []
        jobs += own
        profiles += [(name, job.device, job.indexes) for job in own]
        torch_indexes += [_torch_index(job) for job in own if job.settings["torch"] != "none"]
        if not own:
            device, urls = _default_profile(project, name, indexes)
            profiles.append((name, device, urls))
            torch_indexes.append(("nightly", urls.nightly, False))

    images = [(name, host.base_images.get(name, device.base_image)) for name, device, _ in profiles]
    kind, of_runtime = _check_runtime(runtime, host, cache, list(dict.fromkeys(images)))
    checks: list[Iterable[Diagnosis]] = [of_runtime]
    if not kind.schedules:
        for name in names:
            device = next(device for its_name, device, _ in profiles if its_name == name)
            checks.append(host_checks.check_device(name, device, jobs, local=not kind.contained))
        checks.append(host_checks.check_cores(local=not kind.contained))
        checks.append(job_checks.check_architecture(jobs))
    if not kind.contained:
        checks.append(job_checks.check_local_programs(jobs))
    checks += [job_checks.check_backend_source(cache, each) for each in job_checks.backends_from_git(jobs)]
    checks += [job_checks.check_repository(cache, *each) for each in job_checks.repositories(jobs)]
    checks += [host_checks.check_git(jobs), host_checks.check_disks(cache.folder)]
    checks += [_check_default_index(cache, url) for url in sorted({urls.default for _, _, urls in profiles})]
    paired = job_checks.distinct_pairings(jobs)
    checks += [_check_torch(cache, index, paired) for index in dict.fromkeys(torch_indexes)]
    checks.append(_check_store(project, store))
    # The checks are generators, so each waits for its server in a thread of its own.
    found = list(dict.fromkeys(itertools.chain.from_iterable(in_parallel(list, checks, 8))))
    if warning := project.hidden_settings():
        detail, _, fix = warning.rpartition(". ")
        found.append(Diagnosis("settings", "warning", detail, f"{fix}."))
    for name in names:
        profile = project.device(name)
        if warning := missing_labels(name, profile):
            detail, _, fix = warning.rpartition(". ")
            found.append(Diagnosis("runner", "warning", detail, f"{fix}."))
        if profile.type != "cpu" and (contract or profile.contract.load):
            found += check_contract(project, cache, name, jobs, runtime)
    return found


def _check_runtime(
    name: str, host: Host, cache: Cache, base_images: Sequence[tuple[str, str]]
) -> tuple[type[Runtime], Iterable[Diagnosis]]:
    """Returns the kind of runtime that jobs would use, and that runtime's own checks."""
    kind = runtime_class(PREFERRED if name == AUTO else name)
    try:
        return kind, kind(host, cache).examine(base_images)
    except ConfigError as error:
        return kind, [Diagnosis("engine", "problem", str(error), "Correct that setting.")]
    except InfrastructureError as error:
        if name != AUTO:
            return kind, [Diagnosis("engine", "problem", str(error), kind.setup_advice)]
    detail = "no container engine answers, so jobs run locally"
    fallback = runtime_class(FALLBACK)(host, cache)
    return type(fallback), [Diagnosis("engine", "warning", detail, kind.setup_advice), *fallback.examine(())]


def _own_device(project: Project, in_matrix: list[str]) -> str:
    if len(in_matrix) == 1:
        return in_matrix[0]
    return host_device({name: project.device(name) for name in in_matrix or project.names("images")})


def _default_profile(project: Project, name: str, indexes: Indexes) -> tuple[Device, Indexes]:
    """Returns the profile and the indexes, filled in with default axes, for a device that has no job."""
    if name not in project.names("images"):
        raise ConfigError(f"--device: {project.unknown('images', name)}")
    profile = project.device(name)
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    settings = {"device": name, "torch": "nightly", "python": python, "arch": host_arch()} | profile.axes
    device = device_for(profile, settings)
    return device, filled(indexes, settings | {"variant": device.variant})


def _torch_index(job: Job) -> tuple[str, str, bool]:
    """Returns the key under `indexes` of the job's torch index, its URL, and whether the job needs it."""
    if job.settings["torch"].startswith("nightly"):
        return "nightly", job.indexes.nightly, True
    return "release", job.indexes.release, not job.device.default_index


def _check_default_index(cache: Cache, url: str) -> Iterator[Diagnosis]:
    """Resolves pytest, which every job gets, in the same way as a job's requirements."""
    try:
        cache.solver.compile(["pytest"], ["--no-deps", "--refresh"], cache.solver.sources(url))
    except (NightrigError, OSError) as error:
        fix = f"{_NETWORK}; or choose an index with PIP_INDEX_URL, or `wheelhouses` with PIP_NO_INDEX=1."
        yield Diagnosis("index", "problem", f"pytest cannot be found: {error}", fix)
    else:
        yield Diagnosis("index", "ok", f"{scrub(url) or 'the default index or a wheelhouse'} has pytest")


def _check_torch(cache: Cache, index: tuple[str, str, bool], jobs: Sequence[Job]) -> Iterator[Diagnosis]:
    """Checks a torch index and, unless that fails, the torch and backend of the jobs that use it."""
    (found,) = _check_torch_index(cache, *index)
    yield found
    for job in jobs:
        if found.state != "problem" and _torch_index(job) == index:
            yield from job_checks.check_pairing(cache, job)


def _check_torch_index(cache: Cache, kind: str, url: str, needed: bool) -> Iterator[Diagnosis]:
    public = cache.network.remember(url)
    try:
        found = cache.network.page(f"{public.rstrip('/')}/torch/", fail_fast=True)
        trouble = "" if found and b".whl" in found[1] else f"{public} lists no torch"
    except (NightrigError, OSError) as error:
        trouble = str(error)
    if not trouble:
        yield Diagnosis("index", "ok", f"{public} lists torch")
        return
    cost = "releases must come from a wheelhouse or the default index"
    if kind == "nightly":
        cost = "no nightly can be tested"
    fix = f"{_NETWORK}; or correct indexes.{kind} or the device's axes in the matrix."
    yield Diagnosis("index", "problem" if needed else "warning", f"{trouble}: {cost}", fix)


def _check_store(project: Project, url: str) -> Iterator[Diagnosis]:
    if not (url or project.host().store):
        yield Diagnosis("store", "ok", "none is set: runs stay in their folders, and history in the cache")
        return
    try:
        opened = history_store(project, url)
        opened.check()
    except (InfrastructureError, OSError) as error:
        fix = "Correct --store or `store`; for S3 also AWS_ENDPOINT_URL, the keys and s3.addressing_style."
        yield Diagnosis("store", "problem", str(error), fix)
    else:
        yield Diagnosis("store", "ok", f"{opened.url} takes writes")
