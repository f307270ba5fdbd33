import hashlib
import os
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from nightrig.cache import Cache, pipsettings, storage
from nightrig.cache.uv import FileLink
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.host import Host
from nightrig.values.lock import Wheel
from support.index import Index, sdist, wheel
from support.jobs import closed_port
from support.services import need

FILE = wheel("lib", "1.0+cpu")
LOCKED = Wheel("lib", "1.0+cpu", FILE.filename, hashlib.sha256(FILE.data).hexdigest(), "dependencies")


@pytest.fixture
def index():
    with Index() as server:
        server.add(FILE)
        yield server


def on(url):
    return replace(LOCKED, url=f"{url}/simple/{FILE.filename}")


def test_many_threads_cause_one_download(cache, index):
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: Cache(cache.folder, Host()).wheel(on(index.url)), range(8)))
    assert [(path.name, path.read_bytes()) for path in paths] == [(FILE.filename, FILE.data)]
    assert len(index.requests) == 1


def test_a_different_file_is_never_used(cache, index):
    index.add(wheel("lib", "1.0+cpu", code="changed = True"))
    with pytest.raises(InfrastructureError, match="has a different file of that name"):
        cache.wheel(on(index.url))


def test_a_wheel_that_is_gone_comes_from_the_store(cache, index):
    index.remove("lib")
    with pytest.raises(InfrastructureError, match=r"(?s)is gone.*keep_wheels"):
        cache.wheel(on(index.url))
    with_store = Cache(cache.folder, Host(), lambda sha256, path: bool(path.write_bytes(FILE.data)))
    assert with_store.wheel(on(index.url)).read_bytes() == FILE.data
    with pytest.raises(InfrastructureError, match="damaged"):
        with_store.blob("0" * 64)


def test_a_wheel_without_a_url_is_found_on_pip_s_index(cache, index, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/simple")
    assert Cache(cache.folder, Host()).wheel(LOCKED).read_bytes() == FILE.data


def test_a_built_wheel_is_found_by_its_hash(cache, tmp_path):
    assert cache.add(FILE.save(tmp_path)) == LOCKED.sha256
    assert cache.wheel(replace(LOCKED, built=True)).name == FILE.filename


def test_a_wheelhouse_file_is_hashed_again_only_when_it_changes(cache, index, tmp_path, monkeypatch):
    path = FILE.save(tmp_path / "house")
    cache = Cache(cache.folder, Host(wheelhouses=(str(path.parent),)))
    cache.wheel(on(index.url))
    with monkeypatch.context() as patch:
        patch.setattr(storage, "hash_file", None)
        assert cache.wheel(on(index.url)).samefile(path)
    path.write_bytes(b"overwritten in place")
    assert cache.wheel(on(index.url)).read_bytes() == FILE.data


@pytest.mark.parametrize(
    "change",
    [
        {"filename": "../a.whl"},
        {"sha256": "../a"},
        {"url": "file:///a.whl"},
        {"index": "/a"},
        {"name": "-e ."},
    ],
)
def test_a_damaged_lock_is_refused(cache, change):
    with pytest.raises(ConfigError):
        cache.wheel(replace(LOCKED, **change))


def test_pruning_frees_only_what_is_unused(cache, index, tmp_path):
    old = cache.wheel(on(index.url))
    blob = cache.blob(cache.add(wheel("other", "1").save(tmp_path)))
    for path in (old.parent, blob):
        os.utime(path, (1, 1))
    cache.blob(blob.name)
    assert cache.prune(3600) == len(FILE.data)
    assert (old.exists(), blob.exists()) == (False, True)


def test_pip_s_proxy_is_used(cache, index, monkeypatch):
    origin = closed_port()
    monkeypatch.setenv("PIP_PROXY", index.url)
    monkeypatch.setattr(index, "answer", lambda path, request: (200, {}, FILE.data))
    Cache(cache.folder, Host()).wheel(on(origin))
    assert index.requests == [on(origin).url]


def test_the_ca_bundle_is_trusted_by_downloads_and_by_uv(cache, index, tmp_path):
    def openssl(name, *options):
        request = ["req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        output = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([need("openssl"), *request, *output, *options], cwd=tmp_path, check=True)

    openssl("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    openssl("server", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    with Index(tls=context) as secure:
        secure.add(FILE)
        with pytest.raises(InfrastructureError, match=r"not trusted.*ca_bundle"):
            cache.wheel(on(secure.url))
        trusting = Cache(cache.folder, Host(ca_bundle=str(tmp_path / "ca.pem")))
        assert trusting.wheel(replace(LOCKED, index=f"{secure.url}/simple")).read_bytes() == FILE.data


def test_jobs_get_the_indexes_without_paths_or_credentials(cache, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://bot:hunter2@index.invalid/simple")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "file:///srv/simple")
    monkeypatch.setenv("PIP_FIND_LINKS", "/srv/wheels")
    url = "https://index.invalid/simple"
    assert pipsettings.index_environment(Host()) == {"PIP_INDEX_URL": url, "UV_DEFAULT_INDEX": url}


def test_variables_beat_pip_s_file_and_a_broken_file_is_named(cache, tmp_path, monkeypatch):
    path = tmp_path / "pip.conf"
    path.write_bytes(b"\xef\xbb\xbf[global]\r\ntimeout = 5\r\nno_index = yes\r\nproxy = http://a%40b\r\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(path))
    monkeypatch.setenv("PIP_DEFAULT_TIMEOUT", "7")
    read = pipsettings.read()
    assert (read.timeout, read.no_index, read.proxy) == (7, True, "http://a%40b")
    path.write_text("index-url = x")
    with pytest.raises(ConfigError, match=r"pip\.conf cannot be read"):
        pipsettings.read()


def test_a_blob_that_was_damaged_in_the_cache_is_fetched_again(cache, tmp_path):
    cache.blob(cache.add(FILE.save(tmp_path))).write_bytes(b"")
    with_store = Cache(cache.folder, Host(), lambda sha256, path: bool(path.write_bytes(FILE.data)))
    assert with_store.blob(LOCKED.sha256).read_bytes() == FILE.data


def test_an_sdist_without_a_hash_is_checked_to_its_last_byte(cache, index):
    good = sdist("lib", "1.0", {"a.py": "a"})
    link = FileLink("lib", "1.0", good.filename, f"{index.url}/simple/{good.filename}")
    for data in (b"<html>", good.data[:-4], good.data[:-8] + bytes(8)):
        index.add(good._replace(data=data))
        with pytest.raises(InfrastructureError, match="is damaged"):
            cache.wheels.sha256(link, print)
    index.add(good)
    assert cache.wheels.sha256(link, print) == hashlib.sha256(good.data).hexdigest()
