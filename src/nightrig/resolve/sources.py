"""Pins source trees: a ref to its commit, an sdist to its hash, a folder to an archive."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.version import Version

from nightrig.cache import archives, git
from nightrig.cache.cache import PatchError
from nightrig.cache.urls import local_path, scrub
from nightrig.cache.uv import Unsolvable
from nightrig.errors import ConfigError
from nightrig.paths import builtin_folder
from nightrig.resolve.memo import Memo
from nightrig.resolve.requirements import GitLine, parse
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.wheel_metadata import git_version, locked
from nightrig.values.device import Backend
from nightrig.values.lock import Tree, Wheel
from nightrig.values.suite import Source


class Trees:
    def __init__(self, lookups: Memo, root: Path, notes: list[str]) -> None:
        self._lookups = lookups
        self._cache = lookups.cache
        self._root = root
        self._notes = notes

    def of_suite(self, source: Source, solver: Solver, torch: Wheel | None) -> Tree:
        """`torch` is needed only for `ref: torch`."""
        only = tuple(map(archives.inside, source.only))
        if source.git and source.ref == "torch":
            tree = self.at_torch(
                Tree("git", self._url(source.git), only=only, submodules=source.submodules), torch
            )
        elif source.git:
            tree = replace(self._git(source.git, source.ref, only), submodules=source.submodules)
        elif source.pypi:
            tree = replace(self._sdist(source.pypi, solver), only=only)
        else:
            tree = self._folder(self._path(source.path), only)
        if source.git and not git.is_remote(source.git):
            tree = self._archived(tree)
        tree = replace(tree, patches=tuple(self._patch(name) for name in source.patches))
        try:
            self._fetch(tree)
        except PatchError as error:
            at = tree.commit[:12] or tree.version or source.path
            name = source.patches[error.position]
            raise ConfigError(
                f"the patch {name} does not apply to the source ({at}):\n{error.reason}"
            ) from None
        return tree

    def of_backend(self, backend: Backend) -> Tree:
        if not backend.git:
            return self._folder(self._shipped(backend.path), ())
        tree = replace(self._git(backend.git, backend.ref, ()), submodules=True)
        self._fetch(tree)
        return tree if git.is_remote(backend.git) else self._archived(tree)

    def of_requirement(self, line: GitLine) -> Tree:
        tree = replace(self._git(line.url, line.ref, ()), submodules=True)
        return self._archived(tree, archives.inside(line.subdirectory))

    def at_torch(self, tree: Tree, torch: Wheel | None) -> Tree:
        """The tree at the commit that a torch wheel was built from, or else at that version's tag."""
        if not torch:
            raise ConfigError(
                "the source has `ref: torch`, and the job has `torch: none`: change one of them"
            )
        commit, version = git_version(self._lookups, torch), Version(torch.version)
        reason = f"torch {version} does not name its commit"
        if commit:
            try:
                self._fetch(pinned := replace(tree, ref="torch", commit=commit))
                return pinned
            except git.MissingCommit:
                reason = f"the source lacks {commit[:12]}, the commit of torch {version}"
        tag = f"v{version.public}"
        try:
            commit = self._git(tree.url, tag, ()).commit
        except ConfigError:
            raise ConfigError(f"{reason}, and there is no tag {tag}: set `source.ref`") from None
        self._notes.append(f"The source is at the tag {tag}, because {reason}.")
        return replace(tree, ref="torch", commit=commit)

    def baseline(self, name: str) -> str:
        path = self._shipped(name)
        if path.is_file():
            return self._cache.add(path)
        self._notes.append(f"The baseline {self.shown(name)} does not exist yet, so no failure is known.")
        return ""

    def shown(self, location: str) -> str:
        """A location as a lock may name it."""
        if not os.path.isabs(location):
            return scrub(location)
        path = Path(location)
        return str(path.relative_to(self._root)) if path.is_relative_to(self._root) else path.name

    def _path(self, name: str) -> Path:
        return self._root / os.path.expanduser(name)

    def _shipped(self, name: str) -> Path:
        """A user's file, or else the built-in one of that name."""
        own = self._path(name)
        return builtin_folder() / name if not own.exists() and (builtin_folder() / name).exists() else own

    def _url(self, location: str) -> str:
        if git.is_remote(location):
            return self._cache.network.remember(location)
        if not self._path(location).exists():
            raise ConfigError(f"{scrub(location)} is neither the URL of a git repository nor a folder")
        return self._path(location).resolve().as_uri()

    def _git(self, location: str, ref: str, only: tuple[str, ...]) -> Tree:
        url = self._url(location)
        commit = self._lookups.once(("ref", url, ref), lambda: self._cache.git.commit(url, ref))
        return Tree("git", url, ref, commit, only=only)

    def _folder(self, folder: Path, only: Sequence[str]) -> Tree:
        def archive() -> tuple[Tree, list[str]]:
            notes: list[str] = []
            return self._cache.add_tree(folder, only, notes), notes

        tree, notes = self._lookups.once(("folder", folder, only), archive)
        self._notes += notes
        return tree

    def _sdist(self, text: str, solver: Solver) -> Tree:
        requirement = parse(text, "source.pypi")
        problem = SolveRequest((str(requirement),), ("--no-deps", f"--no-binary={requirement.name}"))
        try:
            (link,) = solver.solve(problem, f"the source archive of {requirement.name}", self._notes)
        except (Unsolvable, ValueError) as error:
            raise ConfigError(f"source.pypi: there is no source archive of {scrub(text)}: {error}") from None
        file = locked(self._lookups, link, "suite")
        if not file.url:
            self._cache.add(local_path(link.url))
        return Tree("pypi", file.url, file.name, version=file.version, sha256=file.sha256)

    def _archived(self, tree: Tree, part: str = ".") -> Tree:
        """The tree as a blob that travels with the run. It keeps its commit."""
        folder = self._fetch(tree) / part
        if not folder.is_dir():
            raise ConfigError(f"{tree.url} has no folder {part}")
        return replace(tree, url="", sha256=self._cache.add_files(folder, archives.walk(folder)))

    def _patch(self, name: str) -> str:
        path = self._shipped(name)
        if not path.is_file():
            raise ConfigError(
                f"the patch {name} does not exist; its path starts at the folder of matrix.yaml"
            )
        return self._cache.add(path)

    def _fetch(self, tree: Tree) -> Path:
        if tree.url and not self._cache.is_unpacked(tree):
            self._lookups.say(f"Fetching {tree.url} {tree.commit[:12]}".strip())
        # The omissions of a folder or a local repository were noted when its archive was made.
        if tree.kind == "pypi" or not tree.sha256:
            name = tree.ref if tree.kind == "pypi" else tree.url.rstrip("/").rpartition("/")[2]
            self._notes += [f"In the source of {name}, {text}" for text in self._cache.omissions(tree)]
        return self._cache.unpacked(tree)
