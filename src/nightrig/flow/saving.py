"""`plan --resolve` and `plan --out`: resolve once, for any number of machines to run."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from nightrig.config.project import Project
from nightrig.flow import planning
from nightrig.flow.publishing import HISTORY_NIGHTS
from nightrig.flow.runfolder import RunFolder
from nightrig.flow.stores import history_store
from nightrig.runtime import open_runtime
from nightrig.store.history import read_history
from nightrig.values.base import Say
from nightrig.values.job import Job
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice, Plan


def resolve_plan(
    project: Project,
    jobs: Sequence[Job],
    choice: Choice,
    out: Path | None,
    store: str,
    refresh: bool,
    say: Say,
) -> tuple[Plan, dict[str, Lock]]:
    host = project.host()
    cache = planning.open_cache(host)
    pin = open_runtime("auto", host, cache).pin if out else lambda lock: lock
    plan, locks = planning.lock_jobs(planning.new_plan(project, jobs, choice), jobs, cache, pin, say, refresh)
    if out:
        folder, history = RunFolder(out), history_store(project, store)
        with folder.held():
            folder.make_room()
            folder.write_plan(plan)
            planning.save_locks(
                folder,
                plan,
                locks,
                cache,
                lambda job: read_history(history, job, None, HISTORY_NIGHTS),
                saved=True,
            )
        say(f"saved the plan {plan.id}; run it with: nightrig run --plan {shlex.quote(str(out))}")
    return plan, {lock.job: lock for lock in locks}
