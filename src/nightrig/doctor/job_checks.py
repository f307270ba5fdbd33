"""Checks what the matrix's jobs will ask for: a machine, repositories, and a torch with its backend."""

import re
from collections.abc import Iterator, Sequence

from nightrig.cache import Cache, archives
from nightrig.cache.git import is_remote
from nightrig.cache.urls import scrub
from nightrig.config.jobs import host_arch
from nightrig.config.matrix import software_key
from nightrig.errors import NightrigError
from nightrig.prepare import system
from nightrig.resolve import torch_and_backend
from nightrig.runtime.base import Diagnosis
from nightrig.runtime.local.environments import find_python
from nightrig.templates import suite_for
from nightrig.values.device import Backend
from nightrig.values.job import Job

_GIT_FIX = "Correct the URL or the ref, or set HTTPS_PROXY, or `mirrors` in nightrig.yaml."


def check_architecture(jobs: Sequence[Job]) -> Iterator[Diagnosis]:
    """Jobs for another architecture are only a warning if the matrix also has some for this host."""
    for name in dict.fromkeys(job.axes["device"] for job in jobs):
        arches = {job.settings["arch"] for job in jobs if job.axes["device"] == name}
        for arch in sorted(arches - {host_arch()}):
            detail = f"the matrix has {name} jobs for {arch}, and this host is {host_arch()}"
            fix = "Run them on such a host, or change `arch` in the matrix."
            yield Diagnosis("arch", "warning" if host_arch() in arches else "problem", detail, fix)


def check_local_programs(jobs: Sequence[Job]) -> Iterator[Diagnosis]:
    """Checks for the Pythons and system packages that local jobs need, since nothing installs them."""
    for version in sorted({job.settings["python"] for job in jobs}):
        try:
            yield Diagnosis("python", "ok", f"Python {version} is {find_python(version)}")
        except NightrigError as error:
            detail, _, fix = str(error).partition(": ")
            yield Diagnosis("python", "problem", detail, fix)
    suites = [suite_for(job.suite, job.device.type, job.settings) for job in jobs]
    wanted = [
        name for job, suite in zip(jobs, suites, strict=True) for name in job.device.system + suite.system
    ]
    try:
        for note in system.check_host(wanted):
            detail, _, fix = note.partition(". ")
            yield Diagnosis("programs", "warning", detail, fix)
    except NightrigError as error:
        detail, _, fix = str(error).partition(". ")
        yield Diagnosis("programs", "problem", detail, fix or "Correct `system` in the suite.")


def repositories(jobs: Sequence[Job]) -> list[tuple[str, str]]:
    """Returns the URL and the ref of each suite's repository, apart from plain folders."""
    found = []
    for job in jobs:
        source = suite_for(job.suite, job.device.type, job.settings).source
        if source and source.git:
            found.append((source.git, "" if source.ref in ("torch", "backend") else source.ref))
    # Only a fetch could show whether a commit exists, so its repository is asked for HEAD.
    named = (
        (url, "" if re.fullmatch("[0-9a-fA-F]{7,40}", ref) else ref) for url, ref in found if is_remote(url)
    )
    return list(dict.fromkeys(named))


def check_repository(cache: Cache, url: str, ref: str) -> Iterator[Diagnosis]:
    try:
        commit = cache.git.commit(cache.network.remember(url), ref)
    except (NightrigError, OSError) as error:
        yield Diagnosis("git", "problem", scrub(str(error)), _GIT_FIX)
    else:
        yield Diagnosis("git", "ok", f"{scrub(url)} has {ref or 'HEAD'} at {commit[:12]}")


def backends_from_git(jobs: Sequence[Job]) -> list[Backend]:
    backends = (job.device.backend for job in jobs if job.builds_backend)
    distinct = {(each.git, each.ref): each for each in backends if each and is_remote(each.git)}
    return list(distinct.values())


def check_backend_source(cache: Cache, backend: Backend) -> Iterator[Diagnosis]:
    """Checks the backend's repository, and those of its submodules, which are often on other hosts."""
    try:
        url = cache.network.remember(backend.git)
        commit = cache.git.commit(url, backend.ref)
        count = cache.git.count_submodules(url, commit, list(map(archives.inside, backend.skip_submodules)))
    except (NightrigError, OSError) as error:
        yield Diagnosis("git", "problem", f"{backend.package}: {scrub(str(error))}", _GIT_FIX)
    else:
        place = f"{scrub(url)} has {backend.ref or 'HEAD'} at {commit[:12]}"
        yield Diagnosis("git", "ok", f"{place}, and its {count} submodule(s) can be fetched")


def distinct_pairings(jobs: Sequence[Job]) -> list[Job]:
    """Returns one job for each torch that is a nightly or comes with a backend."""
    distinct: dict[str, Job] = {}
    for job in jobs:
        if job.device.backend or job.settings["torch"] == "nightly":
            distinct.setdefault(software_key(job.settings), job)
    return list(distinct.values())


def check_pairing(cache: Cache, job: Job) -> Iterator[Diagnosis]:
    """Finds the torch and the backend that the job would get tonight."""
    name, backend, notes = job.axes["device"], job.device.backend, list(job.notes)
    fix = f"Choose another torch or backend for {name} in the matrix."
    try:
        torch, wheel = torch_and_backend(job, cache, notes)
        unknown = (
            backend and job.builds_backend and backend.source_torch and not backend.source_accepts(torch)
        )
    except (NightrigError, OSError) as error:
        yield Diagnosis("torch", "problem", f"{name}, torch {job.axes['torch']}: {error}", fix)
        return
    detail = f"{name} gets torch {torch} for Python {job.settings['python']} on {job.settings['arch']}"
    if backend:
        origin = wheel or ("built from source" if backend.git or backend.path else "from the index")
        detail += f", with {backend.package} {origin}"
        if unknown:
            notes.append(f"The source of {backend.package} is known to accept torch {backend.source_torch}.")
    yield Diagnosis("torch", "ok", detail)
    for note in notes:
        yield Diagnosis("torch", "warning", f"{name}, torch {torch}: {note}", f"If that is a risk: {fix}")
