"""Changes some wheels of an existing lock and keeps the rest, for `repro` and `bisect`."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.version import Version

from nightrig.cache import Cache
from nightrig.cache.urls import is_web
from nightrig.cache.uv import Link, Unsolvable
from nightrig.concurrency import in_parallel
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.resolve.memo import THREADS, Memo
from nightrig.resolve.nightly import Nights
from nightrig.resolve.pinned import PinnedTorch
from nightrig.resolve.pyproject import PyProject
from nightrig.resolve.solver import WANTED, Solver, SolveRequest
from nightrig.resolve.sources import Trees
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TorchIndex
from nightrig.resolve.torch_wheels import NAMES, SIBLINGS, TorchWheels, accepts, is_triton
from nightrig.resolve.wheel_metadata import git_version, locked, read_build
from nightrig.values.base import Say
from nightrig.values.lock import Layer, Lock, Wheel


def nightlies(lock: Lock, cache: Cache) -> list[str]:
    """The nightlies that the index has for the lock's Python and architecture, oldest first."""
    if not lock.indexes.nightly:
        raise ConfigError("this run took its nightlies from a folder, which its lock does not name")
    place = TorchIndex(Memo(cache), Target.of(lock.settings), lock.indexes.nightly)
    return [link.version for link in reversed(Nights(place, {}).links().values())]


def with_torch(lock: Lock, version: str, cache: Cache) -> Lock:
    """Only torch, its siblings and what they strictly need differ; so does a source at `ref: torch`.

    Raises a NightrigError if that torch is missing or unusable.
    """
    lookups, target, notes = Memo(cache), Target.of(lock.settings), list[str]()
    siblings = {name: "" for name in SIBLINGS if name in lock.packages}
    family = PinnedTorch(lookups, target, lock.device, lock.indexes, version).find(siblings, notes)
    changed = [locked(lookups, build.link, "torch", family.index) for build in family.builds]
    changed += _dependencies(lookups, target, lock, family)
    torch, source = changed[0], lock.source
    if source and source.url and source.ref == "torch":
        source = Trees(lookups, Path(), notes).at_torch(source, torch)
    new = {wheel.name: wheel for wheel in changed}
    # A backend that was built from source must be built again, against this torch.
    kept = [wheel for wheel in lock.wheels if not wheel.built]
    wheels = [w if w.layer in ("tools", "build") else new.pop(w.name, w) for w in kept]
    return replace(
        lock,
        torch=torch.version,
        torch_commit=git_version(lookups, torch),
        wheels=(*wheels, *new.values()),
        source=source,
        image="",
        notes=(*family.notes, *notes),
    )


def comes_with_torch(name: str) -> bool:
    """Returns whether the package is published together with each night's torch."""
    return name in NAMES or is_triton(name)


def is_installable(wheel: Wheel, lock: Lock) -> bool:
    """Returns whether the wheel can be installed on the lock's Python and architecture."""
    return Target.of(lock.settings).rank(Link(wheel.name, wheel.version, wheel.filename, "")) is not None


def requirements_of(wheel: Wheel, lock: Lock, cache: Cache) -> dict[str, Requirement]:
    """Returns what the wheel requires on the lock's Python and architecture, by package name."""
    link = Link(wheel.name, wheel.version, wheel.filename, cache.wheel(wheel).as_uri())
    return read_build(Memo(cache), link).requirements(Target.of(lock.settings))


def with_installable_wheels(lock: Lock, cache: Cache, say: Say) -> Lock:
    """Replaces each wheel that cannot be installed on the lock's Python and architecture.

    It takes the same version if that exists, or else the newest. A package with neither is left out.
    """
    lookups = Memo(cache, say)

    def replacement(wheel: Wheel) -> list[Wheel]:
        if is_installable(wheel, lock):
            return [wheel]
        for requirement in (f"{wheel.name}=={wheel.version}", wheel.name):
            request = SolveRequest((requirement,), ("--no-deps", "--only-binary=:all:"))
            try:
                return _solve(lock, lookups, request, wheel.layer)
            except Unsolvable:
                continue
        say(f"{wheel.name} is left out, because it has no wheel for {Target.of(lock.settings)}")
        return []

    found = in_parallel(replacement, lock.wheels, THREADS)
    return replace(lock, wheels=tuple(wheel for wheels in found for wheel in wheels))


def with_requirements(
    lock: Lock, requirements: Sequence[str], cache: Cache, say: Say, layer: Layer = "dependencies"
) -> Lock:
    """Adds the wheels that more requirements need. No wheel of the lock is replaced."""
    prefer = {name: version for name, version in lock.packages.items() if name not in NAMES}
    request = SolveRequest(tuple(requirements), chosen=(), prefer=prefer)
    try:
        found = _solve(lock, Memo(cache, say), request, layer)
    except Unsolvable as error:
        names = ", ".join(requirements)
        raise ConfigError(f"{names} cannot be added to the job's packages: {error}") from None
    present = {w.name for w in lock.wheels if w.layer == layer} if layer == "build" else set(lock.packages)
    return replace(lock, wheels=(*lock.wheels, *(wheel for wheel in found if wheel.name not in present)))


def with_build_requirements(lock: Lock, backend: Path, cache: Cache) -> Lock:
    """Adds what is needed to build the backend in that folder, if the lock's backend was a release."""
    if lock.backend_source or not lock.device.backend:
        return lock
    lines = lock.device.backend.build_requires or PyProject(backend, "the backend").build_requires()
    return with_requirements(lock, lines, cache, lambda text: None, "build")


def _solve(lock: Lock, lookups: Memo, request: SolveRequest, layer: Layer) -> list[Wheel]:
    solver = Solver(lookups, Target.of(lock.settings), lock.indexes.default)
    links = solver.solve(request, ", ".join(request.requirements), [])
    return [locked(lookups, link, layer, lock.indexes.default) for link in links if link.url != WANTED]


def _dependencies(lookups: Memo, target: Target, lock: Lock, family: TorchWheels) -> list[Wheel]:
    """The packages that must be added or moved for this family."""
    have = lock.packages | {build.link.name: build.link.version for build in family.builds}
    needs = [(name, r) for build in family.builds for name, r in build.requirements(target).items()]
    if all(name in have and accepts(requirement, Version(have[name])) for name, requirement in needs):
        return []
    from_index = is_web(family.builds[0].link.url)
    prefer = {name: version for name, version in lock.packages.items() if name not in NAMES}
    problem = SolveRequest(
        (), chosen=family.builds, prefer=prefer, last_resort=family.index if from_index else ""
    )
    try:
        links = Solver(lookups, target, lock.indexes.default).solve(problem, "torch's dependencies", [])
    except Unsolvable as error:
        raise InfrastructureError(f"torch {family.builds[0].version} cannot be installed: {error}") from None
    return [
        locked(lookups, link, "torch" if is_triton(link.name) else "dependencies", lock.indexes.default)
        for link in links
        if have.get(link.name) != link.version
    ]
