"""Lists the differences between two locks of a job."""

from collections.abc import Mapping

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
