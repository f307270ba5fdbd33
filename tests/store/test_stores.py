import hashlib
import os
import shutil
import threading

import pytest

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow.stores import open_run
from nightrig.store import open_store
from nightrig.values.host import S3, Host


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "folder":
        return open_store(str(tmp_path / "store"), S3())
    return open_store(f"s3://{request.getfixturevalue('s3').bucket}/{tmp_path.name}//deep/", S3())


def test_objects_come_back_and_a_prefix_is_a_whole_folder_name(store, tmp_path):
    store.check()
    for key in ("run/b", "run/a/模型 x+y", "run2/c"):
        store.put(key, key.encode())
    assert store.keys() == ["run/a/模型 x+y", "run/b", "run2/c"]
    assert store.keys("run") == ["run/a/模型 x+y", "run/b"]
    assert store.at("run").get("a/模型 x+y") == "run/a/模型 x+y".encode()
    assert (store.get("none"), store.exists("run"), store.keys("none")) == (None, False, [])
    assert not store.download("none", tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_a_large_core_goes_in_parts_and_stays_private(store, tmp_path):
    core = tmp_path / "core.zst"
    core.write_bytes(os.urandom(20 << 20))
    store.upload("core.zst", core)
    assert store.download("core.zst", back := tmp_path / "back" / "core.zst")
    assert hashlib.sha256(back.read_bytes()).digest() == hashlib.sha256(core.read_bytes()).digest()
    assert back.stat().st_mode & 0o077 == 0


def test_keys_cannot_leave_the_store(store):
    with pytest.raises(ConfigError, match="outside"):
        store.get("a/../../b")


def test_a_listing_of_several_pages(s3):
    store = open_store(f"s3://{s3.bucket}/pages", S3())
    for number in range(1003):
        s3.client.put_object(Bucket=s3.bucket, Key=f"pages/{number:04}", Body=b"")
    assert store.keys() == [f"{number:04}" for number in range(1003)]


def test_an_upload_outlasts_a_restart(s3, monkeypatch):
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "120")
    store = open_store(f"s3://{s3.bucket}/restart", S3())
    s3.kill()
    restart = threading.Timer(1.5, s3.start)
    restart.start()
    store.put("key", b"whole")
    restart.join()
    assert s3.read("restart/key") == b"whole"


def test_a_missing_bucket_and_wrong_keys_name_the_fix(s3, monkeypatch):
    with pytest.raises(InfrastructureError, match="create the bucket"):
        open_store("s3://absent/x", S3()).check()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InfrastructureError, match="check AWS_SECRET_ACCESS_KEY"):
        open_store(f"s3://{s3.bucket}", S3()).check()


def test_a_page_that_a_job_wrote_is_not_served_as_one(s3):
    run = open_store(f"s3://{s3.bucket}/types", S3()).at("run")
    kinds = []
    for key in ("report.html", "jobs/a/artifacts/x.html", "jobs/a/output.log"):
        run.put(key, b"<script>")
        kinds.append(s3.client.head_object(Bucket=s3.bucket, Key=f"types/run/{key}")["ContentType"])
    assert kinds == ["text/html", "application/octet-stream", "text/plain; charset=utf-8"]


def test_links_in_a_folder_are_not_followed(tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "key").write_text("secret")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "file").symlink_to(tmp_path / "private" / "key")
    (tmp_path / "run" / "folder").symlink_to(tmp_path / "private")
    store = open_store(str(tmp_path / "run"), S3())
    assert (store.keys(), store.get("file"), store.get("folder/key")) == ([], None, None)


def test_a_run_is_found_inside_a_downloaded_zip(tmp_path):
    open_store(str(tmp_path / "artifact"), S3()).put("runs/one/run.json", b"{}")
    archive = shutil.make_archive(str(tmp_path / "artifact"), "zip", tmp_path / "artifact")
    assert open_run(archive, Host()).get("run.json") == b"{}"
