"""Decides which files belong to a source tree, and reports what is missing from it.

Tests that never reach the job cannot fail, so a run's notes name everything that was left out.
"""

import os
import posixpath
import re
import shutil
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from nightrig.cache import archives, git
from nightrig.errors import ConfigError, short_list

_CACHE_NAMES = re.compile(r"\.git|__pycache__|\.(pytest|mypy|ruff)_cache|\.hypothesis|\.[nt]ox")
_GENERATED = re.compile(rf"{_CACHE_NAMES.pattern}|\.?venv|.*\.egg-info|.*\.pyc")
_CACHE_MARKERS = {"pyvenv.cfg", "CACHEDIR.TAG"}
_PYTEST_OWN_SETTINGS = {"pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"}
_PYTEST_SHARED_SETTINGS = {"pyproject.toml", "tox.ini", "setup.cfg"}
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1"
_MAX_LFS_POINTER_BYTES = 1024
_NAMES_IN_A_NOTE = 10

SUBMODULES = (
    "these submodules are empty: {}. A git source fetches them with `submodules: true`, "
    "except those that .gitmodules marks `update = none`."
)
LFS = "these files are Git LFS pointers, without their contents: {}."
IGNORED = "these are left out because git ignores them: {}."
NOT_SOURCE = "these are left out because they look like caches, virtual environments or run folders: {}."
SPECIAL = "these are left out because they are not ordinary files: {}."
OUTWARD_LINKS = "these links are left out because they lead outside it: {}."
BROKEN_LINKS = "these links point to something that is not included: {}."
SETTINGS = "`only` leaves out these files, which can change how pytest runs the tests: {}."


class Omissions:
    """Collects what is missing from the part of a source tree that `only` selects."""

    def __init__(self, only: Sequence[str] = ()) -> None:
        self.only = [archives.inside(entry) for entry in only]
        self._names: dict[str, set[str]] = {}

    def add(self, kind: str, names: Iterable[str]) -> None:
        """Records the names that matter to the selected part. `kind` is one of the sentences above."""
        for name in names:
            overlaps = any(archives.covers(x, name) or archives.covers(name, x) for x in self.only)
            if overlaps or not self.only or kind == SETTINGS:
                self._names.setdefault(kind, set()).add(name)

    def sentences(self) -> list[str]:
        """Returns one text for each kind of omission. Each continues a start such as "In the source, "."""
        texts = []
        for kind, names in self._names.items():
            # Names of tests come first, so that a long list does not hide them.
            ordered = sorted(names, key=lambda name: ("test" not in name, name))
            shown = short_list(ordered, _NAMES_IN_A_NOTE).encode(errors="replace").decode()
            texts.append(kind.format(shown))
        return texts

    def add_settings(self, names: Iterable[str]) -> None:
        """Records pytest's settings and conftest.py files in the folders above the selected ones."""
        above = {str(parent) for entry in self.only for parent in PurePosixPath(entry).parents}
        nearby = {name for name in names if (posixpath.dirname(name) or ".") in above}
        left_out = {name for name in nearby if not any(archives.covers(x, name) for x in self.only)}
        relevant = {"conftest.py", *_PYTEST_OWN_SETTINGS}
        if not any(posixpath.basename(name) in _PYTEST_OWN_SETTINGS for name in nearby):
            relevant |= _PYTEST_SHARED_SETTINGS
        self.add(SETTINGS, (name for name in left_out if posixpath.basename(name) in relevant))

    def add_declared_submodules(self, folder: Path, names: Sequence[str]) -> None:
        """Records the submodules that a .gitmodules file names and that hold no file."""
        for name in names:
            if posixpath.basename(name) == ".gitmodules" and not (folder / name).is_symlink():
                text = (folder / name).read_text(errors="replace")
                for path in re.findall(r'(?m)^\s*path\s*=\s*"?(.+?)"?\s*$', text):
                    submodule = posixpath.join(posixpath.dirname(name), path)
                    if not any(archives.covers(submodule, other) for other in names):
                        self.add(SUBMODULES, [submodule])


def select_files(folder: Path, names: Sequence[str], omissions: Omissions) -> list[str]:
    """Returns the names that `only` selects from a complete listing of the folder."""
    omissions.add_settings(names)
    omissions.add_declared_submodules(folder, names)
    return archives.select(names, omissions.only)


def usable_files(folder: Path, names: Sequence[str], omissions: Omissions) -> set[str]:
    """Returns `names` without the links that lead out of the folder. Records files that lack contents."""
    root, links = os.path.realpath(folder), []
    for name in names:
        status = os.lstat(folder / name)
        if stat.S_ISLNK(status.st_mode):
            links.append(name)
        elif status.st_size < _MAX_LFS_POINTER_BYTES and _is_pointer(folder / name):
            omissions.add(LFS, [name])
    usable = set(names)
    folders = {str(parent) for name in names for parent in PurePosixPath(name).parents} if links else set()
    for name in links:
        written = os.path.normpath(os.path.join(os.path.dirname(name), os.readlink(folder / name)))
        target = os.path.relpath(os.path.realpath(folder / name), root)
        # A link that is absolute, or passes through the parent folder, breaks when the tree is moved.
        if any(path.split("/")[0] in ("", "..") for path in (written, target)):
            usable.remove(name)
            omissions.add(OUTWARD_LINKS, [name])
        elif target not in usable and target not in folders:
            omissions.add(BROKEN_LINKS, [name])
    return usable


def _is_pointer(path: Path) -> bool:
    return path.read_bytes().startswith(_LFS_POINTER)


def list_user_folder(folder: Path, scratch: Path, cache: Path, omissions: Omissions) -> list[str]:
    """Returns the files and links of a user's folder that are source.

    It leaves out .git, what git ignores, caches, virtual environments and run folders. A folder in
    which git tracks a file is always source, whatever it looks like.
    """
    found: list[str] = []
    ignored: set[str] = set()
    tracked: set[str] = set()
    pending = [""]
    while pending:
        prefix = pending.pop()
        entries = {entry.name: entry for entry in os.scandir(folder / prefix)}
        may_be_generated = prefix and prefix.rstrip("/") not in tracked
        if may_be_generated and (_CACHE_MARKERS & entries.keys() or _is_run_folder(folder / prefix)):
            if not _is_expected(folder / prefix):
                omissions.add(NOT_SOURCE, [prefix.rstrip("/")])
            continue
        if not prefix or ".git" in entries:
            ignored |= {prefix + name for name in _ignored(folder / prefix, scratch)}
            tracked |= _tracked(folder, prefix, omissions)
        for name, entry in entries.items():
            path = prefix + name
            if folder / path == cache or (_CACHE_NAMES.fullmatch(name) and path not in tracked):
                continue
            if path in ignored:
                if not _is_expected(folder / path):
                    omissions.add(IGNORED, [path])
            elif entry.is_dir(follow_symlinks=False):
                pending.append(f"{path}/")
            elif entry.is_symlink() or entry.is_file():
                found.append(path)
            else:
                omissions.add(SPECIAL, [path])
        if len(found) > archives.MAX_FILES:
            raise ConfigError(f"{folder} holds over {archives.MAX_FILES} files: name a smaller `source.path`")
    return found


def _is_expected(path: Path, look_inside: bool = True) -> bool:
    """Returns whether everybody expects this to be left out, so that it needs no note."""
    if _GENERATED.fullmatch(path.name) or (path.parent.name == "runs" and _is_run_folder(path)):
        return True
    # git also reports a folder as ignored if it ignores everything in it.
    is_folder = look_inside and path.is_dir() and os.access(path, os.R_OK | os.X_OK)
    return is_folder and all(_is_expected(child, look_inside=False) for child in path.iterdir())


def _is_run_folder(folder: Path) -> bool:
    # A suite's own data may have these names too, so the file must begin as nightrig writes it.
    for name in ("run.json", "plan.json"):
        if os.path.isfile(folder / name):
            with (folder / name).open("rb") as file:
                if re.match(rb'\{\s*"format":\s*\d+,\s*"id":\s*"', file.read(64)):
                    return True
    return False


def _tracked(folder: Path, prefix: str, omissions: Omissions) -> set[str]:
    """Returns the files that git tracks under `prefix`, and their folders. Records empty submodules."""
    try:
        listing = git.run("ls-files", "-z", "--stage", cwd=folder / prefix) if shutil.which("git") else ""
    except git.GitError:
        return set()
    tracked = set()
    for line in listing.split("\0")[:-1]:
        path = posixpath.normpath(prefix + line.partition("\t")[2])
        if line.startswith(git.SUBMODULE_MODE) and not any((folder / path).glob("*")):
            omissions.add(SUBMODULES, [path])
        while path and path not in tracked:
            tracked.add(path)
            path = posixpath.dirname(path)
    return tracked


def _ignored(folder: Path, scratch: Path) -> set[str]:
    """Returns the files and folders that git ignores there.

    For a folder that is in no repository, or that is itself ignored, only its own .gitignore files count.
    """
    if not shutil.which("git"):
        if (folder / ".gitignore").exists():
            raise ConfigError(f"{folder} has a .gitignore, and git is needed to read it: install git")
        return set()
    command = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    try:
        names = git.run(*command, cwd=folder).split("\0")
    except git.GitError:
        names = ["./"]
    if "./" in names:
        empty = scratch / "empty.git"
        git.run("init", "--bare", "--quiet", "--template=", empty, cwd=scratch)
        variables = {"GIT_DIR": str(empty), "GIT_WORK_TREE": str(folder)}
        names = git.run(*command, cwd=folder, env=variables).split("\0")
    return {name.rstrip("/") for name in names}
