"""Changes some wheels of an existing lock and keeps the rest, for `repro` and `bisect`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.version import Version

from nightrig.cache import Cache
from nightrig.cache.uv import FileLink, Unsolvable
from nightrig.concurrency import in_parallel
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.resolve.backend_wheels import given_wheel
from nightrig.resolve.memo import THREADS, Memo
from nightrig.resolve.requirements import PyProject
from nightrig.resolve.solver import NOT_CHOSEN, Solver, SolveRequest
from nightrig.resolve.sources import SourceResolver
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import (
    SIBLINGS,
    TORCH_AND_SIBLINGS,
    TorchIndex,
    TorchWheels,
    accepts,
    comes_with_torch,
)
from nightrig.resolve.torch_versions import NightlyCandidates, PinnedTorch
from nightrig.resolve.wheel_metadata import built_from, lock_file, read_metadata
from nightrig.values.base import Say
from nightrig.values.lock import Layer, Lock, Wheel


def nightlies(lock: Lock, cache: Cache) -> list[str]:
    """Returns the nightlies that the index has for the lock's Python and architecture, oldest first."""
    if not lock.indexes.nightly:
        raise ConfigError("this run took its nightlies from a folder, which its lock does not name")
    index = TorchIndex(Memo(cache), Target.of(lock.settings), lock.indexes.nightly)
    return [link.version for link in reversed(NightlyCandidates(index, {}).links().values())]


def is_installable(wheel: Wheel, lock: Lock) -> bool:
    """Returns whether the wheel can be installed on the lock's Python and architecture."""
    return Target.of(lock.settings).rank(FileLink(wheel.name, wheel.version, wheel.filename, "")) is not None


def requirements_of(wheel: Wheel, lock: Lock, cache: Cache) -> dict[str, Requirement]:
    """Returns what the wheel requires on the lock's Python and architecture, by package name."""
    link = FileLink(wheel.name, wheel.version, wheel.filename, cache.wheel(wheel).as_uri())
    return read_metadata(Memo(cache), link).requirements(Target.of(lock.settings))


def with_torch(lock: Lock, version: str, cache: Cache) -> Lock:
    """Returns the lock with another torch. Raises a NightrigError if that one is missing or unusable.

    Only torch, its siblings, the packages that they strictly need and a source at `ref: torch` change.
    """
    solver, notes = _solver(lock, Memo(cache)), list[str]()
    siblings = {name: "" for name in SIBLINGS if name in lock.packages}
    found = PinnedTorch(solver, lock.device, lock.indexes, version).find(siblings, notes)
    changed = [lock_file(solver.memo, wheel.link, "torch", found.index) for wheel in found.wheels]
    changed += _changed_dependencies(solver, lock, found)
    torch, source = changed[0], lock.source
    if source and source.url and source.ref == "torch":
        source = SourceResolver(solver.memo, Path(), notes).at_torch(source, torch)
    new = {wheel.name: wheel for wheel in changed}
    # A backend that was built from source must be built again, against this torch.
    kept = [wheel for wheel in lock.wheels if not wheel.built]
    wheels = [w if w.layer in ("tools", "build") else new.pop(w.name, w) for w in kept]
    return replace(
        lock,
        torch=torch.version,
        torch_commit=built_from(solver.memo, torch),
        wheels=(*wheels, *new.values()),
        source=source,
        image="",
        notes=(*found.notes, *notes),
    )


def with_installable_wheels(lock: Lock, cache: Cache, say: Say) -> Lock:
    """Replaces each wheel that cannot be installed on the lock's Python and architecture.

    It takes the same version if that exists, or else the newest. A package with neither is left out.
    """
    solver = _solver(lock, Memo(cache, say))

    def replacement(wheel: Wheel) -> list[Wheel]:
        if is_installable(wheel, lock):
            return [wheel]
        for line in (f"{wheel.name}=={wheel.version}", wheel.name):
            with contextlib.suppress(Unsolvable):
                links = solver.solve(SolveRequest((line,), ("--no-deps", "--only-binary=:all:")), line, [])
                return [solver.lock(link, wheel.layer) for link in links]
        say(f"{wheel.name} is left out, because it has no wheel for {solver.target}")
        return []

    found = in_parallel(replacement, lock.wheels, THREADS)
    return replace(lock, wheels=tuple(wheel for wheels in found for wheel in wheels))


def with_requirements(
    lock: Lock, requirements: Sequence[str], cache: Cache, say: Say, layer: Layer = "dependencies"
) -> Lock:
    """Adds the wheels that more requirements need. No wheel of the lock is replaced."""
    solver, names = _solver(lock, Memo(cache, say)), ", ".join(requirements)
    try:
        links = solver.solve(SolveRequest(tuple(requirements), chosen=(), prefer=_versions(lock)), names, [])
    except Unsolvable as error:
        raise ConfigError(f"{names} cannot be added to the job's packages: {error}") from None
    present = {w.name for w in lock.wheels if w.layer == layer} if layer == "build" else set(lock.packages)
    added = (
        solver.lock(link, layer) for link in links if link.url != NOT_CHOSEN and link.name not in present
    )
    return replace(lock, wheels=(*lock.wheels, *added))


def with_build_requirements(lock: Lock, backend: Path, cache: Cache) -> Lock:
    """Adds what is needed to build the backend in that folder, if the lock's backend was a release."""
    if lock.backend_source or not lock.device.backend:
        return lock
    lines = lock.device.backend.build_requires or PyProject(backend, "the backend").build_requires()
    return with_requirements(lock, lines, cache, lambda text: None, "build")


def with_backend_wheel(lock: Lock, path: Path, cache: Cache) -> Lock:
    """Returns the lock with a wheel file as its backend, and with the packages that it requires and lacks."""
    assert lock.device.backend
    solver = _solver(lock, Memo(cache))
    given = given_wheel(solver, lock.device.backend.package, path)
    kept = (wheel for wheel in lock.wheels if wheel.name != given.link.name and not wheel.built)
    lock = replace(lock, wheels=(*kept, solver.lock(given.link, "torch")), backend_source=None, image="")
    missing = [
        str(line) for name, line in given.requirements(solver.target).items() if name not in lock.packages
    ]
    return with_requirements(lock, missing, cache, lambda text: None) if missing else lock


def _solver(lock: Lock, memo: Memo) -> Solver:
    return Solver(memo, Target.of(lock.settings), lock.indexes.default)


def _versions(lock: Lock) -> dict[str, str]:
    return {name: version for name, version in lock.packages.items() if name not in TORCH_AND_SIBLINGS}


def _changed_dependencies(solver: Solver, lock: Lock, torch: TorchWheels) -> list[Wheel]:
    """Returns the packages that must be added, or change their version, for this torch."""
    have = lock.packages | {wheel.link.name: wheel.link.version for wheel in torch.wheels}
    needs = [item for wheel in torch.wheels for item in wheel.requirements(solver.target).items()]
    if all(name in have and accepts(requirement, Version(have[name])) for name, requirement in needs):
        return []
    request = SolveRequest(
        (), chosen=torch.wheels, prefer=_versions(lock), fallback_index=torch.fallback_index()
    )
    try:
        links = solver.solve(request, "torch's dependencies", [])
    except Unsolvable as error:
        raise InfrastructureError(f"torch {torch.wheels[0].version} cannot be installed: {error}") from None
    changed = (link for link in links if have.get(link.name) != link.version)
    return [solver.lock(link, "torch" if comes_with_torch(link.name) else "dependencies") for link in changed]
