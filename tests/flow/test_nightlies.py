"""The whole path: nightlies from an index, containers, system libraries, a crash, and S3."""

import json

import pytest
import zstandard
from junitparser import JUnitXml

from support.index import Index
from support.project import outcomes

MEDIA = """
import ctypes, torch

def test_libraries_load():
    for name in ("libGL.so.1", "libsndfile.so.1"):
        assert ctypes.CDLL(name)

def test_torch_is_a_nightly():
    assert ".dev" in torch.__version__
"""
CRASHES = """
import ctypes

def test_before(): pass

def read_null():
    ctypes.string_at(0)

def test_segfault():
    read_null()

def test_after(): pass
"""


@pytest.mark.slow
def test_two_nightlies_by_two_suites_in_containers_into_s3(project, base_image, s3):
    project.in_containers(base_image)
    project.env["PIP_NO_INDEX"] = ""
    project.suite("media", MEDIA, system=["libgl", "libsndfile"])
    project.suite("crashes", CRASHES)
    with Index() as index:
        older, _, newer = (index.add_nightly(day) for day in (20261201, 20261202, 20261204))
        project.matrix("media", "crashes", torch=["nightly", "nightly-20261201"], indexes=index.indexes)
        run = project.run("-j", "2", "--store", f"s3://{s3.bucket}/nights", runtime="docker")
    assert run.code == 1, run
    assert [(job["torch"], job["verdict"]) for job in run.json["jobs"]] == [
        (newer, "pass"),
        (newer, "fail"),
        (older, "pass"),
        (older, "fail"),
    ]

    prefix = f"nights/{run.json['id']}"
    junit = JUnitXml.fromstring(s3.read(f"{prefix}/junit.xml"))
    assert (junit.tests, junit.failures + junit.errors) == (10, 2)
    job = json.loads(s3.read(f"{prefix}/run.json"))["jobs"][1]
    assert list(outcomes(job).values()) == ["passed", "crashed", "passed"]
    (crash,) = job["crashes"]
    folder = f"{prefix}/jobs/{job['id']}/crashes/{crash['name']}"
    assert (
        zstandard.ZstdDecompressor().stream_reader(s3.read(f"{folder}/{crash['core']}")).read(4) == b"\x7fELF"
    )
    evidence = b"".join(s3.read(key) for key in s3.keys(folder) if not key.endswith(".zst")).decode()
    assert "read_null" in crash["python_stack"]
    assert "libffi" in crash["native_stack"] or "ffi_call" in crash["native_stack"]
    assert crash["native_stack"].splitlines()[0] in evidence
    assert json.loads(s3.read(f"{prefix}/jobs/{job['id']}/lock.json"))["base_digest"].startswith("sha256:")

    listing = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix=prefix)["Contents"]
    times = {item["Key"]: item["LastModified"] for item in listing}
    assert times[f"{prefix}/run.json"] == max(times.values())
