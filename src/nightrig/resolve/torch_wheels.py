"""torch with the packages that are compiled against it. They are paired by metadata, since dates differ."""

import datetime
import re
from collections.abc import Mapping

from packaging.requirements import Requirement
from packaging.version import Version

from nightrig.cache.uv import Link
from nightrig.errors import InfrastructureError
from nightrig.resolve.torch_index import TorchIndex
from nightrig.resolve.wheel_metadata import Build, read_build
from nightrig.values.base import Value

SIBLINGS = ("torchvision", "torchaudio")
NAMES = ("torch", *SIBLINGS)
DAYS_BEFORE, DAYS_AFTER = 1, 7
"""How far from torch's date a sibling's nightly is looked for."""

Siblings = Mapping[str, str]
"""Those that a job needs, each with the specifier that its own requirements put on it."""


class TorchWheels(Value, frozen=True):
    builds: tuple[Build, ...] = ()
    """torch first; empty for `torch: none`."""
    index: str = ""
    """PyTorch's index for these wheels, unless they are the default index's."""
    notes: tuple[str, ...] = ()


class Incomplete(InfrastructureError):
    """A place has a torch, but not all that must come with it."""


def is_triton(name: str) -> bool:
    return bool(re.fullmatch(r"(pytorch-)?triton(-rocm|-xpu)?", name))


def day_of(version: Version) -> datetime.date | None:
    digits = str(version.dev)
    try:
        return datetime.date.fromisoformat(digits) if len(digits) == 8 else None
    except ValueError:
        return None


def gather(place: TorchIndex, torch: Link, siblings: Siblings) -> tuple[Build, ...]:
    """torch, its siblings and its triton, all from one place."""
    version = Version(torch.version)
    found = [_sibling(place, Requirement(name + siblings[name]), version) for name in sorted(siblings)]
    build = read_build(place.lookups, torch)
    for name, requirement in build.requirements(place.target).items():
        if is_triton(name):
            fitting = (link for v, link in place.wheels(name).items() if accepts(requirement, v))
            if link := next(fitting, None):
                found.append(read_build(place.lookups, link))
            elif version.is_devrelease and "+" in str(requirement.specifier):
                raise Incomplete(f"{place} lacks {name}{requirement.specifier}, which torch {version} needs")
    return (build, *found)


def accepts(requirement: Requirement, version: Version) -> bool:
    return requirement.specifier.contains(version, prereleases=True)


def _sibling(place: TorchIndex, asked: Requirement, torch: Version) -> Build:
    """One that the job does not accept is better than none: the conflict can then be named."""
    links = _candidates(place, asked.name, torch)
    accepted = [link for link in links if accepts(asked, Version(link.version))]
    build = _fitting(place, accepted, torch) or _fitting(place, links, torch)
    if not build:
        raise Incomplete(f"{place} has no {asked.name} for torch {torch} ({place.target})")
    return build


def _fitting(place: TorchIndex, links: list[Link], torch: Version) -> Build | None:
    """The build that pins this torch; failing that, the first one that allows it."""
    loose = None
    for link in links:
        build = read_build(place.lookups, link)
        wanted = build.requirements(place.target).get("torch", Requirement("torch"))
        pins = [Version(s.version.removesuffix(".*")) for s in wanted.specifier if s.operator == "=="]
        if accepts(wanted, torch):
            if pins:
                return build
            loose = loose or build
        elif pins and pins[0].release < torch.release and not torch.is_devrelease:
            break
    return loose


def _candidates(place: TorchIndex, name: str, torch: Version) -> list[Link]:
    # An index holds one variant. A wheelhouse may mix them, and only the local tag tells them apart.
    links = {
        version: link
        for version, link in place.wheels(name).items()
        if version.is_devrelease == torch.is_devrelease and (place.url or version.local == torch.local)
    }
    night = day_of(torch)
    if not night:
        return list(links.values())
    later = {version: (day - night).days for version in links if (day := day_of(version))}
    near = [version for version, days in later.items() if -DAYS_BEFORE <= days <= DAYS_AFTER]
    older = [version for version, days in later.items() if days < -DAYS_BEFORE]
    return [links[version] for version in (*sorted(near, key=lambda v: abs(later[v] - 0.1)), *older[:1])]
