"""Has uv solve requirements around a torch that is already chosen.

uv sees each chosen wheel as a local one that holds only its metadata. It can then neither replace one
nor take another from a different index, and it downloads none of them.
"""

import contextlib
import re
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from packaging.version import Version

from nightrig.cache.network import OutOfReach, patiently
from nightrig.cache.urls import is_web, local_path
from nightrig.cache.uv import Link, Sources, Unsolvable
from nightrig.errors import ConfigError
from nightrig.resolve.memo import HOUR, Answer, Memo, local_files
from nightrig.resolve.target import Target
from nightrig.resolve.torch_wheels import NAMES, is_triton
from nightrig.resolve.wheel_metadata import Build
from nightrig.values.base import Value
from nightrig.values.lock import Tree

WANTED = "wanted:"
"""The URL of a solution's link to torch or a sibling that something requires, and that was not chosen."""
ARCHIVE = "blob:"
"""Begins the URL of a solution's link to the archive of a git requirement."""


class SolveRequest(Value, frozen=True):
    requirements: tuple[str, ...]
    options: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    chosen: tuple[Build, ...] | None = None
    """If it is not None, torch and its siblings come from here alone."""
    freed: tuple[str, ...] = ()
    """Chosen packages on which every requirement is void."""
    provided: tuple[str, ...] = ()
    """Packages that are installed some other way, and so are left out."""
    source: Tree | None = None
    """A project whose requirements only its build backend can tell."""
    extras: str = ""
    """Of `source`, as `[a,b]`."""
    archives: tuple[tuple[str, str], ...] = ()
    """The blob hash and the extras of each git requirement."""
    prefer: dict[str, str] = {}
    last_resort: str = ""
    """An index for what no other has: PyTorch's alone serves some dependencies of its builds."""


class Solver:
    def __init__(self, lookups: Memo, target: Target, default_index: str) -> None:
        self._lookups = lookups
        self._cache = lookups.cache
        self._target = target
        self._default = self._cache.network.remember(default_index)

    def solve(
        self, problem: SolveRequest, what: str, notes: list[str], life: float = HOUR
    ) -> tuple[Link, ...]:
        """One file for each package. Wheelhouses that hold everything are used without any index."""

        def ask(has_old_answer: bool) -> Answer[tuple[Link, ...]]:
            self._lookups.say(f"Resolving {what}")
            links = self.afresh(problem, fail_fast=has_old_answer)
            return Answer(
                links, None if self._is_settled(problem, links) else life, local_files(_files(links))
            )

        inputs = ["solve", problem, self._target, self._lookups.surroundings(self._default)]
        links = self._lookups.remembered(inputs, tuple[Link, ...], ask, notes)
        notes += filter(None, map(self._replacement_note, _files(links)))
        return links

    def _stock(self) -> list[Link]:
        """Returns the wheels and sdists of the wheelhouses."""
        return self._lookups.once("wheelhouse files", self._cache.wheels.wheelhouse_files)

    def _replacement_note(self, link: Link) -> str:
        """Returns a note if the file comes from an index although a wheelhouse has that package."""
        own = [file for file in self._stock() if file.name == link.name]
        if link.name in NAMES or is_triton(link.name):
            # A wheelhouse commonly holds one torch, while the matrix names several.
            own = [file for file in own if Version(file.version).public == Version(link.version).public]
        if not own or self._in_wheelhouse(link):
            return ""
        return (
            f"{link.name} {link.version} comes from an index, although a wheelhouse has "
            f"{', '.join(file.filename for file in own[:3])}, which does not suit this job. "
            "Check that the index's package is the one that you mean."
        )

    def _in_wheelhouse(self, link: Link) -> bool:
        return (
            link.url.startswith("file:") and local_path(link.url).parent in self._cache.wheels.wheelhouses()
        )

    def afresh(self, problem: SolveRequest, fail_fast: bool) -> tuple[Link, ...]:
        if self._cache.wheels.wheelhouses():
            with contextlib.suppress(Unsolvable, OutOfReach):
                return self.offline(problem)
        try:
            return self.on_index(problem, fail_fast=fail_fast)
        except OutOfReach as error:
            try:
                return self.offline(problem, indexes=True)
            except (Unsolvable, OutOfReach) as lack:
                detail = (
                    f"\nThe wheelhouses do not suffice: {lack}" if self._cache.wheels.wheelhouses() else ""
                )
                raise OutOfReach(f"{error}{detail}") from None

    def offline(self, problem: SolveRequest, indexes: bool = False) -> tuple[Link, ...]:
        """From the wheelhouses alone, or with the indexes that are folders too."""
        host = self._cache.solver.sources(self._default)
        local = [url for url in (host.index, *host.extra) if indexes and url and not is_web(url)]
        wheelhouses = tuple(folder.as_uri() for folder in self._cache.wheels.wheelhouses())
        return self._compile(problem, Sources("".join(local[:1]), tuple(local[1:]), wheelhouses, not local))

    def on_index(
        self, problem: SolveRequest, wheelhouses: bool = True, fail_fast: bool = False
    ) -> tuple[Link, ...]:
        sources = self._cache.solver.sources(self._default)
        if wheelhouses:
            # uv alone would take the newest version, wherever it is.
            usable = [file for file in self._stock() if self._target.rank(file) is not None]
            usable.sort(key=lambda file: Version(file.version))
            problem = replace(problem, prefer={file.name: file.version for file in usable} | problem.prefer)
        else:
            sources = replace(sources, links=tuple(filter(is_web, sources.links)))
        try:
            return patiently(lambda: self._compile(problem, sources), fail_fast=fail_fast)
        except Unsolvable as error:
            if not problem.last_resort or not re.search(r"not found in|there is no version of", str(error)):
                raise
            only = Sources(problem.last_resort, links=sources.links)
            wider = (
                only if sources.no_index else replace(sources, extra=(*sources.extra, problem.last_resort))
            )
            try:
                return patiently(lambda: self._compile(problem, wider), fail_fast=True)
            except OutOfReach:
                raise error from None

    def _is_settled(self, problem: SolveRequest, links: tuple[Link, ...]) -> bool:
        """Whether no new release on an index could change this solution."""
        lines = (*problem.requirements, *problem.constraints, *problem.overrides)
        exact = {line.lower().replace("_", "-") for line in lines}
        chosen = {build.link for build in problem.chosen or ()}
        return all(
            link in chosen or f"{link.name}=={link.version}" in exact or self._in_wheelhouse(link)
            for link in _files(links)
        )

    def _compile(self, problem: SolveRequest, sources: Sources) -> tuple[Link, ...]:
        with self._cache.files.scratch() as scratch:
            requirements = [*problem.requirements, *self._local_requirements(problem, scratch)]
            chosen = {build.link.name: build for build in problem.chosen or ()}
            absent = [] if problem.chosen is None else [name for name in NAMES if name not in chosen]
            absent += problem.provided
            chosen |= {name: Build(Link(name, "0", "", WANTED)) for name in absent}
            stubs = {name: f"{name} @ {_stub(build, scratch).as_uri()}" for name, build in chosen.items()}
            free = [name for name in stubs if name in absent or name in problem.freed]
            requirements += [stub for name, stub in stubs.items() if name not in absent]
            lists = {
                "--constraints": [
                    c for c in problem.constraints if re.split(r"[^\w.-]", c)[0].lower() not in free
                ],
                "--overrides": [*problem.overrides, *(stubs[name] for name in free)],
            }
            options = [*self._target.uv_options, *problem.options, *["--refresh"] * self._lookups.refresh]
            try:
                packages = self._cache.solver.compile(requirements, options, sources, lists, problem.prefer)
            except Unsolvable as error:
                raise Unsolvable(re.sub(rf"(file://)?{re.escape(str(scratch))}/", "", str(error))) from None
            return tuple(
                chosen[package["name"]].link if package["name"] in chosen else self._file(package, scratch)
                for package in packages
                if package["name"] not in problem.provided
                and Path(package.get("directory", {}).get("path", "")).name != "source"
            )

    def _local_requirements(self, problem: SolveRequest, scratch: Path) -> list[str]:
        lines = []
        if problem.source:
            self._cache.checkout(problem.source, scratch / "source")
            lines.append((scratch / "source").as_uri() + problem.extras)
        for sha256, extras in problem.archives:
            shutil.copyfile(self._cache.blob(sha256), scratch / f"{sha256}.tar.gz")
            lines.append((scratch / f"{sha256}.tar.gz").as_uri() + extras)
        return lines

    def _file(self, package: Mapping[str, Any], scratch: Path) -> Link:
        links = self._cache.solver.links(package)
        link = self._target.best(filter(self._in_wheelhouse, links)) or self._target.best(links)
        if not link:
            raise ConfigError(
                f"a dependency takes {package['name']} from a repository or a folder, which cannot be "
                "locked: name a release of it under `override`"
            )
        if link.url.startswith(scratch.as_uri()):
            sha256 = link.filename.removesuffix(".tar.gz")
            filename = f"{link.name.replace('-', '_')}-{link.version}.tar.gz"
            return Link(link.name, link.version, filename, ARCHIVE + sha256, sha256)
        return link


def _files(links: tuple[Link, ...]) -> list[Link]:
    return [link for link in links if not link.url.startswith((WANTED, ARCHIVE))]


def _stub(build: Build, folder: Path) -> Path:
    name, version = build.link.name, build.link.version
    stem = f"{name.replace('-', '_')}-{version}"
    extras = {extra for line in build.requires for extra in re.findall(r'extra == "([^"]+)"', line)}
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [*(f"Provides-Extra: {e}" for e in extras), *(f"Requires-Dist: {r}" for r in build.requires)]
    path = folder / f"{stem}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        archive.writestr(
            f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{stem}.dist-info/RECORD", "")
    return path
