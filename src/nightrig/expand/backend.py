"""Which backend fits a cell: a release from the vendor's table, or a build from source."""

import re

from nightrig.errors import ConfigError
from nightrig.expand.swaps import swapped_backend
from nightrig.values.device import Backend, Device
from nightrig.values.job import Axes

VERSION = re.compile(r"\d+(\.\d+)+[\w.+]*")


def choose_backend(device: Device, settings: Axes) -> tuple[Backend | None, str, tuple[str, ...]]:
    """The backend, its release (empty for a build from source), and what the run should say of it."""
    backend, torch, asked = device.backend, settings["torch"], settings.get("backend", "")
    if backend is None or torch == "none":
        if asked:
            raise ConfigError(f"{settings['device']} with torch {torch} has no backend to set to {asked}")
        return None, "", ()
    if VERSION.fullmatch(asked):
        return backend, asked, ()
    if asked:
        return swapped_backend(backend, asked), "", ()
    if torch.startswith("nightly") or not device.releases:
        return backend, "", ()
    release = re.sub(r"^(\d+\.\d+)$", r"\1.0", torch.partition("+")[0])
    rows = [
        r for r in device.releases if all(settings.get(a, "").lower() == v.lower() for a, v in r.when.items())
    ]
    for row in rows:
        if release in row.torch:
            return backend, row.torch[release], (row.note,) if row.note else ()
    if _source_accepts(backend, release):
        return backend, "", ()
    raise ConfigError(_refusal(device, backend, settings, release, [t for row in rows for t in row.torch]))


def _source_accepts(backend: Backend, torch: str) -> bool:
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        return bool(backend.source_torch) and SpecifierSet(backend.source_torch).contains(torch, True)
    except InvalidSpecifier:
        raise ConfigError(
            f"source_torch: {backend.source_torch!r} is not a specifier such as >=2.13"
        ) from None


def _refusal(device: Device, backend: Backend, settings: Axes, torch: str, fitting: list[str]) -> str:
    def named(axes: Axes) -> str:
        return " ".join(f"{axis} {value}" for axis, value in axes.items())

    cell = named({axis: settings.get(axis, "") for row in device.releases for axis in row.when})
    elsewhere = [named(row.when) for row in device.releases if torch in row.torch and not row.note]
    return (
        f"no {backend.package} release fits torch {torch} on {cell}."
        + (f" {cell} takes torch {', '.join(fitting)}." if fitting else "")
        + (f" torch {torch} needs {' or '.join(elsewhere)}." if elsewhere else "")
        + " Exclude the cell, or choose the backend yourself with the axis `backend: VERSION`"
    )
