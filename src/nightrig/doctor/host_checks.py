"""Checks this machine's programs, disks, kernel settings and chips. It changes none of them."""

import os
import resource
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.agent.crashes import cores
from nightrig.devices.discovery import (
    Survey,
    closed_nodes,
    container_warnings,
    has_chips,
    join_group_advice,
    survey,
)
from nightrig.devices.driver import satisfies
from nightrig.devices.leases import Leases, leases_folder
from nightrig.errors import InfrastructureError
from nightrig.runtime.base import Diagnosis
from nightrig.runtime.docker.containers import group_ids
from nightrig.values.device import Access, Device
from nightrig.values.job import Job

KERNEL = Path("/proc/sys/kernel")

_MINIMUM_FREE = 2 << 30
"""Unpacked, torch alone needs about this much."""
_RECOMMENDED_FREE = 20 << 30


def check_git(jobs: Sequence[Job]) -> Iterator[Diagnosis]:
    if not shutil.which("git"):
        needed = any(job.suite.source and (job.suite.source.git or job.suite.source.patches) for job in jobs)
        detail = "git is missing, so no repository can be fetched and no patch applied"
        yield Diagnosis("programs", "problem" if needed else "warning", detail, "Install git.")


def check_disks(cache: Path) -> Iterator[Diagnosis]:
    for what, folder, move in (
        ("the cache", cache, "set NIGHTRIG_CACHE"),
        ("run folders", Path.cwd(), "pass --out"),
        ("temporary files", Path(tempfile.gettempdir()), "set TMPDIR"),
    ):
        try:
            existing = next(path for path in (folder, *folder.parents) if path.exists())
            tempfile.TemporaryFile(dir=existing).close()
            free = shutil.disk_usage(existing).free
        except OSError as error:
            detail = f"cannot write {what} in {folder}: {error.strerror}"
            yield Diagnosis("disk", "problem", detail, f"Make it a writable folder, or {move}.")
            continue
        detail = f"{free / (1 << 30):.1f} GiB free for {what}, in {folder}"
        if free >= _RECOMMENDED_FREE:
            yield Diagnosis("disk", "ok", detail)
        else:
            fix = f"Run `nightrig clean`, or {move} to use a larger disk."
            yield Diagnosis("disk", "problem" if free < _MINIMUM_FREE else "warning", detail, fix)


def check_cores(*, local: bool) -> Iterator[Diagnosis]:
    """Checks whether crashes leave evidence. Containers share the host's settings, but not its limits."""
    pattern = _kernel_setting("core_pattern")
    hard_limit = resource.getrlimit(resource.RLIMIT_CORE)[1] if local else resource.RLIM_INFINITY
    free = shutil.disk_usage(tempfile.gettempdir()).free
    if obstacle := cores.obstacle(pattern, hard_limit, free):
        detail, _, fix = obstacle.rpartition(". ")
        yield Diagnosis("cores", "warning", detail, fix)
    elif "/" in pattern and not local:
        detail = f"cores go to {pattern}, and a job's container may have no such folder"
        yield Diagnosis("cores", "warning", detail, "As root: sysctl -w kernel.core_pattern=core")
    else:
        yield Diagnosis("cores", "ok", f"a crash's core can be kept (kernel.core_pattern={pattern})")
    if (scope := _kernel_setting("yama/ptrace_scope")) in ("2", "3"):
        detail = f"kernel.yama.ptrace_scope is {scope}, so a hung test gets no native stack"
        fix = "As root: sysctl -w kernel.yama.ptrace_scope=1"
        if scope == "3":
            fix += " (a change from 3 needs a reboot)"
        yield Diagnosis("cores", "warning", detail, fix)


def _kernel_setting(name: str) -> str:
    try:
        return (KERNEL / name).read_text("utf-8", "replace").strip()
    except OSError:
        return ""


def check_device(name: str, device: Device, jobs: Sequence[Job], *, local: bool) -> Iterator[Diagnosis]:
    """Checks one device's chips, nodes, driver and leases."""
    access = device.host
    found = survey(access)
    if has_chips(access) and not found.chips:
        detail = "; ".join([f"this host has no {name} chip", *found.failures])
        fix = access.missing or f"Correct `host` in images/{name}.yaml."
        yield Diagnosis("device", "problem", detail, fix)
        return
    yield from _chips(name, device, found)
    yield from _device_files(name, device, found, local)
    constraints = {job.settings.get("driver", "") for job in jobs if job.settings["device"] == name}
    yield from _driver(name, found, sorted(constraints - {""}))
    if found.chips:
        yield _leases(name, access)


def _chips(name: str, device: Device, found: Survey) -> Iterator[Diagnosis]:
    healthy = [chip.id for chip in found.chips if chip.busy or not chip.problem]
    if not found.chips:
        yield Diagnosis("device", "ok", f"{name} needs no chips")
    elif healthy:
        kind = f"simulated {name}" if device.simulated else name
        yield Diagnosis("device", "ok", f"{kind} chip ids: {', '.join(healthy)}")
    for chip in found.chips:
        if chip.problem:
            detail = f"{name} chip {chip.id} is {chip.problem}"
            fix = "Jobs do not use it until that program ends." if chip.busy else "Reset or replace the chip."
            yield Diagnosis("device", "warning" if healthy else "problem", detail, fix)
    for failure in found.failures:
        fix = f"Install what is missing, or correct `host` in images/{name}.yaml."
        yield Diagnosis("device", "warning", f"{name}: {failure}", fix)


def _device_files(name: str, device: Device, found: Survey, local: bool) -> Iterator[Diagnosis]:
    access = device.host
    for path in found.missing:
        if path in access.nodes or not local:
            key = "nodes" if path in access.nodes else "mounts"
            fix = f"Reinstall the driver, or correct host.{key} in images/{name}.yaml."
            yield Diagnosis("device", "problem", f"{name} jobs need {path}, which is missing", fix)
    if not local:
        if access.gpus and not shutil.which("nvidia-container-runtime-hook"):
            detail = "nvidia-container-runtime-hook is not on PATH, so the engine may not hand out GPUs"
            yield Diagnosis("device", "warning", detail, "Install the NVIDIA Container Toolkit.")
        for detail, fix in container_warnings(name, access):
            yield Diagnosis("device", "warning", detail, fix)
        yield from _container_groups(name, access, found)
        return
    if closed := closed_nodes(access, [chip.id for chip in found.chips]):
        fix = join_group_advice(access)
        yield Diagnosis("device", "problem", f"this user cannot open {', '.join(closed)}", fix)
    for script in device.activate:
        if not os.access(script, os.R_OK):
            fix = f"Install the toolkit, correct `activate` in images/{name}.yaml, or use containers."
            yield Diagnosis("device", "problem", f"local {name} jobs need {script}, which is missing", fix)


def _container_groups(name: str, access: Access, found: Survey) -> Iterator[Diagnosis]:
    """Checks that a container may open the nodes. It has this user's ids, and the profile's groups."""
    groups = {os.getgid(), *map(int, group_ids(access.groups))}
    nodes = [*access.nodes, *(access.node.replace("{chip}", chip.id) for chip in found.chips)]
    for node in filter(os.path.exists, nodes):
        status = os.stat(node)
        needed = 0o060 if status.st_gid in groups else 0o006
        if os.getuid() not in (0, status.st_uid) and status.st_mode & needed != needed:
            detail = f"containers cannot open {node}, which belongs to the group {status.st_gid}"
            fix = f"Let that group read and write it, and add the group to host.groups in images/{name}.yaml."
            yield Diagnosis("device", "problem", detail, fix)
            return


def _driver(name: str, found: Survey, constraints: Sequence[str]) -> Iterator[Diagnosis]:
    unmet = [constraint for constraint in constraints if not satisfies(found.driver, constraint)]
    fix = "Change the host's driver, or run those jobs on another host."
    if not found.driver:
        fix = f"Correct host.driver in images/{name}.yaml, or take `driver` out of the matrix."
    for constraint in unmet:
        detail = f"jobs need {name} driver {constraint}, and this host's is {found.driver or 'unknown'}"
        yield Diagnosis("driver", "problem", detail, fix)
    if found.driver and not unmet:
        met = f", which meets {' and '.join(constraints)}" if constraints else ""
        yield Diagnosis("driver", "ok", f"{name} driver {found.driver}{met}")


def _leases(name: str, access: Access) -> Diagnosis:
    try:
        free = Leases(name, access).free()
    except InfrastructureError as error:
        detail, _, fix = str(error).rpartition(". ")
        return Diagnosis("leases", "problem", detail, fix)
    return Diagnosis("leases", "ok", f"{len(free)} {name} chips free; leases are kept in {leases_folder()}")
