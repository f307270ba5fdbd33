"""`nightrig open`: what it shows, and what it refuses."""

import http.client
import os
import shutil
import signal
from urllib.parse import urljoin, urlsplit

import pytest

from nightrig.errors import ConfigError
from nightrig.flow.viewer import Viewer, find_shown
from nightrig.values.host import Host
from support.project import Folder, finish
from support.stored_nights import job, serving, store_night


def fetch(url, method="GET", **headers):
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc, timeout=60)
    connection.request(method, address.path, headers=headers)
    answer = connection.getresponse()
    return answer.status, answer.read(), answer.headers


def test_the_command_shows_a_private_bucket_and_writes_nothing(bucket, s3, tmp_path):
    run, core = store_night(bucket, 0, entry=False), os.urandom(3 << 20)
    bucket.put(f"{run}/jobs/a/crashes/1-1/core.zst", core)
    bucket.put(f"{run}/jobs/a/artifacts/模型 #1.log", b"text")
    before, browser = bucket.objects(), tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    os.mkfifo(tmp_path / "opened")
    process = Folder(tmp_path).start("open", "latest", "--store", bucket.url, env={"BROWSER": str(browser)})
    try:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:") and url.endswith(f"/{run}/report.html")
        assert (tmp_path / "opened").read_text().strip() == url
        assert fetch(f"{s3.url}/{bucket.url.removeprefix('s3://')}/{run}/report.html")[0] == 403
        assert fetch(url)[:2] == (200, b"<title>report</title>")
        assert fetch(urljoin(url, "jobs/a/crashes/1-1/core.zst"))[1] == core
        assert fetch(urljoin(url, "jobs/a/artifacts/%E6%A8%A1%E5%9E%8B%20%231.log"))[1] == b"text"
        assert all(run.encode() in fetch(urljoin(url, name))[1] for name in ("../", "../latest.json"))
    finally:
        process.send_signal(signal.SIGINT)
        done = finish(process)
    assert (done.code, bucket.objects()) == (0, before), done


def test_only_the_site_and_the_runs_are_served_and_only_to_the_holder_of_the_address(folder, tmp_path):
    run = store_night(folder, 0)
    for key in ("private.txt", "other/run.json"):
        folder.put(key, b"private")
    (tmp_path / "store" / run / "link.txt").symlink_to(tmp_path / "store" / "private.txt")
    with serving(folder.url) as url:
        outside = ["private.txt", "other/run.json", f"{run}/../private.txt", f"{run}/%2e%2e/private.txt"]
        for key in (*outside, f"{run}/link.txt", f"{run}/%00", "/etc/hostname", f"{run}/jobs/a/core.zst"):
            assert fetch(url + key)[0] == 404, key
        for address in (urljoin(url, "/"), urljoin(url, f"/{run}/run.json"), urljoin(url, "/%C3%A9/")):
            assert fetch(address)[0] == 403
        assert [fetch(url, Host=name)[0] for name in ("other.invalid", "localhost:8000")] == [403, 200]
        assert {fetch(f"{url}{run}/run.json", method)[0] for method in ("PUT", "POST", "DELETE")} == {501}
        assert fetch(url, "HEAD")[:2] == (200, b"")
        newer = store_night(folder, -1)
        assert newer.encode() in fetch(url)[1]


def test_what_each_kind_of_argument_shows(folder):
    first = store_night(folder, 1)
    broken = store_night(folder, 0, job("cpu-nightly-ops", verdict="error", interrupted=True))
    shutil.copytree(f"{folder.url}/{first}", "merged")
    shutil.make_archive("merged", "zip", "merged")
    here = os.getcwd()
    expected = {
        "": (folder.url, ""),
        "store/": (folder.url, ""),
        "latest": (folder.url, f"{broken}/report.html"),
        "store/latest": (folder.url, f"{broken}/report.html"),
        first: (folder.url, f"{first}/report.html"),
        f"store/{first}/report.html": (folder.url, f"{first}/report.html"),
        "merged": (f"{here}/merged", "report.html"),
        "merged/run.json": (f"{here}/merged", "report.html"),
        "merged.zip": (f"{here}/merged.zip", "report.html"),
    }
    for text, place in expected.items():
        shown = find_shown(text, Host(store=folder.url), "", print)
        assert (shown.store.url, shown.start) == place, text
    with serving("merged.zip") as url:
        assert fetch(url)[:2] == (200, b"<title>report</title>")


def test_mistakes_are_named(folder):
    with pytest.raises(ConfigError, match="holds no run: give the store"):
        find_shown("", Host(), "", print)
    with pytest.raises(ConfigError, match=r"has no report\.html"):
        find_shown(store_night(folder, 0, ended=False), Host(), folder.url, print)
    with pytest.raises(ConfigError, match="did you mean 'latest'"):
        find_shown("lates", Host(), folder.url, print)
    with serving(folder.url) as url, pytest.raises(ConfigError, match="leave out --port"):
        Viewer(find_shown(folder.url, Host(), "", print), urlsplit(url).port)
