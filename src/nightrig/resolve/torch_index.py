"""Lists torch's wheels on an index or in the wheelhouses, and finds the wheels that belong with each.

torchvision and torchaudio, the siblings, are compiled against one exact torch. They are paired with it
by their metadata, because their dates often differ from its date.
"""

import datetime
import re
from collections.abc import Mapping
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from nightrig.cache.network import OutOfReach
from nightrig.cache.urls import is_web, local_path, scrub
from nightrig.cache.uv import FileLink
from nightrig.errors import InfrastructureError
from nightrig.resolve.memo import Memo
from nightrig.resolve.target import Target
from nightrig.resolve.wheel_metadata import WheelMetadata, read_metadata
from nightrig.values.base import Value
from nightrig.values.job import Indexes

SIBLINGS = ("torchvision", "torchaudio")
TORCH_AND_SIBLINGS = ("torch", *SIBLINGS)
DAYS_BEFORE, DAYS_AFTER = 1, 7
"""How far from torch's date a sibling's nightly is looked for."""
_PYTORCH = Indexes().release.partition("{{")[0]

Siblings = Mapping[str, str]
"""The siblings that a job needs, each with the version specifier that the job's requirements give it."""


class TorchWheels(Value, frozen=True):
    """One torch with the siblings and the triton that belong with it."""

    wheels: tuple[WheelMetadata, ...] = ()
    """torch comes first. It is empty for `torch: none`."""
    index: str = ""
    """PyTorch's index for these wheels. It is empty if they come from the default index."""
    notes: tuple[str, ...] = ()

    def fallback_index(self) -> str:
        """Returns the index to ask for dependencies that no other has. A wheelhouse's torch has none."""
        return self.index if self.wheels and is_web(self.wheels[0].link.url) else ""


class IncompleteTorch(InfrastructureError):
    """An index or a wheelhouse has a torch, but lacks a wheel that must come with it."""


def comes_with_torch(name: str) -> bool:
    """Returns whether the package is published together with each night's torch."""
    return name in TORCH_AND_SIBLINGS or bool(re.fullmatch(r"(pytorch-)?triton(-rocm|-xpu)?", name))


def day_of(version: Version) -> datetime.date | None:
    """Returns the date in a nightly's version, or None if there is none."""
    digits = str(version.dev)
    try:
        return datetime.date.fromisoformat(digits) if len(digits) == 8 else None
    except ValueError:
        return None


def pinned_versions(requirement: Requirement) -> list[Version]:
    """Returns the versions that the requirement names with `==`, without a trailing `.*`."""
    return [
        Version(each.version.removesuffix(".*")) for each in requirement.specifier if each.operator == "=="
    ]


def accepts(requirement: Requirement, version: Version) -> bool:
    return requirement.specifier.contains(version, prereleases=True)


class TorchIndex:
    """A PEP 503 index, as seen for one Python and architecture. With no `url`, it is the wheelhouses."""

    def __init__(self, memo: Memo, target: Target, url: str = "", fail_fast: bool = False) -> None:
        self.memo = memo
        self.target = target
        self.url = memo.cache.network.remember(url).rstrip("/")
        self._fail_fast = fail_fast

    def __str__(self) -> str:
        return self.url or "the wheelhouse"

    def listed(self, name: str) -> list[FileLink]:
        """Returns all wheels of a package, for any platform."""
        if self.url:
            links = self.memo.once(("page", self.url, name), lambda: self._read_page(name))
        else:
            links = self.memo.wheelhouse_files()
        return [link for link in links if link.name == name and link.filename.endswith(".whl")]

    def wheels(self, name: str) -> dict[Version, FileLink]:
        """Returns the best installable wheel of each version, newest first."""

        def choose() -> dict[Version, FileLink]:
            by_version: dict[Version, list[FileLink]] = {}
            for link in self.listed(name):
                by_version.setdefault(Version(link.version), []).append(link)
            newest_first = sorted(by_version, reverse=True)
            return {v: best for v in newest_first if (best := self.target.best(by_version[v]))}

        return self.memo.once(("wheels", self.url, name, self.target), choose)

    def complete(self, link: FileLink, siblings: Siblings) -> tuple[WheelMetadata, ...]:
        """Returns this torch, its siblings and its triton, all from here. Raises IncompleteTorch."""
        version = Version(link.version)
        found = [self.sibling(Requirement(name + siblings[name]), version) for name in sorted(siblings)]
        torch = read_metadata(self.memo, link)
        for name, needed in torch.requirements(self.target).items():
            if not comes_with_torch(name) or name in TORCH_AND_SIBLINGS:
                continue
            if tritons := [wheel for v, wheel in self.wheels(name).items() if accepts(needed, v)]:
                found.append(read_metadata(self.memo, tritons[0]))
            elif version.is_devrelease and "+" in str(needed.specifier):
                raise IncompleteTorch(f"{self} lacks {name}{needed.specifier}, which torch {version} needs")
        return (torch, *found)

    def sibling(self, wanted: Requirement, torch: Version) -> WheelMetadata:
        """Returns a sibling for this torch, if need be one that the job rules out, to name that conflict."""
        links = self._sibling_candidates(wanted.name, torch)
        accepted = [link for link in links if accepts(wanted, Version(link.version))]
        sibling = self._built_for(torch, accepted) or self._built_for(torch, links)
        if not sibling:
            raise IncompleteTorch(f"{self} has no {wanted.name} for torch {torch} ({self.target})")
        return sibling

    def _built_for(self, torch: Version, links: list[FileLink]) -> WheelMetadata | None:
        """Returns the wheel that pins this torch, or else the first one that allows it."""
        allowing = None
        for link in links:
            wheel = read_metadata(self.memo, link)
            needed = wheel.requirements(self.target).get("torch", Requirement("torch"))
            pins = pinned_versions(needed)
            if accepts(needed, torch):
                if pins:
                    return wheel
                allowing = allowing or wheel
            elif pins and pins[0].release < torch.release and not torch.is_devrelease:
                break  # The remaining releases are for even older versions of torch.
        return allowing

    def _sibling_candidates(self, name: str, torch: Version) -> list[FileLink]:
        """Returns the wheels that may have been built for this torch, the most likely first."""
        # An index holds one variant. A wheelhouse may mix them, and only the local tag tells them apart.
        links = {
            version: link
            for version, link in self.wheels(name).items()
            if version.is_devrelease == torch.is_devrelease and (self.url or version.local == torch.local)
        }
        night = day_of(torch)
        if not night:
            return list(links.values())
        days_later = {version: (day - night).days for version in links if (day := day_of(version))}
        near = [version for version, days in days_later.items() if -DAYS_BEFORE <= days <= DAYS_AFTER]
        near.sort(key=lambda version: (abs(days_later[version]), days_later[version] < 0))
        older = [version for version, days in days_later.items() if days < -DAYS_BEFORE]
        return [links[version] for version in (*near, *older[:1])]

    def _read_page(self, name: str) -> list[FileLink]:
        network = self.memo.cache.network
        if network.pip.no_index and network.address(self.url).startswith(_PYTORCH):
            raise OutOfReach(f"pip's no-index setting rules out {self.url}", transient=False)
        self.memo.say(f"Looking for {name} on {self.url}")
        url = self.url if re.match(r"\w+:", self.url) else local_path(self.url).as_uri()
        page = network.page(f"{url}/{name}/", fail_fast=self._fail_fast)
        return parse_page(*page) if page else []


def parse_page(base: str, html: bytes) -> list[FileLink]:
    """Returns the wheels that an index page links to, without the yanked ones."""
    parser = _AnchorParser()
    parser.feed(html.decode(errors="replace"))
    links = []
    for anchor in parser.anchors:
        try:
            url, fragment = urldefrag(scrub(urljoin(base, anchor.get("href") or "")))
            filename = unquote(urlsplit(url).path.rpartition("/")[2])
            name, version, _, _ = parse_wheel_filename(filename)
        except ValueError:
            continue
        # A page from the web must not name this host's files.
        allowed = is_web(url) or (url.startswith("file:") and base.startswith("file:"))
        if allowed and "data-yanked" not in anchor:
            metadata = anchor.get("data-core-metadata", anchor.get("data-dist-info-metadata", "false"))
            hashes = _sha256(fragment), metadata != "false", _sha256(metadata or "")
            links.append(FileLink(name, str(version), filename, url, *hashes))
    return links


def _sha256(text: str) -> str:
    match = re.fullmatch(r"sha256=([0-9a-f]{64})", text)
    return match[1] if match else ""


class _AnchorParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.anchors: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.anchors.append(dict(attrs))
