"""Solves requirements with uv, around a torch that is already chosen.

uv sees each chosen wheel as a stub: a local wheel that holds only the metadata. So it can neither
replace a chosen wheel nor take it from another index, and it downloads none of them.
"""

import contextlib
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from packaging.version import Version

from nightrig.cache.network import OutOfReach, with_retries
from nightrig.cache.urls import is_web, local_path
from nightrig.cache.uv import BLOB, FileLink, SearchPlaces, Unsolvable
from nightrig.errors import ConfigError
from nightrig.resolve.memo import HOUR, Answer, Memo, local_files
from nightrig.resolve.project_copies import ProjectCopies
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TORCH_AND_SIBLINGS, comes_with_torch
from nightrig.resolve.wheel_metadata import WheelMetadata, lock_file
from nightrig.values.base import Value
from nightrig.values.lock import Layer, Tree, Wheel

NOT_CHOSEN = "wanted:"
"""In a solution, this URL marks torch or a sibling that something requires but that was not chosen."""


class SolveRequest(Value, frozen=True):
    """The input of one run of uv."""

    requirements: tuple[str, ...]
    options: tuple[str, ...] = ()
    constraints: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    chosen: tuple[WheelMetadata, ...] | None = None
    """Unless it is None, torch and its siblings can come only from these wheels."""
    unconstrained: tuple[str, ...] = ()
    """Chosen packages for which all version requirements are ignored."""
    provided: tuple[str, ...] = ()
    """Packages that are installed in another way, and so are left out of the solution."""
    source: Tree | None = None
    """A project whose requirements only its build backend can tell."""
    extras: str = ""
    """The extras of `source`, written as `[a,b]`."""
    archives: tuple[tuple[str, str, str], ...] = ()
    """For each git requirement: its blob's hash, the version of its git tag, and its extras."""
    backend: str = ""
    """The package of the device's backend."""
    variables: dict[str, str] = {}
    """The job's variables, for the build backends that must be asked for requirements."""
    prefer: dict[str, str] = {}
    """Versions to keep wherever they fit."""
    fallback_index: str = ""
    """An index for packages that no other has. Only PyTorch's has some dependencies of its builds."""


class Solver:
    """Solves requests for one Python and architecture, on the wheelhouses and one default index."""

    def __init__(self, memo: Memo, target: Target, default_index: str) -> None:
        self.memo = memo
        self.target = target
        self._cache = memo.cache
        self._default_index = self._cache.network.remember(default_index)
        self._places = self._cache.solver.sources(self._default_index)
        self._wheelhouses = tuple(folder.as_uri() for folder in self._cache.wheels.wheelhouses())

    def inputs(self) -> object:
        """Returns all that an answer depends on, apart from the request."""
        return self.target, self.memo.host_digest(self._default_index)

    def lock(self, link: FileLink, layer: Layer) -> Wheel:
        if link.url.startswith(BLOB):
            return Wheel(link.name, link.version, link.filename, link.sha256, layer, given=True)
        return lock_file(self.memo, link, layer, self._default_index)

    def solve(self, request: SolveRequest, what: str, notes: list[str]) -> tuple[FileLink, ...]:
        """Returns one file for each package, from a stored answer if there is a valid one."""

        def look_up(has_old_answer: bool) -> Answer[tuple[FileLink, ...]]:
            self.memo.say(f"Resolving {what}")
            links = self.solve_now(request, fail_fast=has_old_answer)
            files = _real_files(links)
            return Answer(links, None if self._is_final(request, files) else HOUR, local_files(files))

        links = self.memo.stored(["solve", request, self.inputs()], tuple[FileLink, ...], look_up, notes)
        notes += filter(None, map(self._replacement_note, _real_files(links)))
        for folder in (local_path(x) for x in self._cache.network.pip.find_links if not is_web(x)):
            if not folder.exists():
                notes.append(
                    f"pip's find-links folder {folder.name} does not exist, so no wheel comes from it."
                )
        return links

    def solve_now(self, request: SolveRequest, fail_fast: bool = True) -> tuple[FileLink, ...]:
        """Solves without stored answers. No index is asked if the wheelhouses hold everything."""
        if self._wheelhouses:
            with contextlib.suppress(Unsolvable, OutOfReach):
                return self.offline(request)
        try:
            return self.on_index(request, fail_fast=fail_fast)
        except OutOfReach as error:
            try:
                return self.offline(request, local_indexes=True)
            except (Unsolvable, OutOfReach) as lack:
                detail = f"\nThe wheelhouses do not have all that is needed: {lack}"
                raise OutOfReach(f"{error}{detail if self._wheelhouses else ''}") from None

    def offline(self, request: SolveRequest, local_indexes: bool = False) -> tuple[FileLink, ...]:
        """Solves from the wheelhouses alone, or also from the indexes that are folders."""
        places = SearchPlaces(links=self._wheelhouses, no_index=True)
        folders = [url for url in (self._places.index, *self._places.extra) if url and not is_web(url)]
        if local_indexes and folders:
            places = SearchPlaces(folders[0], tuple(folders[1:]), self._wheelhouses)
        return self._compile(request, places)

    def on_index(
        self, request: SolveRequest, wheelhouses: bool = True, fail_fast: bool = False
    ) -> tuple[FileLink, ...]:
        places = self._places
        if wheelhouses:
            # Without a preference, uv would take the newest version, wherever it is.
            usable = [file for file in self.memo.wheelhouse_files() if self.target.rank(file) is not None]
            usable.sort(key=lambda file: Version(file.version))
            request = replace(request, prefer={file.name: file.version for file in usable} | request.prefer)
        else:
            places = replace(places, links=tuple(filter(is_web, places.links)))
        try:
            return with_retries(lambda: self._compile(request, places), fail_fast=fail_fast)
        except Unsolvable as error:
            if not request.fallback_index or not re.search(
                r"not found in|there is no version of", str(error)
            ):
                raise
            wider = replace(places, extra=(*places.extra, request.fallback_index))
            if places.no_index:
                wider = SearchPlaces(request.fallback_index, links=places.links)
            try:
                return with_retries(lambda: self._compile(request, wider), fail_fast=True)
            except OutOfReach:
                raise error from None

    def _in_wheelhouse(self, link: FileLink) -> bool:
        return link.url.startswith("file:") and local_path(link.url).parent.as_uri() in self._wheelhouses

    def _replacement_note(self, link: FileLink) -> str:
        """Returns a note if the file comes from an index although a wheelhouse has that package."""
        own = [file for file in self.memo.wheelhouse_files() if file.name == link.name]
        reason = "That file does not suit this job"
        if comes_with_torch(link.name):
            reason += ", or the wheelhouses lack torch or one of the siblings that the job needs"
            # A wheelhouse commonly holds one torch, while the matrix names several.
            own = [file for file in own if Version(file.version).public == Version(link.version).public]
        if not own or self._in_wheelhouse(link):
            return ""
        return (
            f"{link.name} {link.version} comes from an index, although a wheelhouse has "
            f"{', '.join(file.filename for file in own[:3])}. {reason}. "
            "Check that the index's package is the one that you mean."
        )

    def _is_final(self, request: SolveRequest, files: list[FileLink]) -> bool:
        """Returns whether no new release on an index could change this solution."""
        lines = (*request.requirements, *request.constraints, *request.overrides)
        pins = {line.lower().replace("_", "-") for line in lines}
        chosen = {wheel.link for wheel in request.chosen or ()}
        return all(f in chosen or f"{f.name}=={f.version}" in pins or self._in_wheelhouse(f) for f in files)

    def _compile(self, request: SolveRequest, places: SearchPlaces) -> tuple[FileLink, ...]:
        """Runs uv, and runs it again for as long as a failed build shows what it lacks."""

        def find_sdist(name: str, version: str) -> FileLink:
            alone = SolveRequest((f"{name}=={version}",), ("--no-deps", f"--no-binary={name}"))
            return self._compile(alone, places)[0]

        copies = ProjectCopies(
            self._cache, request, lambda link: self._cache.wheel(self.lock(link, "build")), find_sdist
        )
        while True:
            try:
                links = self._compile_once(request, places, copies)
            except Unsolvable as error:
                if not copies.learn_from(error):
                    raise
            else:
                if not copies.add_sdists_for_variables(links):
                    return links

    def _compile_once(
        self, request: SolveRequest, places: SearchPlaces, copies: ProjectCopies
    ) -> tuple[FileLink, ...]:
        chosen = {wheel.link.name: wheel for wheel in request.chosen or ()}
        # These get empty stubs, which appear in the solution only if something requires them.
        absent = list(request.provided)
        if request.chosen is not None:
            absent += [name for name in TORCH_AND_SIBLINGS if name not in chosen]
        chosen |= {name: WheelMetadata(FileLink(name, "0", "", NOT_CHOSEN)) for name in absent}
        forced = [name for name in chosen if name in absent or name in request.unconstrained]
        constraints = [c for c in request.constraints if re.split(r"[^\w.-]", c)[0].lower() not in forced]
        options = [*self.target.uv_options, *request.options]
        if self.memo.refresh:
            options.append("--refresh")
        with self._cache.files.scratch() as scratch:
            stubs = {
                name: f"{name} @ {_write_stub(wheel, scratch).as_uri()}" for name, wheel in chosen.items()
            }
            lines, of_copies = copies.write(scratch)
            lines += [stub for name, stub in stubs.items() if name not in absent]
            overrides = [*request.overrides, *(stubs[name] for name in forced)]
            try:
                packages = self._cache.solver.compile(
                    lines,
                    options,
                    places,
                    [*constraints, *of_copies],
                    overrides,
                    request.prefer,
                    copies.build_constraints(),
                    copies.variables(),
                )
            except Unsolvable as error:
                raise Unsolvable(re.sub(rf"(file://)?{re.escape(str(scratch))}/", "", str(error))) from None
            return tuple(
                chosen[package["name"]].link if package["name"] in chosen else self._file(package, copies)
                for package in packages
                if package["name"] not in request.provided
                and Path(package.get("directory", {}).get("path", "")).name != "source"
            )

    def _file(self, package: Mapping[str, Any], copies: ProjectCopies) -> FileLink:
        """Returns the best file of a package in uv's solution. A wheelhouse's file comes first."""
        links = self._cache.solver.links(package)
        link = self.target.best(filter(self._in_wheelhouse, links)) or self.target.best(links)
        if not link:
            raise ConfigError(
                f"a dependency takes {package['name']} from a repository or a folder, which cannot be "
                "locked: name a release of it under `override`"
            )
        original = copies.original_of(link.url)
        if original is None:
            return link
        filename = original.filename
        if original.url.startswith(BLOB):
            filename = f"{link.name.replace('-', '_')}-{link.version}.tar.gz"
        return replace(original, name=link.name, version=link.version, filename=filename)


def _real_files(links: tuple[FileLink, ...]) -> list[FileLink]:
    return [link for link in links if not link.url.startswith((NOT_CHOSEN, BLOB))]


def _write_stub(wheel: WheelMetadata, folder: Path) -> Path:
    name, version = wheel.link.name, wheel.link.version
    stem = f"{name.replace('-', '_')}-{version}"
    extras = {extra for line in wheel.requires for extra in re.findall(r'extra == "([^"]+)"', line)}
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in extras]
    lines += [f"Requires-Dist: {line}" for line in wheel.requires]
    path, info = folder / f"{stem}-py3-none-any.whl", f"{stem}.dist-info"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join(lines) + "\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path
