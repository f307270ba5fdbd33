"""Checks what jobs need from outside this process: the engine, the indexes and the store."""

from collections.abc import Iterator

from nightrig.cache import Cache
from nightrig.cache.urls import scrub
from nightrig.config.project import Project
from nightrig.errors import InfrastructureError, NightrigError
from nightrig.flow.stores import history_store
from nightrig.runtime.base import Diagnosis

_NETWORK = "Set HTTPS_PROXY, or `ca_bundle` or `mirrors` in nightrig.yaml"


def default_index(cache: Cache, url: str) -> Iterator[Diagnosis]:
    """Asks for pytest, which every job gets, in the way that a job's requirements are asked for."""
    try:
        cache.solver.compile(["pytest"], ["--no-deps", "--refresh"], cache.solver.sources(url))
    except (NightrigError, OSError) as error:
        fix = f"{_NETWORK}; or choose an index with PIP_INDEX_URL, or `wheelhouses` with PIP_NO_INDEX=1."
        yield Diagnosis("index", "problem", f"pytest cannot be found: {error}", fix)
    else:
        yield Diagnosis("index", "ok", f"{scrub(url) or 'the default index or a wheelhouse'} has pytest")


def torch_index(cache: Cache, kind: str, url: str, needed: bool) -> Iterator[Diagnosis]:
    public = cache.network.remember(url)
    try:
        found = cache.network.page(f"{public.rstrip('/')}/torch/", fail_fast=True)
        trouble = "" if found and b".whl" in found[1] else f"{public} lists no torch"
    except (NightrigError, OSError) as error:
        trouble = str(error)
    if not trouble:
        yield Diagnosis("index", "ok", f"{public} lists torch")
        return
    cost = (
        "no nightly can be tested"
        if kind == "nightly"
        else "releases must come from a wheelhouse or the default index"
    )
    fix = f"{_NETWORK}; or correct indexes.{kind} or the device's axes in the matrix."
    yield Diagnosis("index", "problem" if needed else "warning", f"{trouble}: {cost}", fix)


def store(project: Project, url: str) -> Iterator[Diagnosis]:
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
