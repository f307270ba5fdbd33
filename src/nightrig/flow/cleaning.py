"""Stops what dead orchestrators left running, and removes images, downloads and runs that are old."""

import contextlib
import re
import time
from pathlib import Path

from nightrig.errors import ConfigError
from nightrig.flow.named_runs import names
from nightrig.flow.planning import open_cache
from nightrig.flow.run_folder import RunFolder
from nightrig.paths import remove_tree
from nightrig.runtime import FALLBACK, open_runtime
from nightrig.store.folder import FolderStore
from nightrig.values.base import Say
from nightrig.values.host import Host

_SEARCH_FOLDER = re.compile(r"\d{8}-\d{6}-[0-9a-f]+-(bisect|explain)-[0-9a-f]{8}")


def clean(host: Host, runtime: str, runs: Path, age: float, say: Say) -> None:
    cache = open_cache(host)
    runtimes = {each.name: each for each in (open_runtime(name, host, cache) for name in (runtime, FALLBACK))}
    for each in runtimes.values():
        say(f"cleaning up after the {each.name} runtime")
        each.sweep()
        each.prune(age, say)
    say(f"freed {cache.prune(age) / 1e6:,.0f} MB of wheels and sources in {cache.folder}")
    remove_runs(runs, age, say)


def remove_runs(runs: Path, age: float, say: Say) -> None:
    """Removes the runs, bisections and explanations older than `age` seconds, but no run with a name."""
    named = set(names(FolderStore(runs)).values())
    for path in sorted(path for path in runs.glob("*/") if path.name not in named):
        if path.is_dir() and not path.is_symlink() and time.time() - path.stat().st_mtime > age:
            folder = RunFolder(path)
            # These errors mean that the folder is in use, is not a run, or belongs to another user.
            with contextlib.suppress(ConfigError, PermissionError), folder.held():
                if not _SEARCH_FOLDER.fullmatch(path.name):
                    folder.plan()
                remove_tree(path)
                say(f"removed {path}")
