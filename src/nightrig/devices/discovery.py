"""Finds a device's chips, their state and their driver on this host."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.devices import npu_smi
from nightrig.devices.driver import satisfies
from nightrig.devices.readings import Chip, HostReader
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.base import Value
from nightrig.values.device import Access, Device

PROC = Path("/proc")
CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


class Survey(Value, frozen=True):
    """What this host has of one device."""

    chips: tuple[Chip, ...] = ()
    driver: str = ""
    missing: tuple[str, ...] = ()
    """The device nodes and mounts that the profile needs and the host lacks."""
    failures: tuple[str, ...] = ()
    """Files that could not be read, and commands that failed."""


def has_chips(access: Access) -> bool:
    """Says whether jobs lease chips of this device. For the CPU they do not."""
    return bool(access.node or access.chips or access.fixed_chips)


def chip_ids(access: Access, reader: HostReader) -> tuple[str, ...]:
    """Returns the ids of this host's chips, in numeric order."""
    if access.fixed_chips:
        ids = [str(number) for number in range(access.fixed_chips)]
    elif access.chips:
        ids = reader.values(access.chips)
    else:
        ids = _from_nodes(access.node) if access.node else []
    return tuple(sorted(set(filter(None, ids)), key=lambda id: (len(id), id)))


def _from_nodes(node: str) -> list[str]:
    before, marker, after = node.partition("{chip}")
    if not marker:
        raise ConfigError(f"a device profile's host.node is {node!r}: write {{chip}} for the chip's id")
    numbers = (
        path[len(before) : len(path) - len(after)]
        for path in glob.glob(f"{glob.escape(before)}*{glob.escape(after)}")
    )
    return [number for number in numbers if re.fullmatch("[0-9]+", number)]


def chip_states(access: Access, ids: Sequence[str], reader: HostReader) -> tuple[Chip, ...]:
    """Returns the state of these chips. A chip that is both unhealthy and busy counts as unhealthy."""
    listed = {}
    if access.status_format == "npu-smi":
        all_ids = chip_ids(access, reader)
        may_open = not closed_nodes(access, all_ids)
        listed = npu_smi.unusable_chips(reader.output(access.status), all_ids, may_open=may_open)

    def state(id: str) -> Chip:
        if signs := reader.values(access.unhealthy, id):
            return Chip(id, f"unhealthy ({signs[0]})")
        if id not in listed and (signs := reader.values(access.busy, id)):
            return Chip(id, f"in use ({signs[0]})", busy=True)
        return listed.get(id, Chip(id))

    return tuple(map(state, ids))


def closed_nodes(access: Access, ids: Sequence[str]) -> list[str]:
    """Returns the device nodes, of these chips or common to all, that this user may not open."""
    nodes = [*access.nodes, *(access.node.replace("{chip}", id) for id in ids)]
    return [node for node in nodes if os.path.exists(node) and not os.access(node, os.R_OK | os.W_OK)]


def join_group_advice(access: Access) -> str:
    return f"Join the group that owns it, such as {' or '.join(access.groups) or 'video'}, and log in again."


def container_warnings(name: str, access: Access) -> Iterator[tuple[str, str]]:
    """Yields what may go wrong when this process calls npu-smi beside jobs in containers, with the fix."""
    if access.status_format != "npu-smi" or not access.status:
        return
    if closed := closed_nodes(access, chip_ids(access, HostReader())):
        detail = f"this user cannot open {closed[0]}, so busy and unhealthy {name} chips are not noticed"
        yield detail, join_group_advice(access)
    elif os.getuid() and _has_private_mounts():
        yield (
            "nightrig runs in a container or with private mounts, so the driver may give npu-smi all chips "
            "and lock jobs out",
            f"Run it on the host without PrivateTmp, or set `host: {{status: []}}` in images/{name}.yaml.",
        )


def _has_private_mounts() -> bool:
    """Returns whether this process is outside the mount namespace of the host's first process.

    Only root may read that process's namespace. Anyone may read its mounts, whose ids differ in another one.
    """
    if any(map(os.path.exists, CONTAINER_MARKS)):
        return True
    try:
        first, own = ((PROC / pid / "mountinfo").read_bytes().split()[:1] for pid in ("1", "self"))
    except OSError:
        return False
    return first != own


def survey(access: Access) -> Survey:
    reader = HostReader()
    reader.output(access.status)  # If this command fails, `failures` says so.
    return Survey(
        chips=chip_states(access, chip_ids(access, reader), reader),
        driver=next(iter(reader.values(access.driver)), ""),
        missing=tuple(path for path in (*access.nodes, *access.mounts) if not os.path.exists(path)),
        failures=tuple(dict.fromkeys(reader.failures)),
    )


def allowed_chips(
    name: str, access: Access, ids: Sequence[str], device_ids: Sequence[str] | None
) -> tuple[str, ...]:
    """Returns the chips of `--device-ids`, or else those that a scheduler left visible, or else all."""
    source, wanted = "--device-ids", device_ids
    if not wanted:
        if access.fixed_chips or access.visible not in os.environ:
            return tuple(ids)
        source, wanted = access.visible, os.environ[access.visible].replace(",", " ").split()
        if access.node and set(wanted) <= set(map(str, range(len(ids)))):
            wanted = [ids[int(number)] for number in wanted]  # The variable counts the nodes that exist.
    wanted = [id if id in ids else _chip_with_uuid(access, ids, id) for id in wanted]
    unknown = [id for id in wanted if id not in ids]
    if unknown or not wanted:
        named = f"chip {unknown[0]}" if unknown else "no chip"
        raise InfrastructureError(
            f"{source} names {named}, and this host's {name} chips are {', '.join(ids) or 'none'}."
            " Choose among those with --device-ids"
        )
    return tuple(id for id in ids if id in wanted)


def _chip_with_uuid(access: Access, ids: Sequence[str], text: str) -> str:
    """Returns the id of the only chip whose UUID starts with `text`, or else `text`."""
    reader = HostReader()
    uuids = ((id, uuid.lower()) for id in ids for uuid in reader.values(access.uuid, id))
    found = [id for id, uuid in uuids if uuid.startswith(text.lower())]
    return found[0] if len(found) == 1 else text


def visible_numbers(access: Access, chips: Sequence[str]) -> list[str]:
    """Returns what the `visible` variable calls these chips on this host.

    A driver counts the nodes that exist, so a pod with /dev/davinci4 and /dev/davinci5 has chips 0 and 1.
    """
    ids = chip_ids(access, HostReader()) if access.node else ()
    return [str(ids.index(chip)) if chip in ids else chip for chip in chips]


def require(
    name: str,
    device: Device,
    driver_constraint: str = "",
    device_ids: Sequence[str] | None = None,
    *,
    containers: bool = True,
) -> Survey:
    """Surveys the host, and raises unless it can run the device's jobs. Only containers need the mounts."""
    access = device.host
    found = survey(access)
    failures = "".join(f"; {failure}" for failure in found.failures)
    if has_chips(access):
        if not found.chips:
            where = f" (no {access.node.replace('{chip}', 'N')})" if access.node else ""
            raise InfrastructureError(
                f"this host has no {name} chip{where}{failures}. {access.missing}".strip()
            )
        ids = allowed_chips(name, access, [chip.id for chip in found.chips], device_ids)
        chips = [chip for chip in found.chips if chip.id in ids]
        if all(chip.problem and not chip.busy for chip in chips):
            raise InfrastructureError(f"no {name} chip is healthy: {describe_problems(chips)}")
        if not containers and (closed := closed_nodes(access, ids)):
            raise InfrastructureError(f"this user cannot open {closed[0]}. {join_group_advice(access)}")
    if missing := [path for path in found.missing if containers or path in access.nodes]:
        raise InfrastructureError(
            f"this host lacks {', '.join(missing)}, which {name} jobs need. Install the driver's missing"
            f" parts, or correct host.nodes and host.mounts in images/{name}.yaml"
        )
    if driver_constraint and not found.driver:
        raise InfrastructureError(
            f"the job needs {name} driver {driver_constraint}, and this host's version is unknown{failures}."
            f" Correct host.driver in images/{name}.yaml, or take `driver` out of the matrix"
        )
    if not satisfies(found.driver, driver_constraint):
        raise InfrastructureError(
            f"the job needs {name} driver {driver_constraint}, and this host has {found.driver}."
            " A job cannot install a driver: change the host's, or run on another host"
        )
    return found


def describe_problems(chips: Sequence[Chip]) -> str:
    return "; ".join(f"chip {chip.id} is {chip.problem}" for chip in chips if chip.problem)


def host_device(profiles: dict[str, Device]) -> str:
    """Returns the name of the first profile whose real chips this host has, or `cpu`."""
    real = (name for name, device in profiles.items() if not (device.simulated or device.host.fixed_chips))
    return next((name for name in real if chip_ids(profiles[name].host, HostReader())), "cpu")
