"""The site in Chromium: from a folder, and through `nightrig open`."""

from datetime import timedelta
from pathlib import Path

import pytest
from msgspec.structs import replace

from nightrig.flow.site import update_site
from nightrig.report import write_reports
from nightrig.report.text import label
from nightrig.values import result
from nightrig.values.result import FirstBad, Group
from support.example_runs import HOSTILE, night, saturated
from support.services import wait_for
from support.stored_nights import NOW, job, run_id, serving, store_night

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def show(browser, folder):
    """Opens the site's file, which must then log no error and load nothing else."""
    index = Path(folder.url, "index.html")

    def opened(**screen):
        update_site(folder)
        browser.open(index, **screen)
        return browser

    yield opened
    assert not browser.seen("Log.entryAdded", "Runtime.exceptionThrown")
    urls = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url for url in urls if not url.startswith("data:")} == {index.as_uri()}


def visible(page, selector):
    nodes = f"[...document.querySelectorAll({selector!r})]"
    return page.evaluate(f"{nodes}.filter(node => node.checkVisibility()).map(node => node.innerText.trim())")


def links(page, selector):
    return page.evaluate(f"[...document.querySelectorAll({selector!r})].map(a => a.getAttribute('href'))")


def test_the_last_nights_their_causes_and_tests_on_a_desk_and_on_a_phone(show, folder):
    first_bad = FirstBad(run_id(3), f"{NOW - timedelta(days=3):%Y-%m-%d}", "2.14.0.dev1")
    group = Group("device", ("t.py::broken",), "broken", new=1, id="c1", first_bad=first_bad)
    slow = result.TestResult(r"t.py::test_" + "long_name_" * 12 + r"[\u6a21\u578b]", "passed", "", 90)
    for days in range(32):
        tests = [slow, result.TestResult("t.py::race", "flaky" if days in (2, 9, 31) else "passed", "")]
        npu = job("npu-nightly-ops", "broken", groups=(group,)) if days <= 3 else job("npu-nightly-ops")
        store_night(folder, days, job("cpu-nightly-ops", tests=tests), npu)
    page = show()
    assert visible(page, "h1 .badge, .late") == ["FAIL"]
    cells = "[data-job=npu-nightly-ops] [role=cell] a"
    assert page.texts(cells) == [""] * 26 + ["1"] * 4
    assert links(page, cells) == [
        f"{run_id(days)}/report.html#job=npu-nightly-ops" for days in range(29, -1, -1)
    ]
    assert visible(page, ".cause .age, .cause .title") == ["3 days", "broken"]
    assert links(page, ".cause a") == [f"{run_id(days)}/report.html#cause=c1" for days in (0, 3)]
    assert visible(page, "#flakiest :is(a, b)") == ["t.py::race", "2 of 30 nights"]
    assert visible(page, "#slowest li:first-child :is(a, b)") == [
        slow.id.partition("[")[0] + "[模型]",
        "1m 30s",
    ]
    assert links(page, "#slowest a")[0].endswith("%5B%5Cu6a21%5Cu578b%5D")
    assert len(links(page, "#reports a")) == 32

    page = show(width=360, scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(f"[...document.querySelectorAll('{cells}')].every(a => a.offsetWidth >= 7)")
    background = "getComputedStyle(document.body).backgroundColor"
    dark = page.evaluate(background)
    page.click("#theme")
    assert (dark, page.evaluate(background)) == ("rgb(13, 16, 24)", "rgb(245, 246, 249)")


def test_the_readers_clock_shows_that_a_night_is_overdue(show, folder):
    store_night(folder, 1.45, job("npu-nightly-ops"))
    store_night(folder, 0)
    page = show()
    assert visible(page, "h1 .badge, .late") == ["PASS"]
    page.evaluate("const later = Date.now() + 24 * 3600 * 1000; Date.now = () => later; markOverdue()")
    (notice,) = visible(page, ".late")
    assert notice.startswith("The next night is overdue for npu-nightly-ops. The last one began 2 days ago")
    assert (visible(page, "h1 .badge")[0], page.evaluate("document.title")[:7]) == ("OVERDUE", "overdue")
    assert page.texts("[role=row].overdue .job a") == ["npu-nightly-ops"]


def test_a_store_that_fell_silent_is_overdue_as_it_opens(show, folder):
    store_night(folder, 1.55)
    assert "overdue. The last one began 37 hours ago" in visible(show(), ".late")[0]


def test_hostile_text_stays_text(show, folder):
    text = "".join(HOSTILE[:4]) + HOSTILE[7]
    hostile = saturated(text).jobs[0]
    first_bad = FirstBad(text, "", text)
    groups = tuple(replace(group, id=text, first_bad=first_bad) for group in hostile.groups)
    store_night(folder, 0, replace(hostile, groups=groups))
    page = show()
    assert page.texts("#slowest .id") == [label(text)]
    assert len(page.texts("script, img, [onerror]")) == 1
    assert "owned" not in page.evaluate("document.title")


def test_a_reader_goes_from_the_site_to_a_report_its_log_and_its_core(browser, folder, tmp_path):
    run = store_night(folder, 0, *night().jobs)
    write_reports(replace(night(), id=run, location=f"{folder.url}/{run}"), Path(folder.url, run))
    folder.put(f"{run}/jobs/sim-nightly-ops/output.log", "模型 <b>".encode())
    folder.put(f"{run}/jobs/sim-nightly-ops/crashes/1-001/core.zst", b"memory")
    browser.call("Page.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path / "saved"))
    with serving(folder.url) as url:
        browser.open(url)
        browser.follow(".cause .title")
        assert browser.evaluate("location.hash").startswith("#cause=")
        assert browser.texts("#rows .id")
        browser.click("a[href$='core.zst']")
        wait_for((tmp_path / "saved" / "core.zst").exists, 30)
        assert not browser.seen("Log.entryAdded", "Runtime.exceptionThrown")
        # A log may run no script, so `follow` could not wait for its paint.
        loads = len(browser.seen("Page.loadEventFired"))
        browser.evaluate("document.querySelector('a[href$=\"sim-nightly-ops/output.log\"]').click()")
        while len(browser.seen("Page.loadEventFired")) == loads:
            browser.receive()
        assert browser.texts("body") == ["模型 <b>"]
    assert (tmp_path / "saved" / "core.zst").read_bytes() == b"memory"


def test_a_stored_page_cannot_read_the_rest_of_the_store(browser, folder, tmp_path):
    other, run = store_night(folder, 1), store_night(folder, 0)
    reading = "<body><script>var read = fetch('../%s/run.json').then(() => 'read', () => 'refused')</script>"
    for name in ("report.html", "jobs/a/artifacts/page.html"):
        folder.put(f"{run}/{name}", (reading % other).encode())
    browser.call("Page.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path / "saved"))
    with serving(folder.url) as url:
        browser.open(f"{url}{run}/report.html")
        assert (browser.evaluate("read"), browser.evaluate("origin")) == ("refused", "null")
        browser.call("Page.navigate", url=f"{url}{run}/jobs/a/artifacts/page.html")
        wait_for((tmp_path / "saved" / "page.html").exists, 30)
        assert browser.evaluate("location.pathname").endswith("report.html")
