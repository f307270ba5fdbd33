"""Checks one device: its chips, nodes, driver and leases."""

import os
import shutil
from collections.abc import Iterator, Sequence

from nightrig.devices import Leases, Survey, survey
from nightrig.devices.discovery import has_chips
from nightrig.devices.driver import satisfies
from nightrig.devices.locks import leases_folder
from nightrig.errors import InfrastructureError
from nightrig.runtime.base import Diagnosis
from nightrig.values.device import Access, Device


def check(name: str, device: Device, constraints: Sequence[str], *, local: bool) -> Iterator[Diagnosis]:
    access = device.host
    found = survey(access)
    if has_chips(access) and not found.chips:
        detail = "; ".join([f"this host has no {name} chip", *found.failures])
        yield Diagnosis(
            "device", "problem", detail, access.missing or f"Correct `host` in images/{name}.yaml."
        )
        return
    yield from _chips(name, device, found)
    yield from _files(name, device, found, local)
    yield from _driver(name, found, constraints)
    if found.chips:
        yield _leases(name, access)


def _chips(name: str, device: Device, found: Survey) -> Iterator[Diagnosis]:
    healthy = [chip.id for chip in found.chips if chip.busy or not chip.problem]
    if not found.chips:
        yield Diagnosis("device", "ok", f"{name} needs no chips")
    elif healthy:
        yield Diagnosis(
            "device", "ok", f"{'simulated ' * device.simulated}{name} chips: {', '.join(healthy)}"
        )
    for chip in found.chips:
        if chip.problem:
            yield Diagnosis(
                "device",
                "warning" if healthy else "problem",
                f"{name} chip {chip.id} is {chip.problem}",
                "Jobs pass it over until that program ends." if chip.busy else "Reset or replace the chip.",
            )
    for failure in found.failures:
        fix = f"Install what is missing, or correct `host` in images/{name}.yaml."
        yield Diagnosis("device", "warning", f"{name}: {failure}", fix)


def _files(name: str, device: Device, found: Survey, local: bool) -> Iterator[Diagnosis]:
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
        return
    nodes = [*access.nodes, *(access.node.replace("{chip}", chip.id) for chip in found.chips)]
    if shut := [node for node in nodes if os.path.exists(node) and not os.access(node, os.R_OK | os.W_OK)]:
        fix = (
            f"Join the group that owns it, such as {' or '.join(access.groups) or 'video'}, and log in again."
        )
        yield Diagnosis("device", "problem", f"this user cannot open {', '.join(shut)}", fix)
    for script in device.activate:
        if not os.access(script, os.R_OK):
            fix = f"Install the toolkit, correct `activate` in images/{name}.yaml, or use containers."
            yield Diagnosis("device", "problem", f"local {name} jobs need {script}, which is missing", fix)


def _driver(name: str, found: Survey, constraints: Sequence[str]) -> Iterator[Diagnosis]:
    unmet = [constraint for constraint in constraints if not satisfies(found.driver, constraint)]
    for constraint in unmet:
        yield Diagnosis(
            "driver",
            "problem",
            f"jobs need {name} driver {constraint}, and this host's is {found.driver or 'unknown'}",
            "Change the host's driver, or run those jobs on another host."
            if found.driver
            else f"Correct host.driver in images/{name}.yaml, or take `driver` out of the matrix.",
        )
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
