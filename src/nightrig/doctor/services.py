"""Checks what jobs need from outside this process: the engine, the indexes and the store."""

from collections.abc import Iterator

from nightrig.cache import Cache
from nightrig.cache.urls import scrub
from nightrig.config.project import Project
from nightrig.doctor.finding import Finding
from nightrig.errors import InfrastructureError, NightrigError
from nightrig.flow.stores import history_store
from nightrig.prepare.engine import Engine
from nightrig.runtime import open_runtime
from nightrig.values.host import Host

_NETWORK = "Set HTTPS_PROXY, or `ca_bundle` or `mirrors` in nightrig.yaml"


def open_engine(runtime: str, host: Host, cache: Cache) -> tuple[Engine | None, Finding]:
    if runtime == "local":
        return None, Finding(
            "engine", "ok", "the local runtime needs none; it isolates packages, not the machine"
        )
    try:
        if runtime == "kubernetes":
            open_runtime(runtime, host, cache)
            return None, Finding(
                "engine", "ok", "the Kubernetes settings load; the cluster's nodes are not checked"
            )
        return Engine(), Finding("engine", "ok", "a container engine answers")
    except NightrigError as error:
        if runtime == "kubernetes":
            return None, Finding("engine", "problem", str(error), "See docs/kubernetes.md.")
        fix = "Start Docker or Podman, join the engine's group, or set DOCKER_HOST."
        if runtime == "auto":
            return None, Finding("engine", "warning", "no container engine answers, so jobs run locally", fix)
        return None, Finding("engine", "problem", str(error), fix)


def base_image(engine: Engine, device: str, name: str) -> Iterator[Finding]:
    fix = f"Load it, log in to its registry, or name another as base_images.{device} in nightrig.yaml."
    try:
        if engine.image(name):
            yield Finding("image", "ok", f"{name} is on this host")
        elif engine.remote_digest(name):
            yield Finding("image", "ok", f"{name} can be pulled")
        else:
            yield Finding(
                "image", "problem", f"{name} is neither on this host nor to be had from its registry", fix
            )
    except InfrastructureError as error:
        yield Finding("image", "problem", str(error), fix)


def default_index(cache: Cache, url: str) -> Iterator[Finding]:
    """Asks for pytest, which every job gets, in the way that a job's requirements are asked for."""
    try:
        cache.solver.compile(["pytest"], ["--no-deps", "--refresh"], cache.solver.sources(url))
    except (NightrigError, OSError) as error:
        fix = f"{_NETWORK}; or choose an index with PIP_INDEX_URL, or `wheelhouses` with PIP_NO_INDEX=1."
        yield Finding("index", "problem", f"pytest cannot be found: {error}", fix)
    else:
        yield Finding("index", "ok", f"{scrub(url) or 'the default index or a wheelhouse'} has pytest")


def torch_index(cache: Cache, kind: str, url: str, needed: bool) -> Iterator[Finding]:
    public = cache.network.remember(url)
    try:
        found = cache.network.page(f"{public.rstrip('/')}/torch/", fail_fast=True)
        trouble = "" if found and b".whl" in found[1] else f"{public} lists no torch"
    except (NightrigError, OSError) as error:
        trouble = str(error)
    if not trouble:
        yield Finding("index", "ok", f"{public} lists torch")
        return
    cost = (
        "no nightly can be tested"
        if kind == "nightly"
        else "releases must come from a wheelhouse or the default index"
    )
    fix = f"{_NETWORK}; or correct indexes.{kind} or the device's axes in the matrix."
    yield Finding("index", "problem" if needed else "warning", f"{trouble}: {cost}", fix)


def store(project: Project, url: str) -> Iterator[Finding]:
    if not (url or project.host().store):
        yield Finding("store", "ok", "none is set: runs stay in their folders, and history in the cache")
        return
    try:
        opened = history_store(project, url)
        opened.check()
    except (InfrastructureError, OSError) as error:
        fix = "Correct --store or `store`; for S3 also AWS_ENDPOINT_URL, the keys and s3.addressing_style."
        yield Finding("store", "problem", str(error), fix)
    else:
        yield Finding("store", "ok", f"{opened.url} takes writes")
