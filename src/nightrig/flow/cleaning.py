"""`clean`: what dead orchestrators left running, and what nobody has used for a while."""

import contextlib
import shutil
import time
from pathlib import Path

from nightrig.errors import ConfigError
from nightrig.flow.planning import open_cache
from nightrig.flow.runfolder import RunFolder, read_plan
from nightrig.runtime import open_runtime
from nightrig.values.base import Say
from nightrig.values.host import Host


def clean(host: Host, runtime: str, runs: Path, age: float, say: Say) -> None:
    cache = open_cache(host)
    runtimes = {each.name: each for each in (open_runtime(name, host, cache) for name in (runtime, "local"))}
    for each in runtimes.values():
        say(f"cleaning up after the {each.name} runtime")
        each.sweep()
        each.prune(age, say)
    say(f"freed {cache.prune(age) / 1e6:,.0f} MB of wheels and sources in {cache.folder}")
    for plan in sorted(runs.glob("*/plan.json")):
        folder = RunFolder(plan.parent)
        if not plan.parent.is_symlink() and time.time() - plan.parent.stat().st_mtime > age:
            with contextlib.suppress(ConfigError), folder.held():  # In use, or not a run of ours.
                read_plan(folder.store)
                shutil.rmtree(folder.path)
                say(f"removed the run {plan.parent}")
