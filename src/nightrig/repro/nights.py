"""The torch versions that a job can be moved to: those on the index, and those of its recorded nights."""

import re
from collections.abc import Sequence

from packaging.version import InvalidVersion, Version

from nightrig.cache import Cache
from nightrig.errors import NightrigError
from nightrig.repro import relock
from nightrig.resolve import nightlies, with_torch
from nightrig.resolve.torch_wheels import day_of
from nightrig.values.base import Say
from nightrig.values.lock import Lock

PYTORCH = "https://github.com/pytorch/pytorch"


def torch_named(text: str) -> str:
    """`nightly-YYYYMMDD` or a version; empty if the text is neither, such as a run."""
    if day := re.fullmatch(r"(?:nightly-)?(20\d\d)-?(\d\d)-?(\d\d)", text):
        return f"nightly-{''.join(day.groups())}"
    try:
        return str(Version(text)) if "." in text else ""
    except InvalidVersion:
        return ""


class Nights:
    def __init__(self, recorded: Sequence[Lock], cache: Cache, say: Say) -> None:
        self._recorded = {lock.torch: lock for lock in recorded if lock.torch}
        self._cache = cache
        self._say = say

    def moved(self, lock: Lock, torch: str) -> Lock:
        """A recorded night needs no index: its wheels may be in the cache, or kept in the store."""
        for version, donor in self._recorded.items():
            if _is(version, torch) and _same_target(donor, lock):
                return relock.with_torch_of(lock, donor, self._cache)
        return with_torch(lock, torch, self._cache)

    def between(self, good: Lock, bad: Lock) -> list[str]:
        """Oldest first, without the two ends."""
        try:
            listed = nightlies(bad, self._cache)
        except NightrigError as error:
            self._say(f"only recorded nights can be probed: {error}")
            listed = []
        kept = [version for version, lock in self._recorded.items() if _same_target(lock, bad)]
        low, high = _night(good.torch), _night(bad.torch)
        nights = {_night(version): version for version in (*listed, *kept)}
        return [nights[night] for night in sorted(nights) if low < night < high and night.is_devrelease]


def is_older(good: str, bad: str) -> bool:
    return _night(good) < _night(bad)


def compare_link(good: Lock, bad: Lock) -> str:
    commits = good.torch_commit, bad.torch_commit
    return f"{PYTORCH}/compare/{'...'.join(commits)}" if all(commits) else ""


def remarks(good: Lock, bad: Lock, untested: int) -> list[str]:
    first, last = day_of(Version(good.torch)), day_of(Version(bad.torch))
    if not (first and last):
        return []
    notes = []
    if (missing := (last - first).days - 1 - untested) > 0:
        days = "1 day" if missing == 1 else f"{missing} days"
        notes.append(f"Neither the index nor history has a nightly for {days} between the two.")
    if compare_link(good, bad):
        notes.append(
            "Both commits are on PyTorch's nightly branch; the subject of each names its commit of main."
        )
    return notes


def _night(version: str) -> Version:
    return Version(Version(version).public)


def _is(version: str, wanted: str) -> bool:
    if wanted.startswith("nightly-"):
        return str(Version(version).dev) == wanted.removeprefix("nightly-")
    return wanted in (version, Version(version).public)


def _same_target(one: Lock, other: Lock) -> bool:
    alike = all(one.settings[axis] == other.settings[axis] for axis in ("python", "arch"))
    return alike and one.device.variant == other.device.variant
