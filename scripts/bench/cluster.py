"""500 Jobs on a real control plane with no node: the requests that follow them, and how fast they go away."""

import os
import sys
import tempfile
import threading
import time
from pathlib import Path

from measure import row

from nightrig.cache import Cache
from nightrig.concurrency import in_background
from nightrig.runtime import open_runtime
from nightrig.values.attempt import Attempt, Order
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.lock import Lock
from nightrig.values.suite import Suite

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.cluster import Namespace, control_plane
from support.services import wait_for

JOBS = 500
CANCEL_SECONDS = 4


def follow(space: Namespace, folder: Path) -> None:
    os.environ["KUBECONFIG"] = space.kubeconfig
    host = Host(registry="127.0.0.1:9/unused", forward=())
    runtime = open_runtime("kubernetes", host, Cache(folder / "cache", host))
    cancel, unschedulable = threading.Event(), set()

    def run(job: str) -> str:
        def hear(text: str) -> None:
            if text.startswith("waiting for a node: "):
                unschedulable.add(job)

        settings = {"device": "cpu", "arch": "x86_64"}
        lock = Lock(job=job, axes={}, settings=settings, suite=Suite(), device=Device(), image=host.registry)
        attempt = Attempt("bench", lock, Order(attempt="1"))
        prepared = runtime.prepare(lock, hear, cancel)
        return runtime.run(attempt, prepared, folder, folder / job, hear, cancel).error

    running = [in_background(lambda n=n: run(f"job-{n}")) for n in range(JOBS)]
    wait_for(lambda: len(unschedulable) == JOBS, 600)
    reads = [request for request in space.requests() if request[0] in ("get", "list", "watch")]
    row(f"watches that follow {JOBS} Jobs, against one", reads.count(("watch", "pods")), 1, 1, "")
    row(f"all reads until {JOBS} Jobs are explained, against one poll of each", len(reads), JOBS, 0.05, "")

    start = time.perf_counter()
    cancel.set()
    errors = [future.result() for future in running]
    wait_for(lambda: not space.cluster.call("GET", f"{space.batch}/jobs", limit=1)["items"])
    seconds = time.perf_counter() - start
    assert not any(errors), set(errors)
    row(f"from a cancel until {JOBS} Jobs are deleted, against the time allowed", seconds, CANCEL_SECONDS, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, control_plane(Path(name, "plane")) as cluster:
        follow(Namespace(cluster), Path(name))
