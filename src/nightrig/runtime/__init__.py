"""Runs attempts: in containers, on this host, or on a cluster."""

from typing import TYPE_CHECKING

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.prepare.variables import secret_values
from nightrig.runtime.base import Detached, Runtime
from nightrig.runtime.inbox import fill_inbox
from nightrig.values.host import Host
from nightrig.values.job import Job

if TYPE_CHECKING:
    from nightrig.cache import Cache

__all__ = ["Detached", "Runtime", "describe", "fill_inbox", "open_runtime", "secret_values"]


def open_runtime(name: str, host: Host, cache: "Cache") -> Runtime:
    """`auto` is docker if an engine answers, and else local."""
    if name == "kubernetes":
        from nightrig.runtime.kubernetes import KubernetesRuntime

        return KubernetesRuntime(host, cache)
    if name not in ("auto", "docker", "local"):
        raise ConfigError(f"there is no runtime {name!r}; choose auto, docker, local or kubernetes")
    why: tuple[str, ...] = ()
    if name != "local":
        from nightrig.runtime.containers import DockerRuntime

        try:
            return DockerRuntime(host, cache)
        except InfrastructureError:
            if name == "docker":
                raise
            why = ("no container engine answers, so jobs run in the local runtime",)
    from nightrig.runtime.local import LocalRuntime

    return LocalRuntime(host, cache, why)


def describe(job: Job, host: Host) -> str:
    """The job's Dockerfile and container settings. Needs no engine, index or device."""
    from nightrig.runtime.description import description

    return description(job, host)
