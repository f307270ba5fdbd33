"""Changes one part of a lock and keeps the rest, and splits the difference of two locks into such steps."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec.structs import replace
from packaging.utils import canonicalize_name
from packaging.version import Version

from nightrig import resolve
from nightrig.cache import Cache
from nightrig.config.jobs import host_arch
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.flow.executor import effective_suite
from nightrig.judge.changes import between
from nightrig.templates import device_for
from nightrig.values.base import Say
from nightrig.values.device import Access
from nightrig.values.host import Host
from nightrig.values.lock import Lock, Tree, Wheel
from nightrig.values.result import Change

TreeField = Literal["source", "backend_source"]
TREE_FIELDS: dict[str, TreeField] = {"suite source": "source", "backend source": "backend_source"}
"""The field of a lock that holds each source tree, by the name that a `Change` gives it."""

_ACCELERATOR_LIBRARY = re.compile(r"(nvidia|cuda|rocm|intel|onemkl|oneccl)-.*")


def with_own_base_image(lock: Lock, host: Host) -> Lock:
    """Returns the lock with this host's `base_images`, unless an engine has already fixed its image."""
    if lock.base_digest or lock.image:
        return lock
    return replace(lock, base_image=host.base_images.get(lock.settings["device"], lock.base_image))


def with_folders(lock: Lock, source: Path | None, backend: Path | None, cache: Cache, say: Say) -> Lock:
    """Returns the lock with checkouts in place of its sources. The lock's patches are not applied to them."""
    notes: list[str] = []
    if source:
        lock = _with_source(lock, cache.add_tree(source, lock.source.only if lock.source else (), notes))
    if backend:
        if not lock.device.backend:
            raise ConfigError(
                f"--backend cannot be used: on {lock.settings['device']}, the job has no backend"
            )
        if backend.suffix == ".whl":
            lock = resolve.with_backend_wheel(lock, backend, cache)
        else:
            lock = resolve.with_build_requirements(lock, backend, cache)
            lock = _with_backend(lock, cache.add_tree(backend, (), notes))
    for note in notes:
        say(note)
    return lock


def with_commit(lock: Lock, field: TreeField, commit: str) -> Lock:
    """Returns the lock with one of its source trees at another commit."""
    return with_tree(lock, field, replace(getattr(lock, field), commit=commit))


def with_tree(lock: Lock, field: TreeField, tree: Tree) -> Lock:
    """Returns the lock with another tree as one of its sources."""
    return _with_source(lock, tree) if field == "source" else _with_backend(lock, tree)


def with_torch_of(lock: Lock, other: Lock, cache: Cache) -> Lock:
    """Returns the lock with the torch wheels of `other`, and what they need. No index has to list them."""
    ours, theirs = _published(lock), _published(other)
    if ours.get("torch") == theirs.get("torch"):
        return lock
    moving = [wheel for name, wheel in theirs.items() if resolve.comes_with_torch(name) and name in ours]
    for wheel in moving:  # The list grows by what the moved wheels need.
        lock = _with_package(lock, wheel.name, wheel)
        for name, requirement in resolve.requirements_of(wheel, lock, cache).items():
            is_met = name in ours and requirement.specifier.contains(ours[name].version, prereleases=True)
            if not is_met and name in theirs and theirs[name] not in moving:
                moving.append(theirs[name])
    if lock.source and other.source and lock.source.url and lock.source.ref == other.source.ref == "torch":
        lock = with_commit(lock, "source", other.source.commit)
    wheels = [wheel for wheel in lock.wheels if not wheel.built]
    if other.backend_source == lock.backend_source:
        wheels += [wheel for wheel in other.wheels if wheel.built]
    return replace(lock, torch=other.torch, torch_commit=other.torch_commit, wheels=tuple(wheels), notes=())


def for_cpu(recorded: Lock, project: Project, cache: Cache, say: Say) -> Lock:
    """Returns the lock for this host's processor. A wheel is replaced only if it does not install here."""
    if recorded.device.type == "cpu" and recorded.settings["arch"] == host_arch():
        return recorded
    profile = project.device("cpu")
    settings = profile.axes | recorded.settings | {"device": "cpu", "arch": host_arch()}
    axes = recorded.axes | {"device": "cpu"}
    if "arch" in axes:
        axes["arch"] = host_arch()
    device = replace(device_for(profile, settings), host=Access())
    lock = replace(
        _with_backend(_without_backend_wheel(recorded), None),
        axes=axes,
        settings=settings,
        device=device,
        template=project.template(device.template),
        base_image=device.base_image,
        base_digest="",
        notes=(),
    )
    lock = _with_cpu_torch(lock, recorded.device.variant, cache, say)
    lock = resolve.with_installable_wheels(lock, cache, say)
    # The suite's `by_device` may install more on the CPU.
    installed = (*effective_suite(recorded).install, *recorded.device.install)
    added = [line for line in (*effective_suite(lock).install, *device.install) if line not in installed]
    if files := [line for line in added if line.startswith(("-", "."))]:
        raise ConfigError(f"on the CPU the suite also installs `{files[0]}`: use `nightrig run --device cpu`")
    return resolve.with_requirements(lock, added, cache, say) if added else lock


def _with_cpu_torch(lock: Lock, old_variant: str, cache: Cache, say: Say) -> Lock:
    """Returns the lock with the CPU build of the same torch, if its own build does not install here."""
    wheels = _published(lock)
    torch_wheels = [wheel for name, wheel in wheels.items() if resolve.comes_with_torch(name)]
    if all(resolve.is_installable(wheel, lock) for wheel in torch_wheels):
        return lock
    for name in wheels:
        if (resolve.comes_with_torch(name) and "triton" in name) or _ACCELERATOR_LIBRARY.fullmatch(name):
            lock = _with_package(lock, name, None)
    to_cpu = partial(re.sub, rf"(?<=/){re.escape(old_variant)}(?=/|$)", lock.device.variant)
    indexes = replace(
        lock.indexes, nightly=to_cpu(lock.indexes.nightly), release=to_cpu(lock.indexes.release)
    )
    version = Version(lock.torch).public
    say(f"looking for torch {version} for {host_arch()}")
    return resolve.with_torch(replace(lock, indexes=indexes), version, cache)


class LockStep(NamedTuple):
    """One difference between a good lock and a bad one, and the function that applies it to a lock."""

    change: Change
    apply: Callable[[Lock], Lock]


def steps_between(good: Lock, bad: Lock) -> list[LockStep]:
    """Returns the steps from one lock to the other. Packages are added first and removed last."""
    if any(good.settings[axis] != bad.settings[axis] for axis in ("python", "arch")):
        before, after = (f"{lock.settings['python']} on {lock.settings['arch']}" for lock in (good, bad))
        return [LockStep(Change("Python and all of its wheels", before, after), lambda _: bad)]
    packages = list(_package_steps(good, bad))
    return [
        *(step for step in packages if not step.change.before),
        *(step for step in packages if step.change.before and step.change.after),
        *_other_steps(good, bad),
        *(step for step in packages if not step.change.after),
    ]


def _package_steps(good: Lock, bad: Lock) -> Iterator[LockStep]:
    old, new = _published(good), _published(bad)
    for name in sorted(old | new):
        before, after = old.get(name), new.get(name)
        change = Change(name, before.version if before else "", after.version if after else "")
        if before and after and before.version == after.version:
            if before.sha256 == after.sha256:
                continue
            change = Change(name, *(f"{wheel.version} ({wheel.sha256[:12]})" for wheel in (before, after)))
        yield LockStep(change, partial(_with_package, name=name, wheel=after))


def _other_steps(good: Lock, bad: Lock) -> Iterator[LockStep]:
    def take(*fields: str) -> Callable[[Lock], Lock]:
        return lambda lock: replace(lock, image="", **{name: getattr(bad, name) for name in fields})

    def take_build_requirements(lock: Lock) -> Lock:
        kept = (wheel for wheel in lock.wheels if wheel.layer != "build" and not wheel.built)
        return replace(lock, image="", wheels=(*kept, *(w for w in bad.wheels if w.layer == "build")))

    def take_system(lock: Lock) -> Lock:
        lock = take("base_image", "base_digest", "template", "device", "settings", "axes")(lock)
        return _with_backend(lock, lock.backend_source)

    old, new = ({f"{w.name} {w.version}" for w in lock.wheels if w.layer == "build"} for lock in (good, bad))
    if old != new:
        change = Change("build requirements", ", ".join(sorted(old - new)), ", ".join(sorted(new - old)))
        yield LockStep(change, take_build_requirements)
    changes = {change.name: change for change in between(good, bad)}
    system = [each for name, each in changes.items() if name.startswith(("base image", "device profile"))]
    system += [changes[axis] for axis in good.settings | bad.settings if axis in changes and axis != "torch"]
    if system:
        columns = zip(*((each.name, each.before, each.after) for each in system), strict=True)
        yield LockStep(Change(*map(", ".join, columns)), take_system)
    for name, apply in (
        ("backend source", partial(_with_backend, tree=bad.backend_source)),
        ("suite source", take("source", "installs_source")),
        ("suite definition", take("suite", "installs_source")),
    ):
        if name in changes:
            yield LockStep(changes[name], apply)


def _published(lock: Lock) -> dict[str, Wheel]:
    """Returns the wheels that tests can import, by name, except those that nightrig built."""
    return {w.name: w for w in lock.wheels if w.layer not in ("tools", "build") and not w.built}


def _with_package(lock: Lock, name: str, wheel: Wheel | None) -> Lock:
    """Returns the lock with `wheel` for this package. None removes the package."""
    old = _published(lock).get(name)
    kept = tuple(each for each in lock.wheels if each is not old)
    return replace(lock, wheels=(*kept, wheel) if wheel else kept, image="")


def _with_source(lock: Lock, tree: Tree) -> Lock:
    return replace(lock, source=tree, image="")


def _with_backend(lock: Lock, tree: Tree | None) -> Lock:
    """Returns a lock whose backend will be built from `tree`, in place of an earlier build or a release."""
    if tree:
        lock = _without_backend_wheel(lock)
    return replace(lock, backend_source=tree, wheels=tuple(w for w in lock.wheels if not w.built), image="")


def _without_backend_wheel(lock: Lock) -> Lock:
    backend = lock.device.backend
    return _with_package(lock, canonicalize_name(backend.package), None) if backend else lock
