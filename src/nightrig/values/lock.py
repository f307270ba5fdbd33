"""Defines the lock: all that is needed to run a job again exactly. It holds no host's path and no secret."""

from typing import Literal

import msgspec

from nightrig.values.base import FORMAT, Value, digest
from nightrig.values.device import Device
from nightrig.values.job import Axes, Indexes
from nightrig.values.suite import Suite

Layer = Literal["dependencies", "torch", "suite", "tools", "build"]
"""`tools` (stack readers) and `build` (the backend's build requirements) stay out of the tested packages."""

HOST_FIELDS = frozenset({"format", "indexes", "base_digest", "image", "notes"})
"""The fields of a lock that may differ between two hosts that test the same thing."""


class Wheel(Value, frozen=True):
    """Names one package file by its hash."""

    name: str
    version: str
    filename: str
    sha256: str
    layer: Layer
    url: str = ""
    """Without credentials. Empty for a wheel from a wheelhouse, or one that nightrig built."""
    built: bool = False
    index: str = ""
    """Where to look for a wheel that has no `url`. Empty is the host's default index."""
    commit: str = ""
    """Of a git requirement. The file is then an archive of that commit, and travels with the run."""
    given: bool = False
    """Whether the user gave this file as the backend. It is on no index, and travels with the run."""


class Tree(Value, frozen=True):
    """Names a source tree before its patches. A tree without `url` is a blob that is stored with the run."""

    kind: Literal["git", "pypi", "path"]
    url: str = ""
    ref: str = ""
    commit: str = ""
    version: str = ""
    sha256: str = ""
    """Of the archive, for `pypi` and `path`."""
    only: tuple[str, ...] = ()
    patches: tuple[str, ...] = ()
    """Blob hashes, in order."""
    submodules: bool = False
    skip_submodules: tuple[str, ...] = ()


class Lock(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    job: str
    axes: Axes
    settings: Axes
    """`axes` over the profile's defaults; always has `python` and `arch`."""
    suite: Suite
    """The suite before templates and `by_device` are applied, so that it can also be run on the CPU."""
    device: Device
    """Filled in, with an empty `host`."""
    indexes: Indexes = Indexes()
    template: str = ""
    torch: str = ""
    """The exact version; empty for `torch: none`."""
    torch_commit: str = ""
    wheels: tuple[Wheel, ...] = ()
    source: Tree | None = None
    installs_source: bool = False
    """Whether the source is itself a package to install. Its dependencies are among `wheels`."""
    backend_source: Tree | None = None
    base_image: str = ""
    base_digest: str = ""
    """A registry digest, or the image's id. Empty until an engine has seen the image."""
    image: str = ""
    """`repository@digest`, once the job's image is in a registry."""
    baseline: str = ""
    """The blob hash of the baseline file as it then was."""
    seed: int = 0
    notes: tuple[str, ...] = ()
    """What a reader of the results should know, such as a release taken from the default index."""

    @property
    def packages(self) -> dict[str, str]:
        """Maps each package that the tests can import to its version."""
        return {w.name: w.version for w in self.wheels if w.layer not in ("tools", "build")}

    @property
    def blobs(self) -> tuple[str, ...]:
        """Lists the hashes of files that exist nowhere else, and so are kept in the run's `blobs/` folder."""
        trees = [tree for tree in (self.source, self.backend_source) if tree]
        own = [tree.sha256 for tree in trees if not tree.url]
        patches = [patch for tree in trees for patch in tree.patches]
        archives = [wheel.sha256 for wheel in self.wheels if wheel.commit or wheel.given]
        return tuple(blob for blob in (*own, *patches, *archives, self.baseline) if blob)

    def fingerprint(self) -> str:
        """Returns a hash that is equal for two locks only if they test the same thing.

        It covers every field but `HOST_FIELDS`, so a field that is added later counts too. A wheel counts
        by its content, wherever it came from. Wheels that a host builds, and its stack readers, do not count.
        """
        fields = {name: value for name, value in _set_fields(self).items() if name not in HOST_FIELDS}
        tested = (wheel for wheel in self.wheels if not wheel.built and wheel.layer != "tools")
        fields["wheels"] = sorted(wheel.sha256 for wheel in tested)
        return digest(fields)


def _set_fields(value: Value) -> dict[str, object]:
    """Returns the fields that differ from their defaults. A new field then changes no old fingerprint."""
    found: dict[str, object] = {}
    for field in msgspec.structs.fields(value):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if (item := getattr(value, field.name)) != default:
            found[field.name] = _plain(item)
    return found


def _plain(item: object) -> object:
    if isinstance(item, Value):
        return _set_fields(item)
    if isinstance(item, dict):
        return {key: _plain(each) for key, each in item.items()}
    return list(map(_plain, item)) if isinstance(item, tuple) else item
