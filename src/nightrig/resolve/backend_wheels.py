"""Finds the wheel of a backend that is not built from source: a release, or a file that the user gave."""

import contextlib
import os
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from nightrig.cache.downloads import DamagedWheel
from nightrig.cache.uv import BLOB, FileLink, Unsolvable
from nightrig.errors import ConfigError
from nightrig.resolve.requirements import parse
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.torch_index import accepts, pinned_versions
from nightrig.resolve.wheel_metadata import WheelMetadata, read_metadata
from nightrig.values.device import Backend
from nightrig.values.job import BY_METADATA, Job

_RELEASES_TO_READ = 20


def backend_wheel(solver: Solver, job: Job, notes: list[str]) -> WheelMetadata | None:
    """Returns the wheel that the matrix or the command line names as the job's backend, if they name one."""
    backend = job.device.backend
    if backend and job.backend_wheel:
        return given_wheel(solver, backend.package, job.root / os.path.expanduser(job.backend_wheel))
    if backend and job.backend_version == BY_METADATA:
        return _release_for(solver, backend, Version(job.settings["torch"]), notes)
    if backend and job.backend_version:
        return _release(solver, f"{backend.package}=={job.backend_version}", notes)
    return None


def given_wheel(solver: Solver, package: str, path: Path) -> WheelMetadata:
    """Checks that a file is a wheel of this package for the job, and stores it as a blob."""
    if not path.is_file():
        raise ConfigError(f"the backend's wheel {path} does not exist")
    try:
        name, version, _, _ = parse_wheel_filename(path.name)
        link = FileLink(name, str(version), path.name, path.absolute().as_uri())
        if name != canonicalize_name(package):
            raise ConfigError(f"{path.name} is a wheel of {name}, and the device's backend is {package}")
        if solver.target.rank(link) is None:
            raise ConfigError(f"{path.name} cannot be installed with {solver.target}, which the job has")
        wheel = read_metadata(solver.memo, link)
    except (InvalidWheelFilename, DamagedWheel) as error:
        raise ConfigError(f"{path.name} is not a usable wheel: {error}") from None
    sha256 = solver.memo.once(("blob", path), lambda: solver.memo.cache.add(path))
    return replace(wheel, link=replace(link, url=BLOB + sha256, sha256=sha256))


def _release_for(
    solver: Solver, backend: Backend, version: Version, notes: list[str]
) -> WheelMetadata | None:
    """Returns the newest release that pins this torch version, or None if the source must be built."""
    limit = ""
    with contextlib.suppress(Unsolvable):
        for _ in range(_RELEASES_TO_READ):
            request = SolveRequest((backend.package + limit,), ("--no-deps", "--only-binary=:all:"))
            (link,) = solver.solve(request, backend.package + limit, notes)
            wheel = read_metadata(solver.memo, link)
            needed = wheel.requirements(solver.target).get("torch", Requirement("torch"))
            pins = pinned_versions(needed)
            if pins and (accepts(needed, version) or Version(pins[0].public) == version):
                notes.append(
                    f"torch {version.public} is newer than the profile's table, so {link.name} "
                    f"{link.version} was chosen: it requires {needed}. Check which toolkit it needs."
                )
                return wheel
            if pins and pins[0].release < version.release:
                break  # The remaining releases are for even older versions of torch.
            limit = f"<{link.version}"
    if (backend.git or backend.path) and backend.source_accepts(version.public):
        return None
    raise ConfigError(
        f"no {backend.package} release for {solver.target} requires torch {version.public}. "
        "Exclude the cell, or choose the backend yourself with the axis `backend: VERSION`"
    )


def _release(solver: Solver, pin: str, notes: list[str]) -> WheelMetadata:
    request = SolveRequest((str(parse(pin, "the backend")),), ("--no-deps", "--only-binary=:all:"))
    try:
        (link,) = solver.solve(request, pin, notes)
    except Unsolvable as error:
        raise ConfigError(f"there is no wheel of the backend {pin} for {solver.target}: {error}") from None
    return read_metadata(solver.memo, link)
