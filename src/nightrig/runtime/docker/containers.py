"""Decides the settings of an attempt's container, and so what the job can see of the host."""

import glob
import grp
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nightrig.errors import ConfigError
from nightrig.prepare import variables
from nightrig.runtime import launch
from nightrig.values.attempt import Attempt
from nightrig.values.host import Host

ROOT = "/nightrig"
CA_BUNDLE = "/run/nightrig/ca.pem"
RUN_LABEL = "nightrig.run"
JOB_LABEL = "nightrig.job"

_BYTECODE = f"{ROOT}/bytecode"
_PATH_VARIABLE = re.compile(r"(HOME|CACHE|DIR|PATH|FILE|BUNDLE|CERT)S?$")


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool = False


@dataclass(frozen=True, kw_only=True)
class Container:
    """A container's settings, independent of the engine's API."""

    image: str
    command: list[str]
    user: str
    name: str = field(default_factory=lambda: f"nightrig-{secrets.token_hex(6)}")
    variables: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    mounts: Sequence[Mount] = ()
    network: str = ""
    nodes: Sequence[str] = ()
    gpus: Sequence[str] = ()
    groups: Sequence[str] = ()
    capabilities: Sequence[str] = ()
    security: Sequence[str] = ()
    shm_size: int = 0
    memory: int = 0
    cores: bool = False
    terminal: bool = False
    """Whether it gets the user's standard streams. If not, its input closes when the orchestrator dies."""


def job_paths(host: Host) -> launch.JobPaths:
    """Returns the paths that a job sees inside a container."""
    return launch.JobPaths(
        root=ROOT,
        work=f"{ROOT}/work",
        inbox=f"{ROOT}/in",
        outbox=f"{ROOT}/out",
        models=f"{ROOT}/models",
        claims=f"{ROOT}/claims",
        ca_bundle=CA_BUNDLE if variables.ca_bundle(host) else "",
    )


def for_attempt(
    attempt: Attempt,
    host: Host,
    *,
    image: str,
    user: str,
    inbox: Path,
    outbox: Path,
    models: Path,
    bytecode: Path,
    wheelhouses: Sequence[Path] = (),
) -> Container:
    """Returns the container that runs the attempt. The paths given are the host's."""
    wheels = [Mount(str(path.absolute()), f"{ROOT}/wheelhouses/{n}") for n, path in enumerate(wheelhouses)]
    inside = replace(job_paths(host), wheelhouses=tuple(mount.target for mount in wheels))
    access, chips = attempt.access, attempt.chips
    mounts = [
        Mount(str(inbox), inside.inbox),
        Mount(str(outbox), inside.outbox, writable=True),
        Mount(str(models), inside.models, writable=True),
        Mount(str(bytecode), _BYTECODE, writable=True),
        *([Mount(attempt.claims, inside.claims, writable=True)] if attempt.claims else []),
        *ca_mounts(host),
        # Without a chip, as in a rerun on the CPU, a backend may still need its driver's libraries.
        *(Mount(path, path) for path in access.mounts if chips or os.path.exists(path)),
        *(Mount(path, path) for path in _existing(access.optional_mounts)),
        *wheels,
        *host_mounts(host),
    ]
    name = re.sub(r"[^\w.-]", "_", attempt.lock.job, flags=re.ASCII)[:100]
    return Container(
        image=image,
        name=f"nightrig-{name}-{secrets.token_hex(4)}",
        command=launch.command(attempt, inside, in_container=True),
        user=user,
        variables={
            **launch.environment(attempt, inside, host, inherited(host)),
            **launch.chip_selection(attempt, renumbered=bool(access.node or access.gpus)),
            "PYTHONPYCACHEPREFIX": _BYTECODE,
        },
        labels={RUN_LABEL: attempt.run, JOB_LABEL: attempt.lock.job},
        mounts=list({mount.target: mount for mount in mounts}.values()),
        network=host.network,
        nodes=_device_nodes(attempt) if chips else (),
        gpus=chips if access.gpus else (),
        groups=list(group_ids(access.groups)) if chips else (),
        capabilities=["SYS_PTRACE"],
        security=access.security_opt,
        shm_size=host.shm_size,
        memory=host.memory,
        cores=True,
        terminal=bool(attempt.order.interactive),
    )


def ca_mounts(host: Host) -> list[Mount]:
    """Returns the mount of the host's CA bundle, if it has one."""
    bundle = variables.ca_bundle(host)
    return [Mount(bundle, CA_BUNDLE)] if bundle else []


def host_mounts(host: Host) -> list[Mount]:
    """Parses `mounts` of nightrig.yaml."""
    mounts = []
    for text in host.mounts:
        parts = text.split(":")
        mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "ro"
        paths = [os.path.expanduser(part) for part in parts]
        if len(paths) > 2 or not all(map(os.path.isabs, paths)):
            raise ConfigError(f"mounts has {text!r}: write HOST[:CONTAINER][:ro|rw], with absolute paths")
        mounts.append(Mount(os.path.normpath(paths[0]), os.path.normpath(paths[-1]), mode == "rw"))
    return mounts


def inherited(host: Host) -> dict[str, str]:
    """Returns the host's variables that a container gets.

    One that only a glob matches, and that names a path, is left out unless that path is mounted.
    """
    targets = [mount.target for mount in host_mounts(host)]
    kept = {}
    for name, value in variables.inherited(host).items():
        is_path = value.startswith(("/", "~/")) and _PATH_VARIABLE.search(name)
        mounted = any(PurePosixPath(value).is_relative_to(target) for target in targets)
        if name in host.forward + host.secrets or mounted or not is_path:
            kept[name] = value
    return kept


def _device_nodes(attempt: Attempt) -> list[str]:
    access = attempt.access
    own = [access.node.replace("{chip}", chip) for chip in attempt.chips if access.node]
    return list(dict.fromkeys([*own, *access.nodes, *_existing(access.optional_nodes)]))


def _existing(patterns: Sequence[str]) -> list[str]:
    """Returns the paths that match, without links that lead nowhere."""
    return [path for pattern in patterns for path in sorted(glob.glob(pattern)) if os.path.exists(path)]


def group_ids(names: Sequence[str]) -> Iterator[str]:
    """Yields the numbers that these groups have on the host, since device nodes carry those numbers."""
    for name in names:
        try:
            group = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
        except KeyError:
            continue
        yield str(group.gr_gid)
