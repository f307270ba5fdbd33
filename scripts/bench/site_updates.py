"""Updates the site of a store in MinIO that holds 365 nights of 20 jobs, and opens its index in Chromium.

The peer of the update is the same update with 30 nights. The peer of the index is the target, one second.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

from measure import medians, row

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from nightrig.concurrency import in_parallel
from nightrig.flow.site import save_entry, update_site
from nightrig.flow.stored_run import StoredRun
from nightrig.judge.overview import entry_of
from nightrig.store import Store, open_store
from nightrig.values.host import S3
from nightrig.values.result import JobResult, TestResult
from support.browser import chromium
from support.services import Minio
from support.stored_nights import job, serving, store_night

JOBS = [
    f"{device}-{torch}-suite{n}"
    for device in ("npu", "cpu")
    for torch in ("nightly", "2.13")
    for n in range(5)
]


def jobs_of_night(days_ago: int) -> list[JobResult]:
    """Each job has up to three of the night's causes, 30 timed tests and sometimes a flaky one."""
    draw = random.Random(days_ago)
    causes = [f"RuntimeError: no kernel for operator {days_ago // 7 + number}" for number in range(12)]

    def one(id: str) -> JobResult:
        names = (f"test/test_ops.py::TestCommonNPU::test_reference_op{n}_npu_float32" for n in range(30))
        tests = [
            TestResult(name, "flaky" if draw.random() < 0.01 else "passed", "", draw.random())
            for name in names
        ]
        return job(id, *draw.sample(causes, draw.randint(0, 3)), tests=tests)

    return list(map(one, JOBS))


def filled(url: str, nights: int) -> Store:
    store = open_store(url, S3())
    in_parallel(lambda days: store_night(store, days, *jobs_of_night(days)), range(1, nights), 4)
    update_site(store)
    return store


def ending_a_night(store: Store):
    """Returns what a run does for the site when it ends."""
    folder = store_night(store, 0, *jobs_of_night(0), entry=False)
    run = StoredRun(store.at(folder))
    plan, result = run.plan(), run.result()

    def update() -> None:
        save_entry(store, entry_of(folder, plan, result))
        update_site(store)

    return update


def main(minio: Minio) -> None:
    year, month = (filled(f"s3://{minio.bucket}/{nights}", nights) for nights in (365, 30))
    seconds = medians(ending_a_night(year), ending_a_night(month), rounds=9)
    row("update the site in S3: 365 nights of 20 jobs (peer: 30 nights)", *seconds, 2)

    objects = f"arn:aws:s3:::{minio.bucket}/*"
    allow = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": objects}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [allow]})
    minio.client.put_bucket_policy(Bucket=minio.bucket, Policy=policy)
    with chromium("chromium") as page, serving(year.url) as private:
        for way, url in (
            ("from S3", f"{minio.url}/{minio.bucket}/365/index.html"),
            ("through `open`", private),
        ):
            (opening,) = medians(lambda url=url: page.open(url))
            assert (len(page.texts("#reports a")), len(page.texts("[role=cell] a"))) == (365, 600)
            row(f"open the index of 365 nights {way} (peer: the target)", float(opening), 1, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = Minio(Path(folder))
        os.environ.update(server.env)
        try:
            main(server)
        finally:
            server.kill()
