"""The container of one attempt: what it may see of the host."""

import glob
import grp
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from nightrig.errors import ConfigError
from nightrig.prepare import variables
from nightrig.prepare.container import CA_BUNDLE, JOB_LABEL, ROOT, RUN_LABEL, Container, Mount
from nightrig.runtime import launch
from nightrig.values.attempt import Attempt
from nightrig.values.host import Host

BYTECODE = f"{ROOT}/bytecode"


def places(host: Host) -> launch.Places:
    return launch.Places(
        root=ROOT,
        work=f"{ROOT}/work",
        inbox=f"{ROOT}/in",
        outbox=f"{ROOT}/out",
        models=f"{ROOT}/models",
        ca_bundle=variables.ca_bundle(host) and CA_BUNDLE,
    )


def container(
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
    links = [Mount(str(path.absolute()), f"{ROOT}/wheelhouses/{n}") for n, path in enumerate(wheelhouses)]
    inside = replace(places(host), wheelhouses=tuple(mount.target for mount in links))
    access, chips = attempt.access, attempt.chips
    terminal = bool(attempt.order.interactive)
    mounts = [
        Mount(str(inbox), inside.inbox),
        Mount(str(outbox), inside.outbox, writable=True),
        Mount(str(models), inside.models, writable=True),
        Mount(str(bytecode), BYTECODE, writable=True),
        *([Mount(variables.ca_bundle(host), inside.ca_bundle)] if inside.ca_bundle else []),
        # With no chip, as in a rerun on the CPU, a backend may still want its driver's libraries.
        *(Mount(path, path) for path in access.mounts if chips or os.path.exists(path)),
        *links,
        *host_mounts(host),
    ]
    name = re.sub(r"[^\w.-]", "_", attempt.lock.job, flags=re.ASCII)[:100]
    return Container(
        image=image,
        name=f"nightrig-{name}-{secrets.token_hex(4)}",
        command=launch.command(attempt, inside, lifeline=not terminal, in_container=True),
        user=user,
        variables={
            **launch.environment(attempt, inside, host, inherited(host)),
            **launch.chip_selection(attempt, renumbered=bool(access.node or access.gpus)),
            "PYTHONPYCACHEPREFIX": BYTECODE,
        },
        labels={RUN_LABEL: attempt.run, JOB_LABEL: attempt.lock.job},
        mounts=list({mount.target: mount for mount in mounts}.values()),
        network=host.network,
        nodes=_nodes(attempt),
        gpus=list(chips) if access.gpus else [],
        groups=[str(group.gr_gid) for group in map(_group, access.groups) if group and chips],
        capabilities=["SYS_PTRACE"],
        security=list(access.security_opt),
        shm_size=host.shm_size,
        memory=host.memory,
        cores=True,
        terminal=terminal,
    )


def host_mounts(host: Host) -> list[Mount]:
    return [_mount(text) for text in host.mounts]


def inherited(host: Host) -> dict[str, str]:
    """A glob's match such as HF_HOME=/home/me/hf is left out, unless that path is mounted."""
    targets = [mount.target for mount in host_mounts(host)]
    named = host.forward + host.secrets
    return {
        name: value
        for name, value in variables.inherited(host).items()
        if name in named
        or not (
            value.startswith(("/", "~/")) and re.search(r"(HOME|CACHE|DIR|PATH|FILE|BUNDLE|CERT)S?$", name)
        )
        or any(PurePosixPath(value).is_relative_to(target) for target in targets)
    }


def _mount(text: str) -> Mount:
    parts = text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else "ro"
    paths = [os.path.expanduser(part) for part in parts]
    if len(paths) > 2 or not all(map(os.path.isabs, paths)):
        raise ConfigError(f"mounts has {text!r}: write HOST[:CONTAINER][:ro|rw], with absolute paths")
    return Mount(os.path.normpath(paths[0]), os.path.normpath(paths[-1]), mode == "rw")


def _nodes(attempt: Attempt) -> list[str]:
    access = attempt.access
    if not attempt.chips:
        return []
    own = [access.node.replace("{chip}", chip) for chip in attempt.chips if access.node]
    optional = [path for pattern in access.optional_nodes for path in sorted(glob.glob(pattern))]
    return list(dict.fromkeys([*own, *access.nodes, *optional]))


def _group(name: str) -> grp.struct_group | None:
    """The host's, since its number is what the device nodes carry."""
    try:
        return grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except KeyError:
        return None
