"""Finds a named torch: in a wheelhouse, then on PyTorch's index, then on the default index."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from packaging.specifiers import InvalidSpecifier, Specifier
from packaging.version import Version

from nightrig.cache.network import OutOfReach
from nightrig.cache.uv import Unsolvable
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.resolve.memo import HOUR, Answer, Memo, local_files
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TorchIndex
from nightrig.resolve.torch_wheels import Incomplete, Siblings, TorchWheels, gather
from nightrig.resolve.wheel_metadata import Build, read_build
from nightrig.values.device import Device
from nightrig.values.job import Indexes


class PinnedTorch:
    def __init__(self, lookups: Memo, target: Target, device: Device, indexes: Indexes, wanted: str) -> None:
        self._lookups = lookups
        self._target = target
        self._device = device
        self._default = indexes.default
        self._wanted = wanted
        self._matches = _matcher(wanted)
        self._is_nightly = wanted.startswith("nightly") or Version(wanted).is_devrelease
        url = indexes.nightly if self._is_nightly else indexes.release
        self._index = TorchIndex(lookups, target, url, fail_fast=not self._is_nightly)

    def find(self, siblings: Siblings, notes: list[str]) -> TorchWheels:
        def ask(_: bool) -> Answer[TorchWheels]:
            family = self._search(siblings)
            return Answer(family, HOUR if family.notes else None, local_files(b.link for b in family.builds))

        device = (self._device.variant, self._device.default_index)
        where = (self._index.url, self._lookups.surroundings(self._default))
        inputs = ["torch", self._wanted, siblings, self._target, device, where]
        return self._lookups.remembered(inputs, TorchWheels, ask, notes)

    def _search(self, siblings: Siblings) -> TorchWheels:
        reasons: list[str] = []
        if builds := self._in_wheelhouse(siblings, reasons):
            return TorchWheels(builds, self._index.url if builds[0].version.local else "")
        try:
            return TorchWheels(self._on_index(siblings), self._index.url)
        except OutOfReach as error:
            reasons.append(str(error))
        may_fall_back = self._device.default_index and not self._is_nightly
        if may_fall_back and (builds := self._on_default_index(siblings, reasons)):
            note = (
                f"PyTorch's index is out of reach, so torch {builds[0].version} is the default index's "
                f"{builds[0].variant(self._target)} build."
            )
            return TorchWheels(builds, notes=(note,))
        together = f" with {' and '.join(siblings)}, which must come from the same place," if siblings else ""
        key = "nightly" if self._is_nightly else "release"
        raise OutOfReach(
            f"torch {self._wanted}{together} cannot be had for {self._target}: {'; '.join(reasons)}. "
            f"Put the wheels in a wheelhouse, or set `indexes.{key}` in matrix.yaml to a mirror"
        )

    def _in_wheelhouse(self, siblings: Siblings, reasons: list[str]) -> tuple[Build, ...]:
        place = TorchIndex(self._lookups, self._target)
        builds = [read_build(self._lookups, x) for v, x in place.wheels("torch").items() if self._matches(v)]
        for build in sorted(builds, key=lambda build: build.variant(self._target) != self._device.variant):
            if self._suits(build, str(place), reasons):
                try:
                    return gather(place, build.link, siblings)
                except Incomplete as error:
                    reasons.append(str(error))
        return ()

    def _on_index(self, siblings: Siblings) -> tuple[Build, ...]:
        if not self._index.listed("torch"):
            raise OutOfReach(f"{self._index} lists no torch at all")
        wheels = self._index.wheels("torch")
        for version, link in wheels.items():
            if self._matches(version):
                return gather(self._index, link, siblings)
        versions = [version.public for version in wheels]
        problem = f"{self._index} has no torch {self._wanted} for {self._target}"
        if not self._is_nightly:
            raise ConfigError(f"{problem}; it has {', '.join(versions[:12]) or 'none for them'}")
        extent = f"{versions[-1]} to {versions[0]}, with gaps" if versions else "none for them"
        raise InfrastructureError(f"{problem}; it keeps about 60 nights, and now has {extent}")

    def _on_default_index(self, siblings: Siblings, reasons: list[str]) -> tuple[Build, ...]:
        names = ("torch", *siblings)
        problem = SolveRequest(
            (f"torch=={self._wanted}", *map("".join, siblings.items())), ("--only-binary", ",".join(names))
        )
        try:
            links = Solver(self._lookups, self._target, self._default).on_index(problem, wheelhouses=False)
        except (Unsolvable, OutOfReach) as error:
            if isinstance(error, Unsolvable) and any(siblings.values()):
                return self._on_default_index(dict.fromkeys(siblings, ""), reasons)
            reasons.append(f"the default index cannot give it ({error})")
            return ()
        by_name = {link.name: link for link in links}
        builds = tuple(read_build(self._lookups, by_name[name]) for name in names)
        if len({build.version.local for build in builds}) > 1:
            mixed = " and ".join(build.link.filename for build in builds)
            reasons.append(f"the default index gives {mixed}, which were not built together")
            return ()
        return builds if self._suits(builds[0], "the default index", reasons) else ()

    def _suits(self, torch: Build, place: str, reasons: list[str]) -> bool:
        variant = torch.variant(self._target)
        allowed = (self._device.variant, *(() if self._is_nightly else self._device.default_index))
        if "+" in self._wanted or any(fnmatchcase(variant, pattern) for pattern in allowed):
            return True
        reasons.append(
            f"{place} has a {variant} build, and this device takes {' or '.join(dict.fromkeys(allowed))}"
        )
        return False


def _matcher(wanted: str) -> Callable[[Version], bool]:
    if night := re.fullmatch(r"nightly-(\d{8})", wanted):
        return lambda version: version.dev == int(night[1])
    try:
        exact = Specifier(f"=={Version(wanted)}")
    except (InvalidSpecifier, ValueError):
        raise ConfigError(
            f"torch is {wanted!r}: write nightly, nightly-YYYYMMDD, a version or none"
        ) from None
    return lambda version: exact.contains(version, prereleases=True)
