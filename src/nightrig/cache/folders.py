"""Which files of a user's folder are source."""

import os
import shutil
from pathlib import Path

from nightrig.cache import archives, git
from nightrig.errors import ConfigError

_NEVER = {".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".hypothesis", ".nox", ".tox"}
_MARKS = {"pyvenv.cfg", "CACHEDIR.TAG"}


def source_files(folder: Path, scratch: Path, cache: Path) -> list[str]:
    """All but .git, ignored files, caches, virtual environments and run folders."""
    ignored = _ignored(folder, scratch) | {os.path.relpath(cache, folder)}
    found: list[str] = []
    pending = [""]
    while pending:
        prefix = pending.pop()
        entries = {entry.name: entry for entry in os.scandir(folder / prefix)}
        if prefix and (_MARKS & entries.keys() or _is_run_folder(folder / prefix, set(entries))):
            continue
        if prefix and ".git" in entries:
            ignored |= {prefix + name for name in _ignored(folder / prefix, scratch)}
        for name, entry in entries.items():
            if name in _NEVER or prefix + name in ignored:
                continue
            if entry.is_dir(follow_symlinks=False):
                pending.append(f"{prefix}{name}/")
            else:
                found.append(prefix + name)
        if len(found) > archives.MAX_FILES:
            raise ConfigError(f"{folder} holds over {archives.MAX_FILES} files: name a smaller `source.path`")
    return found


def _is_run_folder(folder: Path, names: set[str]) -> bool:
    """A suite's own data may be called run.json too, so the file must begin as ours do."""
    for name in names & {"run.json", "plan.json"}:
        if "jobs" in names or "blobs" in names:
            return True
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                start = b"".join(file.read(64).split())
            if start in (b"", b"{}") or start.startswith(b'{"format":'):
                return True
    return False


def _ignored(folder: Path, scratch: Path) -> set[str]:
    """What git ignores there. A folder in no repository, or itself ignored, has only its own .gitignore."""
    if not shutil.which("git"):
        if (folder / ".gitignore").exists():
            raise ConfigError(f"{folder} has a .gitignore, and git is needed to read it: install git")
        return set()
    listing = (
        "-c",
        "core.fsmonitor=false",
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    )
    try:
        names = git.run(*listing, cwd=folder).split("\0")
    except git.GitError:
        names = ["./"]
    if "./" in names:
        empty = scratch / "empty.git"
        git.run("init", "--bare", "--quiet", "--template=", empty, cwd=scratch)
        names = git.run(
            *listing, cwd=folder, env={"GIT_DIR": str(empty), "GIT_WORK_TREE": str(folder)}
        ).split("\0")
    return {name.rstrip("/") for name in names}
