"""Chooses the run's nightly: the newest one that has all that every job needs."""

import datetime
from collections.abc import Mapping

from packaging.version import Version

from nightrig.cache.network import OutOfReach
from nightrig.cache.uv import Link
from nightrig.errors import InfrastructureError, NightrigError
from nightrig.resolve.memo import side_by_side
from nightrig.resolve.torch_index import TorchIndex
from nightrig.resolve.torch_wheels import Incomplete, Siblings, TorchWheels, day_of, gather
from nightrig.resolve.wheel_metadata import Build, DamagedWheel

NOTE_AFTER_DAYS = 3


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def _age(night: Version) -> int:
    """Returns the days since that nightly's date, or 0 if its version holds no date."""
    day = day_of(night)
    return (today() - day).days if day else 0


class Nights:
    """The nightlies of one index, as one job can use them. A night is a version without its local tag."""

    def __init__(self, place: TorchIndex, siblings: Siblings) -> None:
        self.place = place
        self._siblings = siblings
        self.passed_over: list[str] = []

    def links(self) -> dict[Version, Link]:
        """Newest first."""
        try:
            wheels = self.place.wheels("torch")
        except OutOfReach as error:
            raise OutOfReach(
                f"no nightly can be had: {error}. Set `indexes.nightly` in matrix.yaml to a mirror, "
                "or name a release with --torch"
            ) from None
        return {Version(version.public): link for version, link in wheels.items() if version.is_devrelease}

    def builds(self, night: Version) -> tuple[Build, ...]:
        """Empty if that night is missing or incomplete."""
        link = self.links().get(night)
        try:
            return gather(self.place, link, self._siblings) if link else ()
        except (Incomplete, DamagedWheel) as error:
            self.passed_over.append(str(error))
            return ()

    def newest(self) -> Version:
        for night in self.links():
            if self.builds(night):
                self._refuse_if_stale(night)
                return night
        if self.passed_over:
            raise InfrastructureError(f"no nightly is complete; for the newest, {self.passed_over[0]}")
        raise InfrastructureError(f"{self.place} has no torch nightly for {self.place.target}")

    def is_recent(self, night: Version) -> bool:
        return _age(night) <= self.place.lookups.cache.host.max_nightly_days

    def _refuse_if_stale(self, night: Version) -> None:
        if self.is_recent(night):
            return
        cause = "PyTorch may no longer build this variant or Python, or a mirror may have stopped updating"
        if self.passed_over:
            cause = f"Newer ones are incomplete: {self.passed_over[0]}"
        raise InfrastructureError(
            f"the newest usable nightly on {self.place} for {self.place.target} is {night}, which is "
            f"{_age(night)} days old. {cause}. To test it all the same, write `nightly-{night.dev}`, "
            "or raise `max_nightly_days` in nightrig.yaml"
        )


def choose(jobs: Mapping[str, Nights]) -> dict[str, TorchWheels | NightrigError]:
    newest = dict(zip(jobs, side_by_side(Nights.newest, list(jobs.values())), strict=True))
    able = {job: night for job, night in newest.items() if isinstance(night, Version)}
    common = _common([jobs[job] for job in able], min(able.values())) if able else None

    def family(job: str) -> TorchWheels:
        nights, own = jobs[job], newest[job]
        if isinstance(own, NightrigError):
            raise own
        notes = []
        if own != next(iter(nights.links())):
            notes.append(f"Newer nightlies than {own} are incomplete: {nights.passed_over[0]}.")
        if common is None:
            notes.append(f"No one nightly suits every job of this run; this job has its own newest, {own}.")
        elif common != own:
            notes.append(
                f"{common} is the newest nightly that suits every job; alone, this one would get {own}."
            )
        night = common or own
        if not day_of(night):
            notes.append(f"The version of the nightly {night} holds no date, so its age is unknown.")
        elif _age(night) > NOTE_AFTER_DAYS:
            notes.append(f"The nightly {night} is {_age(night)} days old.")
        return TorchWheels(nights.builds(night), nights.place.url, tuple(notes))

    return dict(zip(jobs, side_by_side(family, list(jobs)), strict=True))


def _common(jobs: list[Nights], limit: Version) -> Version | None:
    try:
        nights = (night for night in jobs[0].links() if night <= limit and jobs[0].is_recent(night))
        return next((night for night in nights if all(job.builds(night) for job in jobs)), None)
    except InfrastructureError:
        return None  # Each job has already read its own newest night, and can go on with that.
