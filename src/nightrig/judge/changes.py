"""Lists the differences between two locks of a job."""

from collections.abc import Iterator, Mapping

import msgspec

from nightrig.values.base import digest
from nightrig.values.lock import Lock, Tree
from nightrig.values.result import Change


def between(before: Lock, after: Lock) -> tuple[Change, ...]:
    """Returns the changes, with the likeliest causes of a failure first. An empty side means "absent"."""
    return (
        *differences(_parts(before), _parts(after)),
        *differences(_packages(before), _packages(after)),
        *_republished(before, after),
    )


def in_detail(before: Lock, after: Lock) -> Iterator[Change]:
    """Yields the same changes, but the changed keys of a suite or a device profile in place of two hashes."""
    for change in between(before, after):
        if change.name == "suite definition":
            yield from differences(_keys("suite ", before.suite), _keys("suite ", after.suite))
        elif change.name == "device profile":
            yield from differences(_keys("device ", before.device), _keys("device ", after.device))
            if before.template != after.template:
                yield Change("Dockerfile template", digest(before.template)[:12], digest(after.template)[:12])
        else:
            yield change


def _keys(name: str, value: object) -> dict[str, str]:
    """Returns the value of each YAML key as text, under a name such as `suite timeout.test`."""
    if isinstance(value, msgspec.Struct):
        value = {key: item for key, item in msgspec.structs.asdict(value).items() if key != "description"}
    if not isinstance(value, dict):
        text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        return {name.removesuffix("."): text}
    return {
        key: text for inner, item in value.items() for key, text in _keys(f"{name}{inner}.", item).items()
    }


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[Change]:
    names = dict.fromkeys([*new, *old])
    changes = [Change(name, old.get(name, ""), new.get(name, "")) for name in names]
    return [change for change in changes if change.before != change.after]


def _parts(lock: Lock) -> dict[str, str]:
    axes = {name: value for name, value in lock.settings.items() if name not in ("torch", "driver")}
    return {
        "torch": lock.torch,
        "backend source": _revision(lock.backend_source),
        "suite source": _revision(lock.source),
        **axes,
        "base image": lock.base_image,
        "base image digest": lock.base_digest.rpartition(":")[2][:12],
        "suite definition": digest(msgspec.structs.replace(lock.suite, description=""))[:12],
        "device profile": digest((msgspec.structs.replace(lock.device, description=""), lock.template))[:12],
        "baseline": lock.baseline[:12],
    }


def _packages(lock: Lock) -> dict[str, str]:
    return {name: version for name, version in sorted(lock.packages.items()) if name != "torch"}


def _republished(before: Lock, after: Lock) -> list[Change]:
    """Returns the published wheels whose content changed while their name stayed the same."""
    old = {wheel.filename: wheel.sha256 for wheel in before.wheels}
    return [
        Change(wheel.filename, old[wheel.filename][:12], wheel.sha256[:12])
        for wheel in after.wheels
        if not wheel.built and old.get(wheel.filename, wheel.sha256) != wheel.sha256
    ]


def _revision(tree: Tree | None) -> str:
    if tree is None:
        return ""
    revision = tree.commit[:12] or tree.version or tree.sha256[:12]
    return f"{revision} + patches {digest(tree.patches)[:8]}" if tree.patches else revision
