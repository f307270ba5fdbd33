"""Changes one part of a lock and holds the rest fixed."""

import re
from pathlib import Path

from msgspec.structs import replace
from packaging.utils import canonicalize_name
from packaging.version import Version

from nightrig.cache import Cache
from nightrig.cache.uv import Link, Unsolvable
from nightrig.config.jobs import host_arch
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.flow.executor import effective_suite
from nightrig.resolve import pyproject, with_torch
from nightrig.resolve.memo import Memo, side_by_side
from nightrig.resolve.solver import WANTED, Solver, SolveRequest
from nightrig.resolve.target import Target
from nightrig.resolve.torch_wheels import NAMES, accepts, is_triton
from nightrig.resolve.wheel_metadata import locked, read_build
from nightrig.templates import device_for
from nightrig.values.base import Say
from nightrig.values.device import Access
from nightrig.values.lock import Layer, Lock, Tree, Wheel

_ACCELERATOR_LIBRARY = re.compile(r"(nvidia|cuda|rocm|intel|onemkl|oneccl)-.*")


def tested(lock: Lock) -> dict[str, Wheel]:
    """The published packages that tests can import."""
    return {w.name: w for w in lock.wheels if w.layer not in ("tools", "build") and not w.built}


def in_family(name: str) -> bool:
    """Whether the package is published with each night's torch."""
    return name in NAMES or is_triton(name)


def with_package(lock: Lock, name: str, wheel: Wheel | None) -> Lock:
    old = tested(lock).get(name)
    wheels = (*(each for each in lock.wheels if each is not old), *filter(None, [wheel]))
    return replace(lock, wheels=wheels, image="")


def with_source(lock: Lock, tree: Tree | None) -> Lock:
    return replace(lock, source=tree, image="")


def with_backend(lock: Lock, tree: Tree | None) -> Lock:
    """It will be built from that tree, in place of an earlier build or a release."""
    lock = with_package(lock, _backend_name(lock), None) if tree else lock
    return replace(lock, backend_source=tree, wheels=tuple(w for w in lock.wheels if not w.built), image="")


def with_torch_of(lock: Lock, donor: Lock, cache: Cache) -> Lock:
    """As `resolve.with_torch`, but from another lock's wheels, which an index may no longer list."""
    ours, theirs = tested(lock), tested(donor)
    if ours.get("torch") == theirs.get("torch"):
        return lock
    lookups, target = Memo(cache), Target.of(lock.settings)
    moving = [wheel for name, wheel in theirs.items() if in_family(name) and name in ours]
    for wheel in moving:  # It grows by what the moved wheels need.
        lock = with_package(lock, wheel.name, wheel)
        link = Link(wheel.name, wheel.version, wheel.filename, cache.wheel(wheel).as_uri())
        for name, requirement in read_build(lookups, link).requirements(target).items():
            met = name in ours and accepts(requirement, Version(ours[name].version))
            if not met and name in theirs and theirs[name] not in moving:
                moving.append(theirs[name])
    if lock.source and donor.source and lock.source.url and lock.source.ref == donor.source.ref == "torch":
        lock = with_source(lock, replace(lock.source, commit=donor.source.commit))
    built = [w for w in donor.wheels if w.built and donor.backend_source == lock.backend_source]
    wheels = (*(wheel for wheel in lock.wheels if not wheel.built), *built)
    return replace(lock, torch=donor.torch, torch_commit=donor.torch_commit, wheels=wheels, notes=())


def with_folders(lock: Lock, source: Path | None, backend: Path | None, cache: Cache) -> Lock:
    """A checkout is taken as it is, without the lock's patches."""
    if source:
        lock = with_source(lock, cache.add_tree(source, lock.source.only if lock.source else ()))
    if backend:
        if not lock.device.backend:
            raise ConfigError(f"--backend: on {lock.settings['device']}, the job has no backend")
        lock = with_backend(_with_build_requirements(lock, backend, cache), cache.add_tree(backend))
    return lock


def _with_build_requirements(lock: Lock, backend: Path, cache: Cache) -> Lock:
    """A lock whose backend was a release has nothing to build one with."""
    if lock.backend_source or not lock.device.backend:
        return lock
    lines = lock.device.backend.build_requires or pyproject.PyProject(backend, "the backend").build_requires()
    have = {wheel.name for wheel in lock.wheels if wheel.layer == "build"}
    found = _beside(lock, Memo(cache), tuple(lines), "build")
    return replace(lock, wheels=(*lock.wheels, *(wheel for wheel in found if wheel.name not in have)))


def for_cpu(lock: Lock, project: Project, cache: Cache, say: Say) -> Lock:
    """For this host's processor. A wheel is replaced only if it does not install here."""
    if lock.device.type == "cpu" and lock.settings["arch"] == host_arch():
        return lock
    profile, was = project.device("cpu"), lock
    axes = lock.axes | {"device": "cpu"}
    settings = profile.axes | lock.settings | {"device": "cpu", "arch": host_arch()}
    device = replace(device_for(profile, settings), host=Access())
    lock = replace(
        with_backend(with_package(lock, _backend_name(lock), None), None),
        axes=axes | {"arch": settings["arch"]} if "arch" in axes else axes,
        settings=settings,
        device=device,
        template=project.template(device.template),
        base_image=cache.host.base_images.get("cpu") or device.base_image,
        base_digest="",
        notes=(),
    )
    lock = _with_own_torch(lock, was.device.variant, cache, say)
    lookups = Memo(cache, say)
    return _with_cpu_requirements(_with_own_wheels(lock, lookups), was, lookups)


def _backend_name(lock: Lock) -> str:
    return canonicalize_name(lock.device.backend.package) if lock.device.backend else ""


def _fits(wheel: Wheel, lock: Lock) -> bool:
    return Target.of(lock.settings).rank(Link(wheel.name, wheel.version, wheel.filename, "")) is not None


def _with_own_torch(lock: Lock, variant: str, cache: Cache, say: Say) -> Lock:
    """The CPU build of the same version, without the libraries of the accelerator's build."""
    wheels = tested(lock)
    if all(_fits(wheel, lock) for name, wheel in wheels.items() if in_family(name)):
        return lock
    for name in wheels:
        if is_triton(name) or _ACCELERATOR_LIBRARY.fullmatch(name):
            lock = with_package(lock, name, None)
    own = re.compile(rf"(?<=/){re.escape(variant)}(?=/|$)")
    nightly, release = (
        own.sub(lock.device.variant, url) for url in (lock.indexes.nightly, lock.indexes.release)
    )
    version = Version(lock.torch).public
    say(f"looking for torch {version} for {Target.of(lock.settings)}")
    return with_torch(
        replace(lock, indexes=replace(lock.indexes, nightly=nightly, release=release)), version, cache
    )


def _with_own_wheels(lock: Lock, lookups: Memo) -> Lock:
    """The same version where it exists for this host, else the newest; a package with neither is left out."""

    def own(wheel: Wheel) -> list[Wheel]:
        if _fits(wheel, lock):
            return [wheel]
        for requirement in (f"{wheel.name}=={wheel.version}", wheel.name):
            try:
                return _solve(
                    lock,
                    lookups,
                    SolveRequest((requirement,), ("--no-deps", "--only-binary=:all:")),
                    wheel.layer,
                )
            except Unsolvable:
                continue
        return []

    wheels: list[Wheel] = []
    for outcome in side_by_side(own, lock.wheels):
        if not isinstance(outcome, list):
            raise outcome
        wheels += outcome
    return replace(lock, wheels=tuple(wheels))


def _with_cpu_requirements(lock: Lock, was: Lock, lookups: Memo) -> Lock:
    """What the suite's `by_device` installs on the CPU alone."""
    had = (*effective_suite(was).install, *was.device.install)
    lines = tuple(line for line in (*effective_suite(lock).install, *lock.device.install) if line not in had)
    if not lines:
        return lock
    if files := [line for line in lines if line.startswith(("-", "."))]:
        raise ConfigError(f"on the CPU the suite also installs `{files[0]}`: use `nightrig run --device cpu`")
    found = _beside(lock, lookups, lines, "dependencies")
    return replace(lock, wheels=(*lock.wheels, *(w for w in found if w.name not in lock.packages)))


def _beside(lock: Lock, lookups: Memo, lines: tuple[str, ...], layer: Layer) -> list[Wheel]:
    """The wheels for more requirements, in the lock's own versions where it has them."""
    prefer = {name: version for name, version in lock.packages.items() if name not in NAMES}
    try:
        return _solve(lock, lookups, SolveRequest(lines, chosen=(), prefer=prefer), layer)
    except Unsolvable as error:
        raise ConfigError(f"{', '.join(lines)} cannot be added to the job's packages: {error}") from None


def _solve(lock: Lock, lookups: Memo, problem: SolveRequest, layer: Layer) -> list[Wheel]:
    index = lock.indexes.default
    links = Solver(lookups, Target.of(lock.settings), index).solve(
        problem, ", ".join(problem.requirements), []
    )
    return [locked(lookups, link, layer, index) for link in links if link.url != WANTED]
