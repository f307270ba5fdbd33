"""Chooses each job's torch: the newest nightly that suits the whole run, or the version that it names."""

import datetime
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from packaging.specifiers import Specifier
from packaging.version import Version

from nightrig.cache.downloads import DamagedWheel
from nightrig.cache.network import OutOfReach
from nightrig.cache.uv import FileLink, Unsolvable
from nightrig.errors import ConfigError, InfrastructureError, NightrigError
from nightrig.resolve.memo import HOUR, Answer, for_each_job, local_files
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.torch_index import IncompleteTorch, Siblings, TorchIndex, TorchWheels, day_of
from nightrig.resolve.wheel_metadata import WheelMetadata, read_metadata
from nightrig.values.device import Device
from nightrig.values.job import Indexes

NOTE_AFTER_DAYS = 3


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def _age(night: Version) -> int:
    """Returns the days since that nightly's date, or 0 if its version holds no date."""
    day = day_of(night)
    return (today() - day).days if day else 0


class NightlyCandidates:
    """The nightlies of one index that one job could use. A night is a version without its local tag."""

    def __init__(self, index: TorchIndex, siblings: Siblings) -> None:
        self.index = index
        self._siblings = siblings
        self._why_skipped: list[str] = []

    def links(self) -> dict[Version, FileLink]:
        """Returns the torch wheel of each night, newest first."""
        try:
            wheels = self.index.wheels("torch")
        except OutOfReach as error:
            raise OutOfReach(
                f"no nightly is available: {error}. Set `indexes.nightly` in matrix.yaml to a mirror, "
                "or name a release with --torch"
            ) from None
        return {Version(version.public): link for version, link in wheels.items() if version.is_devrelease}

    def wheels(self, night: Version) -> tuple[WheelMetadata, ...]:
        """Returns all that the job needs from that night, or nothing if some of it is missing."""
        link = self.links().get(night)
        try:
            return self.index.complete(link, self._siblings) if link else ()
        except (IncompleteTorch, DamagedWheel) as error:
            self._why_skipped.append(str(error))
            return ()

    def is_recent(self, night: Version) -> bool:
        return _age(night) <= self.index.memo.cache.host.max_nightly_days

    def newest(self) -> Version:
        """Returns the newest complete night. It is an error if there is none, or if it is too old."""
        night = next(filter(self.wheels, self.links()), None)
        if night and self.is_recent(night):
            return night
        if not night and self._why_skipped:
            raise InfrastructureError(f"no nightly is complete; for the newest, {self._why_skipped[0]}")
        if not night:
            raise InfrastructureError(f"{self.index} has no torch nightly for {self.index.target}")
        cause = "PyTorch may no longer build this variant or Python, or a mirror may have stopped updating"
        if self._why_skipped:
            cause = f"Newer ones are incomplete: {self._why_skipped[0]}"
        raise InfrastructureError(
            f"the newest usable nightly on {self.index} for {self.index.target} is {night}, which is "
            f"{_age(night)} days old. {cause}. To test it anyway, write `nightly-{night.dev}`, "
            "or raise `max_nightly_days` in nightrig.yaml"
        )

    def take(self, shared: Version | None) -> TorchWheels:
        """Returns the night that all jobs share, or else this job's newest, with notes on that choice."""
        own, notes = self.newest(), []
        night = shared or own
        if own != max(self.links()):
            notes.append(f"Newer nightlies than {own} are incomplete: {self._why_skipped[0]}.")
        if shared is None:
            notes.append(f"No one nightly suits every job of this run; this job has its own newest, {own}.")
        elif shared != own:
            notes.append(
                f"{night} is the newest nightly that suits every job; alone, this one would get {own}."
            )
        if not day_of(night):
            notes.append(f"The version of the nightly {night} holds no date, so its age is unknown.")
        elif _age(night) > NOTE_AFTER_DAYS:
            notes.append(f"The nightly {night} is {_age(night)} days old.")
        return TorchWheels(self.wheels(night), self.index.url, tuple(notes))


def choose_nightlies(jobs: dict[str, NightlyCandidates]) -> dict[str, TorchWheels | NightrigError]:
    """Returns for each job the newest nightly that is complete for all of them, if there is one."""
    newest = for_each_job(NightlyCandidates.newest, jobs)
    usable = {jobs[job]: night for job, night in newest.items() if isinstance(night, Version)}
    shared = _newest_shared(list(usable), min(usable.values())) if usable else None
    return for_each_job(lambda job: job.take(shared), jobs)


def _newest_shared(jobs: list[NightlyCandidates], limit: Version) -> Version | None:
    try:
        nights = (night for night in jobs[0].links() if night <= limit and jobs[0].is_recent(night))
        return next((night for night in nights if all(job.wheels(night) for job in jobs)), None)
    except InfrastructureError:
        return None  # Each job has already read its own newest night, and can go on with that.


class PinnedTorch:
    """Finds a named torch: in a wheelhouse, then on PyTorch's index, then on the default index."""

    def __init__(self, solver: Solver, device: Device, indexes: Indexes, wanted: str) -> None:
        self._solver = solver
        self._memo = solver.memo
        self._target = solver.target
        self._device = device
        self._wanted = wanted
        self._matches = _version_test(wanted)
        self._is_nightly = wanted.startswith("nightly") or Version(wanted).is_devrelease
        url = indexes.nightly if self._is_nightly else indexes.release
        self._index = TorchIndex(self._memo, self._target, url, fail_fast=not self._is_nightly)
        self._reasons: list[str] = []
        """Why each place that was searched could not give this torch."""

    def find(self, siblings: Siblings, notes: list[str]) -> TorchWheels:
        def look_up(_: bool) -> Answer[TorchWheels]:
            found = self._search(siblings)
            return Answer(found, HOUR if found.notes else None, local_files(w.link for w in found.wheels))

        device = (self._device.variant, self._device.default_index)
        inputs = ["torch", self._wanted, siblings, device, self._index.url, self._solver.inputs()]
        return self._memo.stored(inputs, TorchWheels, look_up, notes)

    def _search(self, siblings: Siblings) -> TorchWheels:
        if wheels := self._in_wheelhouse(siblings):
            return TorchWheels(wheels, self._index.url if wheels[0].version.local else "")
        try:
            return TorchWheels(self._on_index(siblings), self._index.url)
        except OutOfReach as error:
            self._reasons.append(str(error))
        may_fall_back = self._device.default_index and not self._is_nightly
        if may_fall_back and (wheels := self._on_default_index(siblings)):
            note = (
                f"PyTorch's index is out of reach, so torch {wheels[0].version} is the default index's "
                f"{wheels[0].variant(self._target)} build."
            )
            return TorchWheels(wheels, notes=(note,))
        together = f" with {' and '.join(siblings)}, which must come from the same place," if siblings else ""
        key = "nightly" if self._is_nightly else "release"
        reasons = "; ".join(self._reasons)
        raise OutOfReach(
            f"torch {self._wanted}{together} is not available for {self._target}: {reasons}. "
            f"Put the wheels in a wheelhouse, or set `indexes.{key}` in matrix.yaml to a mirror"
        )

    def _in_wheelhouse(self, siblings: Siblings) -> tuple[WheelMetadata, ...]:
        wheelhouse = TorchIndex(self._memo, self._target)
        links = [link for version, link in wheelhouse.wheels("torch").items() if self._matches(version)]
        found = [read_metadata(self._memo, link) for link in links]
        # The profile's own variant is tried first.
        for torch in sorted(found, key=lambda torch: torch.variant(self._target) != self._device.variant):
            if self._suits_device(torch, str(wheelhouse)):
                try:
                    return wheelhouse.complete(torch.link, siblings)
                except IncompleteTorch as error:
                    self._reasons.append(str(error))
        return ()

    def _on_index(self, siblings: Siblings) -> tuple[WheelMetadata, ...]:
        if not self._index.listed("torch"):
            raise OutOfReach(f"{self._index} lists no torch at all")
        wheels = self._index.wheels("torch")
        for version, link in wheels.items():
            if self._matches(version):
                return self._index.complete(link, siblings)
        versions = [version.public for version in wheels]
        problem = f"{self._index} has no torch {self._wanted} for {self._target}"
        if not self._is_nightly:
            raise ConfigError(f"{problem}; it has {', '.join(versions[:12]) or 'none for that platform'}")
        extent = f"{versions[-1]} to {versions[0]}, with gaps" if versions else "none for that platform"
        raise InfrastructureError(f"{problem}; it keeps about 60 nights, and now has {extent}")

    def _on_default_index(self, siblings: Siblings) -> tuple[WheelMetadata, ...]:
        names = ("torch", *siblings)
        lines = (f"torch=={self._wanted}", *(name + specifier for name, specifier in siblings.items()))
        try:
            request = SolveRequest(lines, ("--only-binary", ",".join(names)))
            links = {link.name: link for link in self._solver.on_index(request, wheelhouses=False)}
        except (Unsolvable, OutOfReach) as error:
            if isinstance(error, Unsolvable) and any(siblings.values()):
                # Any version of the siblings will do, so that the conflict can be named later.
                return self._on_default_index(dict.fromkeys(siblings, ""))
            self._reasons.append(f"the default index cannot give it ({error})")
            return ()
        wheels = tuple(read_metadata(self._memo, links[name]) for name in names)
        if len({wheel.version.local for wheel in wheels}) > 1:
            mixed = " and ".join(wheel.link.filename for wheel in wheels)
            self._reasons.append(f"the default index gives {mixed}, which were not built together")
            return ()
        return wheels if self._suits_device(wheels[0], "the default index") else ()

    def _suits_device(self, torch: WheelMetadata, place: str) -> bool:
        variant, allowed = torch.variant(self._target), [self._device.variant]
        if not self._is_nightly:
            allowed += self._device.default_index
        if "+" in self._wanted or any(fnmatchcase(variant, pattern) for pattern in allowed):
            return True
        choices = " or ".join(dict.fromkeys(allowed))
        advice = (
            "" if self._is_nightly else f" (to accept it, add {variant} to the profile's `default_index`)"
        )
        self._reasons.append(f"{place} has a {variant} build, and this device takes {choices}{advice}")
        return False


def _version_test(wanted: str) -> Callable[[Version], bool]:
    """Returns a function that says whether a version is the one that `torch:` names."""
    if night := re.fullmatch(r"nightly-(\d{8})", wanted):
        return lambda version: version.dev == int(night[1])
    try:
        exact = Specifier(f"=={Version(wanted)}")
    except ValueError:
        raise ConfigError(
            f"torch is {wanted!r}: write nightly, nightly-YYYYMMDD, a version or none"
        ) from None
    return lambda version: exact.contains(version, prereleases=True)
