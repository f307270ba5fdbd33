import pytest

from nightrig.report import write_reports
from nightrig.report.text import label
from support.example_runs import HOSTILE, job_of, night, passing, run_of, saturated

pytestmark = pytest.mark.xdist_group("browser")


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's page, which must then log no error and load nothing else."""

    def opened(run, **screen):
        write_reports(run, tmp_path)
        browser.open(tmp_path / "report.html", **screen)
        return browser

    yield opened
    assert not browser.seen("Log.entryAdded", "Runtime.exceptionThrown")
    urls = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert {url for url in urls if not url.startswith("data:")} == {(tmp_path / "report.html").as_uri()}


def listed(page):
    return [test.rpartition("::")[2] for test in page.texts("#rows .id")]


def test_search_and_filters(show):
    page = show(night())
    assert listed(page)[:2] == ["test_layer_norm[a b]", "test_conv"]
    for key in "/SIGs":
        page.press(key, key)
    assert listed(page) == ["test_conv"]
    for status, test in {"known": "test_old", "fixed": "test_mended", "flaky": "test_race"}.items():
        page.click(f".tile[data-status={status}]")
        assert listed(page) == [test]
    page.click("#new [data-group]")
    assert listed(page) == ["test_layer_norm[a b]"]
    page.click("#clear")
    page.evaluate("document.querySelector('[name=outcome]').focus()")
    page.press("s", "s")
    assert listed(page) == ["test_two_chips"]


def test_a_failure_opens_by_keyboard_with_its_evidence(show):
    page = show(night())
    page.evaluate("document.querySelector('#rows summary').focus()")
    page.press("Enter", "\r")
    assert "Traceback: layer_norm differs" in page.texts("#rows pre")
    (command,) = page.texts("#rows code")
    assert command.endswith(" sim-nightly-ops --test 'test_ops.py::TestNorm::test_layer_norm[a b]'")
    page.click("#rows .copy")
    assert page.evaluate("getSelection().toString()") == command
    links = page.evaluate("[...document.links].map(link => link.getAttribute('href'))")
    assert {"jobs/sim-nightly-ops/output.log", "jobs/sim-nightly-ops/crashes/1-001/core.zst"} <= set(links)
    assert len(page.texts(".trend rect")) == 5


@pytest.mark.parametrize("text", ["".join(HOSTILE[:4]), "".join(HOSTILE[4:])], ids=["markup", "controls"])
def test_hostile_text_stays_text(show, text):
    page = show(saturated(text))
    page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
    page.settle()
    assert page.texts("#new .id")[0] == page.texts("#rows .id")[0] == label(text)
    assert len(page.texts("script:not([type]), img, [onerror]")) == 1
    assert "owned" not in page.evaluate("document.title")


def test_a_long_list_is_paged_and_searched_whole(show):
    page = show(run_of(job_of("big", passing(45_000))))
    page.click("#more")
    assert (len(listed(page)), page.texts("#count")) == (200, ["45,000 of 45,000 tests"])
    page.press("/", "/")
    page.call("Input.insertText", text="ADD [44999]")
    assert listed(page) == ["test_add[44999]"]


def test_a_narrow_dark_screen(show):
    page = show(night(), width=360, scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(13, 16, 24)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(245, 246, 249)"


def test_backticks_become_code_and_their_text_stays_text(tmp_path):
    write_reports(run_of(notes=("add `<img src=x>\x1b` to <b>, not `",)), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert r"add <code>&lt;img src=x&gt;\x1b</code> to &lt;b&gt;, not `" in page
    assert r"add `<img src=x>\x1b` to \<b\>, not \`" in (tmp_path / "summary.md").read_text()
