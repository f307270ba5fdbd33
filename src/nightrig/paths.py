"""Finds the cache, settings and built-in files on this host, and removes folders that jobs wrote."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

PACKAGE = Path(__file__).parent


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("NIGHTRIG_CACHE") or platformdirs.user_cache_path("nightrig")).absolute()


def config_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("NIGHTRIG_CONFIG") or platformdirs.user_config_path("nightrig"))


def builtin_folder() -> Path:
    """Returns the folder with the shipped `pipelines/`, `images/` and `backends/`."""
    packaged = PACKAGE / "builtin"
    return packaged if packaged.is_dir() else PACKAGE.parent.parent


def make_accessible(folder: Path) -> None:
    """Lets the owner read everything in `folder` and change its subfolders. Links are not followed.

    A test can leave read-only or unreadable entries behind, which only root could copy and remove.
    """
    pending = [os.fspath(folder)]
    while pending:
        path = pending.pop()
        with contextlib.suppress(OSError):
            mode = os.lstat(path).st_mode
            needed = {stat.S_IFDIR: stat.S_IRWXU, stat.S_IFREG: stat.S_IRUSR}.get(stat.S_IFMT(mode), 0)
            if mode & needed != needed:
                os.chmod(path, mode | needed)
            if stat.S_ISDIR(mode):
                pending += [os.path.join(path, name) for name in os.listdir(path)]


def remove_tree(folder: Path) -> None:
    """Removes as much of a folder as its owner can, also where a job made parts of it read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        make_accessible(folder)
        shutil.rmtree(folder, ignore_errors=True)
