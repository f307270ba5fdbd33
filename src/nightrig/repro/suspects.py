"""The differences between a good lock and a bad one, as steps that lead from one to the other."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from msgspec.structs import replace

from nightrig.judge.changes import between
from nightrig.repro import relock
from nightrig.values.lock import Lock
from nightrig.values.result import Change

TreeName = Literal["source", "backend_source"]
TREES: dict[str, TreeName] = {"suite source": "source", "backend source": "backend_source"}


class Suspect(NamedTuple):
    change: Change
    apply: Callable[[Lock], Lock]


def suspects(good: Lock, bad: Lock) -> list[Suspect]:
    """What is added comes first and what is removed last, so that no step lacks a package that it needs."""
    if any(good.settings[axis] != bad.settings[axis] for axis in ("python", "arch")):
        pythons = (f"{lock.settings['python']} on {lock.settings['arch']}" for lock in (good, bad))
        return [Suspect(Change("Python and all of its wheels", *pythons), lambda _: bad)]
    packages = list(_packages(good, bad))
    return [
        *(each for each in packages if not each.change.before),
        *(each for each in packages if each.change.before and each.change.after),
        *_parts(good, bad),
        *(each for each in packages if not each.change.after),
    ]


def moved(lock: Lock, tree: TreeName, commit: str) -> Lock:
    at = replace(getattr(lock, tree), commit=commit)
    return relock.with_source(lock, at) if tree == "source" else relock.with_backend(lock, at)


def _packages(good: Lock, bad: Lock) -> Iterator[Suspect]:
    old, new = relock.tested(good), relock.tested(bad)
    for name in sorted(old | new):
        before, after = old.get(name), new.get(name)
        if before and after and before.sha256 == after.sha256:
            continue
        change = Change(name, before.version if before else "", after.version if after else "")
        if before and after and before.version == after.version:
            change = Change(name, *(f"{w.version} ({w.sha256[:12]})" for w in (before, after)))
        yield Suspect(change, partial(relock.with_package, name=name, wheel=after))


def _parts(good: Lock, bad: Lock) -> Iterator[Suspect]:
    def taking(*fields: str) -> Callable[[Lock], Lock]:
        return lambda lock: replace(lock, image="", **{name: getattr(bad, name) for name in fields})

    def with_build_requirements(lock: Lock) -> Lock:
        kept = (wheel for wheel in lock.wheels if wheel.layer != "build" and not wheel.built)
        return replace(lock, image="", wheels=(*kept, *(w for w in bad.wheels if w.layer == "build")))

    def with_system(lock: Lock) -> Lock:
        lock = taking("base_image", "base_digest", "template", "device", "settings", "axes")(lock)
        return relock.with_backend(lock, lock.backend_source)

    changes = {change.name: change for change in between(good, bad)}
    old, new = ({f"{w.name} {w.version}" for w in lock.wheels if w.layer == "build"} for lock in (good, bad))
    if old != new:
        listed = (", ".join(sorted(each)) for each in (old - new, new - old))
        yield Suspect(Change("build requirements", *listed), with_build_requirements)
    system = [each for name, each in changes.items() if name.startswith(("base image", "device profile"))]
    system += [changes[axis] for axis in good.settings | bad.settings if axis in changes and axis != "torch"]
    if system:
        yield Suspect(system[0] if len(system) == 1 else _joined(system), with_system)
    if change := changes.get("backend source"):
        yield Suspect(change, lambda lock: relock.with_backend(lock, bad.backend_source))
    if change := changes.get("suite source"):
        yield Suspect(change, taking("source", "installs_source"))
    if change := changes.get("suite definition"):
        yield Suspect(change, taking("suite", "installs_source"))


def _joined(changes: list[Change]) -> Change:
    names, before, after = zip(*((each.name, each.before, each.after) for each in changes), strict=True)
    return Change(", ".join(names), ", ".join(before), ", ".join(after))
