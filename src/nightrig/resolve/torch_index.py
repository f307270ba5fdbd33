"""Lists the wheels of a package on a PEP 503 index, or in the wheelhouses."""

import os
import re
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from nightrig.cache.network import OutOfReach
from nightrig.cache.urls import is_web, local_path, scrub
from nightrig.cache.uv import Link
from nightrig.resolve.memo import Memo
from nightrig.resolve.target import Target
from nightrig.values.job import Indexes

_PYTORCH = Indexes().release.partition("{{")[0]


class TorchIndex:
    """Somewhere that torch and its siblings can come from, as one job sees it."""

    def __init__(self, lookups: Memo, target: Target, url: str = "", fail_fast: bool = False) -> None:
        """With no `url`, it is the wheelhouses."""
        self.lookups = lookups
        self.target = target
        self.url = lookups.cache.network.remember(url).rstrip("/")
        self._fail_fast = fail_fast

    def __str__(self) -> str:
        return self.url or "the wheelhouse"

    def wheels(self, name: str) -> dict[Version, Link]:
        """The best wheel of each version that the target can install, newest first."""

        def choose() -> dict[Version, Link]:
            versions: dict[Version, list[Link]] = {}
            for link in self.listed(name):
                versions.setdefault(Version(link.version), []).append(link)
            return {
                v: best for v in sorted(versions, reverse=True) if (best := self.target.best(versions[v]))
            }

        return self.lookups.once(("wheels", self.url, name, self.target), choose)

    def listed(self, name: str) -> list[Link]:
        read = self._page if self.url else self._folders
        return self.lookups.once(
            ("listed", self.url, name), lambda: [x for x in read(name) if x.name == name]
        )

    def _folders(self, name: str) -> list[Link]:
        start = name.partition("-")[0]
        folders = self.lookups.cache.wheels.wheelhouses()
        paths = (
            f / file for f in folders for file in sorted(os.listdir(f)) if file.lower().startswith(start)
        )
        return [link for path in paths if path.is_file() and (link := _link(path.as_uri()))]

    def _page(self, name: str) -> list[Link]:
        network = self.lookups.cache.network
        if network.pip.no_index and network.address(self.url).startswith(_PYTORCH):
            raise OutOfReach(f"pip's no-index setting rules out {self.url}", transient=False)
        self.lookups.say(f"Looking for {name} on {self.url}")
        local = "" if re.match(r"\w+:", self.url) else local_path(self.url).as_uri()
        page = network.page(f"{local or self.url}/{name}/", fail_fast=self._fail_fast)
        return parse_page(*page) if page else []


def parse_page(base: str, html: bytes) -> list[Link]:
    anchors = _Anchors()
    anchors.feed(html.decode(errors="replace"))
    links = []
    for anchor in anchors.found:
        offered = anchor.get("data-core-metadata", anchor.get("data-dist-info-metadata", "false"))
        try:
            url = urljoin(base, anchor.get("href") or "")
        except ValueError:
            continue
        reachable = is_web(url) or (url.startswith("file:") and base.startswith("file:"))
        if reachable and "data-yanked" not in anchor and (link := _link(url, offered or "true")):
            links.append(link)
    return links


def _link(address: str, metadata: str = "false") -> Link | None:
    url, fragment = urldefrag(scrub(address))
    filename = unquote(urlsplit(url).path.rpartition("/")[2])
    try:
        name, version, _, _ = parse_wheel_filename(filename)
    except (InvalidWheelFilename, InvalidVersion):
        return None
    return Link(name, str(version), filename, url, _hash(fragment), metadata != "false", _hash(metadata))


def _hash(text: str) -> str:
    match = re.fullmatch(r"sha256=([0-9a-f]{64})", text)
    return match[1] if match else ""


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[dict[str, str | None]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a":
            self.found.append(dict(attrs))
