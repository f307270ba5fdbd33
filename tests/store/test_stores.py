import hashlib
import http.server
import os
import shutil
import signal
import stat
import threading
import time
import urllib.parse
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow.stored_run import StoredRun
from nightrig.store import folder, open_store
from nightrig.store import s3 as s3_module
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


def test_objects_are_described_streamed_and_deleted(store):
    for key in ("a/b/c", "a/d"):
        store.put(key, b"one")
    before = store.objects("a/b")["a/b/c"]
    store.put("a/b/c", b"two")
    after, stream = store.objects()["a/b/c"], store.stream("a/b/c")
    assert (after.size, after.version != before.version, abs(after.modified - time.time()) < 600) == (
        3,
        True,
        True,
    )
    assert (stream.size, b"".join(stream.chunks), store.stream("a/b")) == (3, b"two", None)
    for key in ("a/b/c", "a/b/c"):
        store.delete(key)
    assert (store.keys(), store.at("a").folders()) == (["a/d"], [])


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


@pytest.mark.slow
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
    assert (store.keys("folder"), store.at("folder").keys(), store.at("folder").get("key")) == ([], [], None)
    for write in (store.put, store.create):
        with pytest.raises(InfrastructureError, match="is a link"):
            write("folder/key", b"changed")
    store.put("file", b"changed")
    assert (tmp_path / "private" / "key").read_text() == "secret"


def test_a_run_is_found_inside_a_downloaded_zip(tmp_path):
    open_store(str(tmp_path / "artifact"), S3()).put("runs/one/run.json", b"{}")
    archive = shutil.make_archive(str(tmp_path / "artifact"), "zip", tmp_path / "artifact")
    assert StoredRun.open(archive, Host()).store.get("run.json") == b"{}"


def test_only_one_of_several_writers_creates_a_key(store):
    with ThreadPoolExecutor(4) as pool:
        created = list(pool.map(lambda number: store.create("a/key", b"%d" % number), range(4)))
    assert created.count(True) == 1
    assert store.get("a/key") == b"%d" % created.index(True)
    assert store.create("a/key", store.get("a/key")) and not store.create("a/key", b"later")
    assert store.keys() == ["a/key"]


@pytest.mark.parametrize("follows_markers", [True, False])
def test_a_listing_that_is_cut_without_a_token_goes_on_or_fails(monkeypatch, follows_markers):
    keys = list("abcde")

    class Bucket(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            query = dict(urllib.parse.parse_qsl(self.path.partition("?")[2]))
            rest = [key for key in keys if not follows_markers or key > query.get("marker", "")]
            page = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in rest[:2])
            cut = f"<IsTruncated>{str(len(rest) > 2).lower()}</IsTruncated>"
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"<ListBucketResult>{cut}{page}</ListBucketResult>".encode())

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "any")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with http.server.HTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        store = open_store("s3://ci", S3(f"http://127.0.0.1:{server.server_port}", "us-east-1"))
        try:
            if follows_markers:
                assert store.keys() == keys
            else:
                with pytest.raises(InfrastructureError, match="after 2 keys"):
                    store.keys()
        finally:
            server.shutdown()


def test_a_frozen_server_is_retried_once_and_used_again_when_it_wakes(s3, monkeypatch):
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "0.1")
    monkeypatch.setattr(s3_module, "TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(s3_module, "RECHECK_SECONDS", 0.3)
    store = open_store(f"s3://{s3.bucket}/frozen", S3())
    sent = []
    store._client.meta.events.register("before-send", lambda request, **_: sent.append(request.url))
    s3.process.send_signal(signal.SIGSTOP)
    try:
        for key in "abc":
            with pytest.raises(InfrastructureError, match="timeout"):
                store.exists(key)
    finally:
        s3.process.send_signal(signal.SIGCONT)
    assert [url[-1] for url in sent] == ["a", "a"]
    monkeypatch.setattr(s3_module, "TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(s3_module, "RECHECK_SECONDS", 30)
    assert not open_store(f"s3://{s3.bucket}/frozen", S3()).exists("a")


def test_a_zip_is_opened_once_and_its_links_are_left_out(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        link = zipfile.ZipInfo("run/link")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, "file")
        archive.writestr("run/file", "text")
    run = open_store(str(tmp_path / "a.zip" / "run"), S3())
    (tmp_path / "a.zip").unlink()
    assert (run.keys(), run.get("file"), run.get("link")) == (["file"], b"text", None)
    assert (list(run.stream("file").chunks), run.objects()["file"].size) == ([b"text"], 4)
    with pytest.raises(ConfigError, match="read-only"):
        run.put("file", b"")


def test_a_zip_that_is_too_large_or_damaged_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "a.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in "abc":
            archive.writestr(name, "text")
            archive.getinfo(name).file_size = 1 << 30
    with pytest.raises(ConfigError, match=r"unpacks to 3\.0 GiB"):
        open_store(str(path), S3())
    monkeypatch.setattr(folder, "MAX_ZIP_ENTRIES", 2)
    with pytest.raises(ConfigError, match="too many entries"):
        open_store(str(path), S3())
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ConfigError, match="download it again"):
        open_store(str(path), S3())


def test_a_folder_lists_every_finished_file_or_fails(tmp_path):
    for name in ("model.partial", ".0123456789ab.partial"):
        (tmp_path / name).touch()
    assert open_store(str(tmp_path), S3()).keys() == ["model.partial"]
    with pytest.raises(InfrastructureError, match="Not a directory"):
        open_store(str(tmp_path / "model.partial"), S3()).keys("history")
