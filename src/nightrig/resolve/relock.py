"""Moves a lock from one torch to another, with all else held fixed."""

from pathlib import Path

from msgspec.structs import replace
from packaging.version import Version

from nightrig.cache import Cache
from nightrig.cache.urls import is_web
from nightrig.cache.uv import Unsolvable
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.resolve.memo import Memo
from nightrig.resolve.nightly import Nights
from nightrig.resolve.pinned import PinnedTorch
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.sources import Trees
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TorchIndex
from nightrig.resolve.torch_wheels import NAMES, SIBLINGS, TorchWheels, accepts, is_triton
from nightrig.resolve.wheel_metadata import git_version, locked
from nightrig.values.lock import Lock, Wheel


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
