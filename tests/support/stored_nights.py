"""Nights that are put into a store as `run` would leave them, without running a job."""

import contextlib
import re
import threading
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from msgspec.structs import replace

from nightrig.flow.site import save_entry
from nightrig.flow.viewer import Viewer, find_shown
from nightrig.judge.overview import entry_of
from nightrig.values.base import encode
from nightrig.values.host import Host
from nightrig.values.plan import Plan, Planned
from nightrig.values.result import Group, TestResult
from support.example_runs import job_of, passing, run_of

NOW = datetime.now(UTC).replace(microsecond=0)


def run_id(days_ago, suffix="aa11"):
    return f"{NOW - timedelta(days=days_ago):%Y%m%d-%H%M%S}-{suffix}"


def job(id, *failures, tests=(), **fields):
    """`id` is `DEVICE-TORCH-SUITE`. Each failure is the signature of a cause, with one failed test."""
    axes = dict(zip(("device", "torch", "suite"), id.split("-"), strict=True))
    failed = [TestResult(f"t.py::{each}", "failed", each, 0, "new") for each in failures]
    groups = tuple(Group("device", (test.id,), test.message, new=1) for test in failed)
    return job_of(id, [*passing(2), *failed, *tests], **{"axes": axes, "groups": groups} | fields)


def store_night(store, days_ago, *jobs, suffix="aa11", folder="", entry=True, ended=True, **plan):
    """Returns the run's folder. Without `entry`, the run is as a nightrig with no site stored it."""
    id, jobs = run_id(days_ago, suffix), jobs or (job("cpu-nightly-ops"),)
    started, place = (NOW - timedelta(days=days_ago)).isoformat(), store.at(id + folder)
    planned = tuple(Planned(each.id, each.axes) for each in jobs)
    plan = Plan(id=id, started=started, jobs=planned, **{"matrix": "/ci/matrix.yaml"} | plan)
    run = replace(run_of(*jobs), id=id, started=started, location=place.url)
    place.put("plan.json", encode(plan))
    if ended:
        place.put("report.html", b"<title>report</title>")
        place.put("run.json", encode(run))
        if entry:
            save_entry(store, entry_of(id + folder, plan, run))
    return id + folder


def linked_files(store):
    """Returns the keys to which the store's index.html links."""
    addresses = re.findall(r'href="([^"#:]+)[#"]', store.get("index.html").decode())
    return set(map(unquote, addresses))


@contextlib.contextmanager
def serving(text):
    """Yields the address at which `nightrig open TEXT` would show it."""
    with Viewer(find_shown(text, Host(), "", print), 0) as viewer:
        threading.Thread(target=viewer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield viewer.url
        finally:
            viewer.shutdown()
