"""Pins source trees: a git ref to its commit, an sdist to its hash, and a folder to an archive."""

import contextlib
import os
from pathlib import Path

from msgspec.structs import replace
from packaging.version import InvalidVersion, Version

from nightrig.cache import archives, git
from nightrig.cache.cache import PatchError
from nightrig.cache.urls import local_path, scrub
from nightrig.cache.uv import Unsolvable
from nightrig.errors import ConfigError
from nightrig.paths import builtin_folder
from nightrig.resolve.memo import Memo
from nightrig.resolve.requirements import GitLine, PyProject, parse
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.wheel_metadata import built_from
from nightrig.values.device import Backend
from nightrig.values.lock import Tree, Wheel
from nightrig.values.suite import Source


class SourceResolver:
    """Pins and fetches one job's sources. Relative paths start at `root`, the folder of matrix.yaml."""

    def __init__(self, memo: Memo, root: Path, notes: list[str]) -> None:
        self._memo = memo
        self._cache = memo.cache
        self._root = root
        self._notes = notes

    def of_suite(self, source: Source, solver: Solver, torch: Wheel | None) -> Tree:
        """Returns the suite's source, whose patches are known to apply. Only `ref: torch` needs `torch`."""
        only = tuple(map(archives.inside, source.only))
        if source.git:
            tree = Tree("git", self._url(source.git), source.ref, only=only, submodules=source.submodules)
            tree = self.at_torch(tree, torch) if source.ref == "torch" else self._at_ref(tree)
            if not git.is_remote(source.git):
                tree = self._archived(tree)
        elif source.pypi:
            tree = replace(self._sdist(source.pypi, solver), only=only)
        else:
            tree = self._folder(self._path(source.path), only)
        return self.patched(tree, source)

    def at_backend(self, source: Source, backend: Backend | None, built: Tree | Wheel | None) -> Tree:
        """Returns the source of a suite with `ref: backend`: the files from which the backend is built.

        `built` is the backend's own tree, or else its wheel.
        """
        only = tuple(map(archives.inside, source.only))
        if not backend:
            raise ConfigError(
                "the source has `ref: backend`, but this job has no backend: exclude it from the matrix. "
                "A branch of that name is written `refs/heads/backend`"
            )
        if isinstance(built, Tree) and not backend.git:
            return self.patched(self._folder(self._own_or_builtin(backend.path), only), source)
        location = backend.git if isinstance(built, Tree) else source.git or backend.git
        if not location or not built:
            raise ConfigError(
                "the source has `ref: backend`, which needs the backend's repository and version: "
                "set `source.git` and the `backend` axis, or build the backend from source"
            )
        tree = Tree("git", self._url(location), source.ref, only=only, submodules=source.submodules)
        if isinstance(built, Tree):
            tree = replace(tree, commit=built.commit)
        else:
            tree = self._at_wheel(tree, built, backend.module)
        return self.patched(tree if git.is_remote(location) else self._archived(tree), source)

    def patched(self, tree: Tree, source: Source) -> Tree:
        """Returns the tree with the source's patches after those that it has. All are known to apply."""
        names = (*("of the other run" for _ in tree.patches), *source.patches)
        tree = replace(tree, patches=(*tree.patches, *map(self._patch, source.patches)))
        try:
            self._fetch(tree)
        except PatchError as error:
            name, at = names[error.position], tree.commit[:12] or tree.version or source.path
            raise ConfigError(
                f"the patch {name} does not apply to the source ({at}):\n{error.reason}"
            ) from None
        return tree

    def of_backend(self, backend: Backend) -> Tree:
        if backend.git:
            skip = tuple(map(archives.inside, backend.skip_submodules))
            tree = Tree("git", self._url(backend.git), backend.ref, submodules=True, skip_submodules=skip)
            tree = self._at_ref(tree)
            self._fetch(tree)
            tree = tree if git.is_remote(backend.git) else self._archived(tree)
        else:
            tree = self._folder(self._own_or_builtin(backend.path), ())
        return self.with_tag_version(tree, backend.git, "The backend")

    def of_requirement(self, line: GitLine) -> Tree:
        tree = self._at_ref(Tree("git", self._url(line.url), line.ref, submodules=True))
        tree = self._archived(tree, archives.inside(line.subdirectory))
        return self.with_tag_version(tree, line.url, scrub(line.url))

    def at_torch(self, tree: Tree, torch: Wheel | None) -> Tree:
        """Returns the tree at the commit that a torch wheel was built from, or else at that version's tag."""
        if not torch:
            raise ConfigError(
                "the source has `ref: torch`, but the job has `torch: none`: change one of them"
            )
        return self._at_wheel(tree, torch, "torch")

    def _at_wheel(self, tree: Tree, wheel: Wheel, module: str) -> Tree:
        commit, version = built_from(self._memo, wheel, module), Version(wheel.version)
        reason = f"{wheel.name} {version} does not name its commit"
        if commit:
            try:
                self._fetch(replace(tree, commit=commit))
                return replace(tree, commit=commit)
            except git.MissingCommit:
                reason = f"the source lacks {commit[:12]}, the commit of {wheel.name} {version}"
        tag = f"v{version.public}"
        try:
            tree = self._at_ref(tree, tag)
        except ConfigError:
            raise ConfigError(f"{reason}, and there is no tag {tag}: set `source.ref`") from None
        self._notes.append(f"The source is at the tag {tag}, because {reason}.")
        return tree

    def with_tag_version(self, tree: Tree, repository: str, owner: str) -> Tree:
        """Gives a version to a tree whose build would read it from git, since no tree has a .git.

        `owner` names the tree at the start of a note.
        """
        if tree.version or not PyProject(self._cache.unpacked(tree), owner.lower()).takes_version_from_git():
            return tree
        url, versions = self._url(repository) if repository else "", []
        tags = self._memo.once(("tags", url), lambda: self._cache.git.tags(url)) if url else {}
        for tag in (tag for tag, commit in tags.items() if commit == tree.commit):
            with contextlib.suppress(InvalidVersion):
                versions.append(Version(tag))
        if versions:
            return replace(tree, version=str(max(versions)))
        self._notes.append(
            f"{owner} takes its version from git tags, and is not at one, so it is built as version 0.0.0."
        )
        return tree

    def baseline(self, name: str) -> str:
        """Stores the baseline file as a blob and returns its hash, or "" if it does not exist."""
        path = self._own_or_builtin(name)
        if path.is_file():
            return self._cache.add(path)
        self._notes.append(f"The baseline {self.public(name)} does not exist yet, so no failure is known.")
        return ""

    def public(self, location: str) -> str:
        """Returns a path or URL as a lock may hold it: without credentials or this host's folders."""
        if not os.path.isabs(location):
            return scrub(location)
        path = Path(location)
        return str(path.relative_to(self._root)) if path.is_relative_to(self._root) else path.name

    def _path(self, name: str) -> Path:
        return self._root / os.path.expanduser(name)

    def _own_or_builtin(self, name: str) -> Path:
        own = self._path(name)
        return builtin_folder() / name if not own.exists() and (builtin_folder() / name).exists() else own

    def _url(self, location: str) -> str:
        if git.is_remote(location):
            return self._cache.network.remember(location)
        if not self._path(location).exists():
            raise ConfigError(f"{scrub(location)} is neither the URL of a git repository nor a folder")
        return self._path(location).resolve().as_uri()

    def _at_ref(self, tree: Tree, ref: str = "") -> Tree:
        key = (tree.url, ref or tree.ref)
        return replace(tree, commit=self._memo.once(("ref", key), lambda: self._cache.git.commit(*key)))

    def _folder(self, folder: Path, only: tuple[str, ...]) -> Tree:
        def archive() -> tuple[Tree, list[str]]:
            notes: list[str] = []
            return self._cache.add_tree(folder, only, notes), notes

        tree, notes = self._memo.once(("folder", folder, only), archive)
        self._notes += notes
        return tree

    def _sdist(self, text: str, solver: Solver) -> Tree:
        requirement = parse(text, "source.pypi")
        request = SolveRequest((str(requirement),), ("--no-deps", f"--no-binary={requirement.name}"))
        try:
            (link,) = solver.solve(request, f"the source archive of {requirement.name}", self._notes)
        except (Unsolvable, ValueError) as error:
            raise ConfigError(f"source.pypi: there is no source archive of {scrub(text)}: {error}") from None
        file = solver.lock(link, "suite")
        if not file.url:
            self._cache.add(local_path(link.url))
        return Tree("pypi", file.url, file.name, version=file.version, sha256=file.sha256)

    def _archived(self, tree: Tree, part: str = ".") -> Tree:
        """Returns a git tree as a blob that is stored with the run. It keeps its commit."""
        folder = self._fetch(tree) / part
        if not folder.is_dir():
            raise ConfigError(f"{tree.url} has no folder {part}")
        return replace(tree, url="", sha256=self._cache.add_files(folder, archives.walk(folder)))

    def _patch(self, name: str) -> str:
        path = self._own_or_builtin(name)
        if not path.is_file():
            raise ConfigError(
                f"the patch {name} does not exist; its path starts at the folder of matrix.yaml"
            )
        return self._cache.add(path)

    def _fetch(self, tree: Tree) -> Path:
        """Returns the cache's copy of the tree, and notes what is missing from it."""
        if tree.url and not self._cache.is_unpacked(tree):
            self._memo.say(f"Fetching {tree.url} {tree.commit[:12]}".strip())
        # The omissions of a folder or a local repository were noted when its archive was made.
        if tree.kind == "pypi" or not tree.sha256:
            name = tree.ref if tree.kind == "pypi" else tree.url.rstrip("/").rpartition("/")[2]
            self._notes += [f"In the source of {name}, {text}" for text in self._cache.omissions(tree)]
        return self._cache.unpacked(tree)
