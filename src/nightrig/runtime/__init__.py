"""Runs attempts: in containers, on this host, or on a cluster.

This module is quick to import, because the command line reads `CHOICES` from it.
"""

import pkgutil
from typing import TYPE_CHECKING, cast

from nightrig.errors import ConfigError, InfrastructureError

if TYPE_CHECKING:
    from nightrig.cache import Cache
    from nightrig.runtime.base import Runtime
    from nightrig.values.host import Host

RUNTIMES = {
    "docker": "nightrig.runtime.docker:DockerRuntime",
    "local": "nightrig.runtime.local:LocalRuntime",
    "kubernetes": "nightrig.runtime.kubernetes:KubernetesRuntime",
}

AUTO = "auto"
"""Stands for PREFERRED if it can be opened, and for FALLBACK if not."""
PREFERRED = "docker"
FALLBACK = "local"
CHOICES = (AUTO, *RUNTIMES)


def runtime_class(name: str) -> "type[Runtime]":
    """Returns a runtime's class, whose attributes say what it can do, without connecting to anything."""
    if name not in RUNTIMES:
        raise ConfigError(f"there is no runtime {name!r}; choose one of {', '.join(CHOICES)}")
    return cast("type[Runtime]", pkgutil.resolve_name(RUNTIMES[name]))


def open_runtime(name: str, host: "Host", cache: "Cache") -> "Runtime":
    """Opens one of CHOICES. Raises ConfigError or InfrastructureError if it cannot run jobs here."""
    if name != AUTO:
        return runtime_class(name)(host, cache)
    try:
        return runtime_class(PREFERRED)(host, cache)
    except InfrastructureError:
        fallback = runtime_class(FALLBACK)(host, cache)
        fallback.notes = ("no container engine answers, so jobs run in the local runtime", *fallback.notes)
        return fallback


def runtime_for_repro(recorded: str) -> str:
    """Returns the name of the runtime in which a job of the `recorded` runtime is run again."""
    if recorded == AUTO:
        return AUTO
    return runtime_class(recorded).repro_runtime or recorded
