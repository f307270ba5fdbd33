"""Lists the commits of a source between two locks, and makes a source tree for any of them.

A lock does not say where on a host a folder is, nor which commit a plain folder was at. So the folder is
taken from the project, and its commits are recognised by their files.
"""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from nightrig.cache import Cache, archives, git
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.repro.lock_changes import TreeField
from nightrig.repro.trust import RestrictedProject
from nightrig.values.lock import Lock, Tree

MAX_FOLDER_COMMITS = 1000
"""How many of a folder's newest commits are compared with the files of a run."""


class Commit(NamedTuple):
    id: str
    subject: str


class CommitRange(NamedTuple):
    """The commits from the good lock's to the bad lock's, oldest first."""

    commits: list[Commit]
    tree_at: Callable[[str], Tree]
    is_exact: bool = True
    """False for a plain folder, whose runs may also have had changes that were not committed."""


def commit_range(
    field: TreeField, good: Lock, bad: Lock, project: Project, cache: Cache
) -> CommitRange | None:
    """Returns the commits between the two locks' trees, or None if the trees do not differ by commits.

    Raises ConfigError if they may, but the commits cannot be listed.
    """
    old: Tree | None = getattr(good, field)
    new: Tree | None = getattr(bad, field)
    if not (old and new) or replace(old, commit=new.commit, ref=new.ref, sha256=new.sha256) != new:
        return None
    if new.kind == "git" and new.url:
        return CommitRange(_between(new.url, old, new, cache), lambda commit: replace(new, commit=commit))
    if new.kind == "git":
        url = _folder(field, bad, project).as_uri()

        def tree_at(commit: str) -> Tree:
            sha256 = _archive(replace(new, url=url, commit=commit, sha256="", patches=()), ".", cache)
            return replace(new, commit=commit, sha256=sha256)

        return CommitRange(_between(url, old, new, cache), tree_at)
    if new.kind == "path":
        only = bad.suite.source.only if field == "source" and bad.suite.source else ()
        return _range_of_checkout(_folder(field, bad, project), only, old, new, cache)
    return None


def _between(url: str, old: Tree, new: Tree, cache: Cache) -> list[Commit]:
    ids = [old.commit, *cache.commits_between(url, old.commit, new.commit)]
    return list(map(Commit, ids, cache.git.subjects(url, ids)))


def _folder(field: TreeField, lock: Lock, project: Project) -> Path:
    """Returns where the source is on this host. The lock has only the last name of a folder elsewhere."""
    if isinstance(project, RestrictedProject):
        raise ConfigError("someone else's run may not read this host's folders; if you trust it, add --trust")
    locked = lock.suite.source if field == "source" else lock.device.backend
    name = (locked.git or locked.path) if locked else ""
    if not (project.root / os.path.expanduser(name)).is_dir():
        own = (
            project.suite(lock.settings["suite"]).source
            if field == "source"
            else project.device(lock.settings["device"]).backend
        )
        name = (own and (own.git or own.path)) or name
    folder = project.root / os.path.expanduser(name)
    if not folder.is_dir():
        raise ConfigError(f"the project at {project.root} has no folder {name}")
    return folder.resolve()


def _archive(tree: Tree, part: str, cache: Cache) -> str:
    """Stores one folder of a git tree as a blob, and returns its hash."""
    folder = cache.unpacked(tree) / part
    return cache.add_files(folder, archives.walk(folder))


def _range_of_checkout(
    folder: Path, only: tuple[str, ...], old: Tree, new: Tree, cache: Cache
) -> CommitRange | None:
    """Returns the commits that changed a folder of a git checkout, or None if git tracks nothing there."""
    try:
        root = Path(git.run("rev-parse", "--show-toplevel", cwd=folder).strip())
        options = ("--first-parent", f"-{MAX_FOLDER_COMMITS}", "--format=%H %s", "--no-show-signature")
        lines = git.run("log", *options, "--", *(only or ["."]), cwd=folder).split("\n")[:-1]
    except git.GitError:
        return None
    if not lines:
        return None
    history = [Commit(line[:40], line[41:]) for line in lines]
    last = _closest(history, folder, only, cache.unpacked(replace(new, patches=())))
    first = last + _closest(history[last:], folder, only, cache.unpacked(replace(old, patches=())))
    if first == last and git.run("rev-parse", "--is-shallow-repository", cwd=folder).strip() == "true":
        raise ConfigError("the checkout is shallow; fetch its history with `git fetch --unshallow`")
    part = folder.relative_to(root).as_posix()
    paths = tuple(archives.inside(f"{part}/{entry}") for entry in only or ["."])

    def tree_at(commit: str) -> Tree:
        # Submodules are fetched only if the run had their files too.
        own = cache.unpacked(new)
        submodules = any(any((own / name).glob("*")) for name in _listing(commit, folder, only)[1])
        whole = Tree("git", root.as_uri(), commit=commit, only=paths, submodules=submodules)
        return replace(new, sha256=_archive(whole, part, cache))

    return CommitRange(history[last : first + 1][::-1], tree_at, is_exact=False)


def _closest(history: list[Commit], folder: Path, only: tuple[str, ...], files: Path) -> int:
    """Returns the position of the newest commit that differs least from the files of a run."""
    untracked = set(git.run("ls-files", "-z", "--others", "--exclude-standard", cwd=folder).split("\0"))
    recorded = {name: _blob_id(files / name) for name in archives.walk(files) if name not in untracked}
    differences = []
    for commit in history:
        committed, submodules = _listing(commit.id, folder, only)
        names = (
            name for name in recorded | committed if not any(archives.covers(s, name) for s in submodules)
        )
        differences.append(sum(recorded.get(name) != committed.get(name) for name in names))
        if not differences[-1]:
            break
    return differences.index(min(differences))


def _listing(commit: str, folder: Path, only: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """Returns git's id of each file that a commit has in the folder, and the names of its submodules."""
    files, submodules = {}, []
    for line in git.run("ls-tree", "-r", "-z", commit, "--", *only, cwd=folder).split("\0")[:-1]:
        entry, _, name = line.partition("\t")
        if entry.startswith(git.SUBMODULE_MODE):
            submodules.append(name)
        else:
            files[name] = entry.split()[2]
    return files, submodules


def _blob_id(path: Path) -> str:
    content = os.fsencode(os.readlink(path)) if path.is_symlink() else path.read_bytes()
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
