"""Gives other packages blobs, wheels and source trees. Threads and processes may share the cache."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from nightrig.cache import archives, git, source_files
from nightrig.cache.builds import Builds, BuildStore
from nightrig.cache.downloads import FetchBlob, WheelFinder
from nightrig.cache.network import Network
from nightrig.cache.source_files import SUBMODULES, Omissions
from nightrig.cache.storage import CacheFolder, checked_hash, hash_file, mark_used
from nightrig.cache.uv import Uv
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.base import digest, write_atomically
from nightrig.values.host import Host
from nightrig.values.lock import Tree, Wheel


class PatchError(ConfigError):
    """The patch at `position` in a tree's list does not apply."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(f"patch {position + 1} does not apply: {reason}")
        self.position = position
        self.reason = reason


class Cache:
    """This host's cache. A blob is a file that only a run has, such as a patch, named by its hash."""

    def __init__(
        self, folder: Path, host: Host, elsewhere: FetchBlob | None = None, store: BuildStore | None = None
    ) -> None:
        """`elsewhere(sha256, destination)` fetches a blob from a run folder or a store, if it is there.

        `store` has the wheels that `nightrig build` made on any host.
        """
        self.folder = folder.absolute()
        self.host = host
        self.files = CacheFolder(self.folder)
        self.network = Network(host)
        self.solver = Uv(self.files, self.network)
        self.git = git.Git(self.files, self.network)
        self._fetch_blob: FetchBlob = elsewhere or (lambda sha256, destination: False)
        self.wheels = WheelFinder(self.files, self.network, self.solver, self._fetch_blob)
        self.builds = Builds(self.files, self.wheels, store)

    def add(self, path: Path) -> str:
        """Stores a copy of a file as a blob, and returns its hash."""
        with self.files.scratch() as scratch:
            copy = Path(shutil.copyfile(path, scratch / "blob"))
            sha256 = hash_file(copy)
            os.replace(copy, self.files.section("blobs") / sha256)
        return sha256

    def blob(self, sha256: str) -> Path:
        """Returns a blob's file, from the cache or else from the run. Its hash is checked."""

        def fetch(path: Path) -> None:
            if not self._fetch_blob(sha256, path):
                raise InfrastructureError(f"blobs/{sha256} is neither in the cache nor with the run")
            if hash_file(path) != sha256:
                raise InfrastructureError(f"blobs/{sha256} of the run is damaged: its hash differs")

        path = self.files.section("blobs") / checked_hash(sha256)
        if path.is_file() and hash_file(path) != sha256:
            path.unlink(missing_ok=True)
        return self.files.once("blobs", sha256, fetch)

    def wheel(self, wheel: Wheel) -> Path:
        """Returns a file with the wheel's own name and the locked hash. It must not be changed."""
        return self.wheels.get(wheel)

    def add_tree(self, folder: Path, only: Sequence[str] = (), notes: list[str] | None = None) -> Tree:
        """Archives a local folder as a blob, and adds to `notes` what was left out."""
        if not folder.is_dir():
            raise ConfigError(f"the source folder {folder} does not exist")
        folder, omissions = folder.resolve(), Omissions(only)
        try:
            with self.files.scratch() as scratch:
                names = source_files.list_user_folder(folder, scratch, self.folder.resolve(), omissions)
            names = source_files.select_files(folder, names, omissions)
            sha256 = self.add_files(folder, source_files.usable_files(folder, names, omissions))
        except PermissionError as error:
            raise ConfigError(f"{error.filename} cannot be read: fix its mode, or ignore it") from None
        if notes is not None:
            notes += [f"In the folder {folder.name}, {text}" for text in omissions.sentences()]
        return Tree(kind="path", sha256=sha256)

    def add_files(self, folder: Path, names: Iterable[str]) -> str:
        """Archives these files as a blob, and returns its hash. Unchanged files are not read again."""
        found = {name: os.lstat(folder / name) for name in sorted(names)}
        states = [(ascii(n), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for n, s in found.items()]
        memo = self.files.section("hashes") / digest([ascii(folder), states])
        if mark_used(memo) and mark_used(self.files.section("blobs") / memo.read_text()):
            return memo.read_text()
        # A second change within the clock's resolution would go unseen, so fresh files are not remembered.
        settled = all(status.st_ctime < time.time() - 2 for status in found.values())
        with self.files.scratch() as scratch:
            archives.pack(folder, found, scratch / "archive")
            sha256 = self.add(scratch / "archive")
        if settled:
            write_atomically(memo, sha256.encode())
        return sha256

    def tree_key(self, tree: Tree) -> str:
        """Returns a hash that is equal for trees with the same files."""
        return digest(
            [tree.sha256 or tree.commit, tree.only, tree.patches, tree.submodules, *tree.skip_submodules]
        )

    def unpacked(self, tree: Tree) -> Path:
        """Returns the cache's own copy of a tree, with its patches applied. It must not be changed."""
        return self._entry(tree) / "files"

    def omissions(self, tree: Tree) -> list[str]:
        """Returns what is missing from the unpacked tree, as `Omissions.sentences` words it."""
        texts: list[str] = json.loads((self._entry(tree) / "omissions.json").read_bytes())
        return texts

    def is_unpacked(self, tree: Tree) -> bool:
        return (self.files.section("sources") / self.tree_key(tree)).exists()

    def _entry(self, tree: Tree) -> Path:
        return self.files.once("sources", self.tree_key(tree), lambda path: self._unpack(tree, path))

    def checkout(self, tree: Tree, destination: Path) -> None:
        """Copies a tree's files, with its patches applied and without .git."""
        shutil.copytree(self.unpacked(tree), destination, symlinks=True, dirs_exist_ok=True)

    def commits_between(self, url: str, good: str, bad: str) -> list[str]:
        """Returns the first-parent commits after `good`, oldest first, ending with `bad`."""
        return self.git.between(url, good, bad)

    def prune(self, older_than_seconds: float) -> int:
        """Removes what has not been used for that long, and returns the bytes freed."""
        return self.files.prune(older_than_seconds)

    def uv(self, *args: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        """Runs uv and captures its output. `options` go to `subprocess.run`; `env` adds to uv's own."""
        argv, env = self.solver.command(args, self.solver.sources())
        defaults = {"stdin": subprocess.DEVNULL, "errors": "replace", "env": env | options.pop("env", {})}
        if "stdout" not in options and "stderr" not in options:
            defaults["capture_output"] = True
        return subprocess.run(argv, **(defaults | options))

    def _unpack(self, tree: Tree, entry: Path) -> None:
        folder, omissions = entry / "files", Omissions(tree.only)
        folder.mkdir(parents=True)
        if tree.kind == "git" and not tree.sha256:
            names, empty = self.git.export(
                tree.url, tree.commit, folder, omissions.only, tree.submodules, tree.skip_submodules
            )
            omissions.add_settings(names)
            omissions.add(SUBMODULES, empty)
        else:
            with self.files.scratch() as whole:
                archives.unpack(self._archive(tree), whole)
                for name in source_files.select_files(whole, archives.walk(whole), omissions):
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                    (whole / name).rename(folder / name)
        for position, patch in enumerate(tree.patches):
            try:
                outside = {"GIT_CEILING_DIRECTORIES": str(folder.resolve().parent)}
                git.run("apply", "-", cwd=folder, env=outside, stdin=_patch_text(self.blob(patch)))
            except git.GitError as error:
                raise PatchError(position, str(error)) from None
        names = archives.walk(folder)
        for name in set(names) - source_files.usable_files(folder, names, omissions):
            (folder / name).unlink()
        (entry / "omissions.json").write_text(json.dumps(omissions.sentences()))

    def _archive(self, tree: Tree) -> Path:
        if not tree.url or mark_used(self.files.section("blobs") / checked_hash(tree.sha256)):
            return self.blob(tree.sha256)
        filename = tree.url.partition("?")[0].rpartition("/")[2].replace("%2B", "+")
        return self.wheel(Wheel(tree.ref, tree.version, filename, tree.sha256, "suite", tree.url))


def _patch_text(path: Path) -> str:
    """Returns a patch without the byte order mark and line endings that a Windows editor adds.

    A patch of CRLF files has CR only in its hunks. If every line has one, an editor put it there.
    """
    text = os.fsdecode(path.read_bytes()).removeprefix("\ufeff")
    if text.count("\r\n") == text.count("\n"):
        text = text.replace("\r\n", "\n")
    return text if text.endswith("\n") else text + "\n"
