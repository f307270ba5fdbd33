"""`report.html`, in Chromium and opened from a file unless a test says otherwise."""

import threading
from urllib.parse import urlencode

import pytest
from msgspec.structs import replace

from nightrig.flow.viewer import Shown, Viewer
from nightrig.judge import judge_run
from nightrig.judge.causes import causes_of
from nightrig.report import findings, write_reports
from nightrig.report.issue_text import issue_text, issue_title
from nightrig.report.text import label
from nightrig.store import open_store
from nightrig.values.events import Crash, Result
from nightrig.values.explanation import Explanation, OperatorEvidence
from nightrig.values.host import S3
from nightrig.values.result import Change, FirstBad, Group, TestResult
from support import judging
from support.agent import Attempt
from support.example_runs import HOSTILE, job_of, night, passing, run_of, saturated

pytestmark = pytest.mark.xdist_group("browser")

JOB = "sim-nightly-ops"
NORM, CONV = "test_ops.py::TestNorm::test_layer_norm[a b]", "test_ops.py::test_conv"
OLDER = "20260103-020000-aa11"


def red_night():
    """The example night with history: the numerics began two nights ago, and the crash tonight."""
    run = night()
    *others, job = run.jobs
    known, numerics, crash = job.groups
    then = Change("torch", "2.14.0.dev20260102", "2.14.0.dev20260103")
    older = FirstBad(OLDER, "2026-01-03", then.after, (then,), "20260102-020000-aa11")
    tonight = FirstBad(run.id, "2026-01-05", job.torch, job.comparison.changes, job.comparison.previous)
    groups = (
        replace(known, id="fft"),
        replace(numerics, id="norm", first_bad=older),
        replace(crash, id="conv", first_bad=tonight),
    )
    return with_causes(replace(run, jobs=(*others, replace(job, groups=groups))))


def with_causes(run):
    return replace(run, causes=causes_of(run))


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's page, which must then log no error and load nothing else."""

    def opened(run, folder=tmp_path, place=None, **screen):
        write_reports(run, folder)
        address = (folder / "report.html").as_uri()
        browser.open(f"{address}#{urlencode(place)}" if place else address, **screen)
        return browser

    yield opened
    assert not browser.seen("Log.entryAdded", "Runtime.exceptionThrown")
    urls = {event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")}
    assert all(url.startswith(("data:", tmp_path.as_uri())) for url in urls)


def unfolded(page):
    return [test.rpartition("::")[2] for test in page.texts(".test[open] > summary .id")]


def in_view(page, selector):
    top = page.evaluate(f"document.querySelector('{selector}').getBoundingClientRect().top")
    return 40 <= top < page.evaluate("innerHeight") - 20


def addresses(page, selector):
    return page.evaluate(f"[...document.querySelectorAll('{selector}')].map(a => a.getAttribute('href'))")


def send(page):
    """Opens the page's present address anew, as a colleague would."""
    page.open(page.evaluate("location.href"))


def search(page, words):
    page.evaluate("document.querySelector('[name=search]').select()")
    page.call("Input.insertText", text=words)


def listed(page):
    return [test.rpartition("::")[2] for test in page.texts("#rows .id")]


def test_search_and_filters(show):
    page = show(night())
    assert listed(page)[:2] == ["test_layer_norm[a b]", "test_conv"]
    for key in "/SIGs":
        page.press(key, key)
    assert listed(page) == ["test_conv"]
    for status, test in {"known": "test_old", "fixed": "test_mended", "flaky": "test_race"}.items():
        page.click(f".tile.{status}")
        assert listed(page) == [test]
    page.click("#new .count")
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
    page = show(with_causes(saturated(text)))
    page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
    page.settle()
    assert page.texts("#new .id")[0] == page.texts("#rows .id")[0] == label(text)
    page.click("#new .test .permalink")
    send(page)
    assert page.texts(".target .id") == [label(text)]
    assert len(page.texts("script:not([type]), img, [onerror]")) == 1
    assert "owned" not in page.evaluate("document.title")


def test_a_long_list_is_paged_and_searched_whole(show):
    page = show(run_of(job_of("big", passing(45_000))))
    page.click("#more")
    assert (len(listed(page)), page.texts("#count")) == (200, ["45,000 of 45,000 tests"])
    assert page.evaluate("document.activeElement.querySelector('.id').textContent").endswith("test_add[100]")
    page.reload()
    assert len(listed(page)) == 200
    page.press("/", "/")
    page.call("Input.insertText", text="ADD [44999]")
    assert listed(page) == ["test_add[44999]"]
    page.evaluate("location.hash = 'job=big&test=test_ops.py::test_add[30000]'")
    page.settle()
    assert (unfolded(page), in_view(page, ".target")) == (["test_add[30000]"], True)


def test_a_narrow_dark_screen(show):
    page = show(red_night(), width=360, scheme="dark")
    page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
    page.click("#new .count")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    background = "getComputedStyle(document.body).backgroundColor"
    assert page.evaluate(background) == "rgb(13, 16, 24)"
    page.click("#theme")
    assert page.evaluate(background) == "rgb(245, 246, 249)"


def test_the_address_of_an_open_failure_leads_a_colleague_to_it(show):
    page = show(red_night())
    page.click("[data-cause=conv] .test summary")
    assert page.evaluate("location.hash") == "#" + urlencode({"job": JOB, "test": CONV})
    send(page)
    assert (unfolded(page), in_view(page, "#new .test.target")) == (["test_conv"], True)
    page.click(".target summary")
    page.reload()
    assert unfolded(page) == []


def test_every_cause_has_a_link_even_a_known_one(show):
    page = show(red_night())
    for cause, test in {"conv": "test_conv", "fft": "test_old"}.items():
        page.open(page.evaluate(f"document.querySelector('[data-cause={cause}] header .permalink').href"))
        assert page.evaluate("location.hash") == f"#cause={cause}"
        assert (unfolded(page), in_view(page, ".finding.target")) == ([test], True)
        assert page.evaluate("document.querySelector('.target .body').checkVisibility()")


def test_a_cause_with_no_card_and_a_cause_in_two_jobs(show):
    tests = [TestResult(f"t.py::test_{n}", "failed", "no", status="new") for n in range(70)]
    groups = tuple(
        Group("device", (test.id,), f"error {n}", new=1, id=f"c{n}") for n, test in enumerate(tests)
    )
    run = with_causes(run_of(job_of("a", tests, groups=groups), job_of("b", tests, groups=groups)))
    page = show(run, place={"cause": "c69"})
    assert (listed(page), page.texts("#chip b")) == (["test_69", "test_69"], ["error 69"])
    page.click("#causes a")
    page.click(".target .remark a")
    assert page.evaluate("document.querySelector('.target').closest('.trouble').id") == "new-1"


def test_a_link_to_something_that_is_not_there_says_so(show):
    page = show(red_night(), place={"cause": "<b>gone"})
    assert page.texts("#missing:not([hidden])") == ["No test of this run fails with the cause <b>gone."]
    page.evaluate(f"location.hash = 'job={JOB}&test=nothing&status=odd&rows=-3&open=%ff'")
    page.settle()
    assert page.texts("#missing") == [f"This run has no test nothing in the job {JOB}."]
    assert len(listed(page)) == 31


def test_search_filters_and_open_rows_survive_a_reload_and_back(show):
    page = show(red_night())
    page.click("#job-0 > summary")
    page.click(".tile.new")
    for key in "/ops":
        page.press(key, key)
    page.click("#rows .test:nth-child(1) summary")
    page.click("#rows .test:nth-child(2) summary")

    def state():
        fields = page.evaluate("['search', 'status'].map(name => document.forms[0][name].value)")
        return fields, unfolded(page), page.evaluate("document.querySelector('#job-0').open")

    chosen = (["ops", "new"], ["test_layer_norm[a b]", "test_conv"], True)
    assert state() == chosen
    for leave_and_return in (page.reload, lambda: (page.click(".tile.known"), page.back())):
        leave_and_return()
        assert (state(), in_view(page, "#rows")) == (chosen, True)
    page.back()
    assert state() == (["", "new"], [], True)
    page.evaluate("new Promise(done => { onpopstate = () => done(); history.forward(); })")
    send(page)
    assert state() == chosen


def test_a_failure_shows_the_change_of_its_own_first_bad_night(show, tmp_path):
    run = red_night()
    page = show(run, tmp_path / run.id)
    (older,) = page.texts("[data-cause=norm] .onset")
    assert "2026-01-03" in older and "2.14.0.dev20260102 → 2.14.0.dev20260103" in older
    assert addresses(page, "[data-cause=norm] .onset a") == [f"../{OLDER}/report.html#cause=norm&job={JOB}"]
    assert "dev20260105" not in older + "".join(page.texts(".trouble > .changes"))
    (tonight,) = page.texts("[data-cause=conv] .onset")
    assert "first seen tonight" in tonight and "2.14.0.dev20260104 → 2.14.0.dev20260105" in tonight
    page.click("#rows summary")
    assert page.texts("#rows .onset") == [older]


def test_only_a_page_in_its_store_links_to_the_index(show, tmp_path):
    run = red_night()
    stored = tmp_path / "存储" / run.id
    run = replace(run, location=str(stored))
    assert addresses(show(run, stored), "#index") == ["../index.html"]
    assert addresses(show(run, tmp_path / "download"), "#index, .night[href]") == []


def test_links_and_copying_work_in_the_sandbox_of_nightrig_open(browser, tmp_path):
    write_reports(red_night(), tmp_path)
    with Viewer(Shown(open_store(str(tmp_path), S3()), has_site=False, start="report.html"), 0) as viewer:
        threading.Thread(target=viewer.serve_forever, args=(0.01,), daemon=True).start()
        browser.open(viewer.url)
        browser.click(".tile.known")
        browser.click("#rows summary")
        browser.reload()
        browser.click("#rows .permalink")
        viewer.shutdown()
    assert (unfolded(browser), browser.texts("#rows .permalink")) == (["test_old"], ["Copied"])
    assert not browser.seen("Runtime.exceptionThrown")


def test_an_escaped_id_is_shown_and_found_decoded_and_stays_escaped_in_commands(show):
    escaped = r"t.py::test_load[\u6a21\u578b]"
    page = show(run_of(job_of("job", [*passing(3), TestResult(escaped, "failed", "no", status="new")])))
    assert page.texts("#new .id") == ["t.py::test_load[模型]"]
    for words in ("模型", escaped):
        search(page, words)
        assert listed(page) == ["test_load[模型]"]
    page.click("#rows summary")
    send(page)
    assert [
        command.endswith(f"--test '{escaped}'") for command in page.texts(".trouble code, #rows code")
    ] == [
        True,
        True,
    ]


def test_a_group_s_filter_is_a_chip_that_can_be_removed(show):
    page = show(red_night())
    assert page.texts("#found button:not([hidden])") == []
    page.click("[data-cause=norm] .count")
    search(page, "test_old")
    assert listed(page) == []
    assert page.texts("#found button:not([hidden])") == [
        "Cause: not close\N{MULTIPLICATION SIGN}",
        "Show the 1 that the filters hide",
    ]
    page.click("#chip")
    assert (listed(page), page.texts("#found button:not([hidden])")) == (["test_old"], [])


def test_search_matches_causes(show):
    page = show(red_night())
    found = {"conv_kernel": "test_conv", "dev20260104": "test_conv", "unsupported operator": "test_old"}
    for words, test in (found | {"accuracy": "test_layer_norm[a b]", "wrong stride": "test_mended"}).items():
        search(page, words)
        assert listed(page) == [test], words


def test_a_crashed_row_leads_to_its_stacks_and_to_the_core_of_its_signature(show, tmp_path):
    run = red_night()
    *others, job = run.jobs
    again = TestResult("test_ops.py::test_again", "crashed", "SIGSEGV", status="new", crash="1-002")
    crash = replace(job.crashes[0], name="1-002", test=again.id, core="", native_stack="#0 again_kernel")
    job = replace(job, tests=(*job.tests, again), crashes=(*job.crashes, crash))
    core = tmp_path / "jobs" / JOB / "crashes/1-001/core.zst"
    core.parent.mkdir(parents=True)
    core.write_bytes(bytes(2_340_000))
    page = show(replace(run, jobs=(*others, job)), place={"at": "tests", "job": JOB, "test": again.id})
    assert page.texts("#rows .target pre") == ["in test_conv", "#0 again_kernel"]
    assert page.texts("#rows .core a") == ["Core, 2.3 MB"]
    assert page.evaluate("document.querySelector('#rows .core a').href") == core.as_uri()
    assert page.texts("#rows .core code")[0].endswith(" 1-001")
    assert f"The core is from the same crash in {CONV}." in page.texts("#rows .remark")


def test_a_real_crash_shows_its_place_and_one_short_stack(show, tmp_path):
    source = "import ctypes\ndef test_crash(): ctypes.string_at(0)\n"
    attempt = Attempt(tmp_path / "attempt", {"test_real.py": source}).run()
    (result,) = attempt.all(Result)
    job = judging.judged(judging.attempt({result.id: result}, *attempt.all(Crash)))
    page = show(judge_run("run", [job]), width=360)
    place = "SIGSEGV in string_at (__init__.py)"
    assert page.texts("#new h4, .said") == [place] * 2
    page.click("#rows summary")
    for where in ("#new .test", "#rows"):
        assert page.texts(f"{where} h5") == ["Python stack", "Note"]
        stack = page.texts(f"{where} pre")[0]
        _, first, second, rest = stack.splitlines()
        assert first.startswith('  File "ctypes/__init__.py", line')
        assert second == '  File "test_real.py", line 2 in test_crash'
        assert rest.endswith("of the test runner")
    assert page.evaluate(
        "[...document.querySelectorAll('#rows pre')].every(n => n.scrollWidth <= n.clientWidth)"
    )


def test_a_row_keeps_a_message_that_says_more_than_the_signal(show):
    test = TestResult("t.py::t", "crashed", "rank 1 ended with SIGSEGV", status="new", crash="1")
    crash = Crash("1", "SIGSEGV", "SIGSEGV in reduce", test.id)
    group = Group("crash", (test.id,), crash.signature, new=1)
    page = show(run_of(job_of("job", [test], crashes=(crash,), groups=(group,))))
    assert page.texts("#new h4, .said") == [crash.signature, test.message, test.message]


def test_no_traceback_is_shown_twice(show):
    message = "Caught in a worker. Traceback (most recent call last):\n  in <Loader at 0x7f02>\nOSError: no"
    tries = tuple(
        Result("t.py::t", "failed", 0, message, message.replace("7f02", n)) for n in ("7f00", "7f01")
    )
    test = TestResult("t.py::t", "failed", message, 0, "new", message, f"before\n{message}\n", earlier=tries)
    page = show(run_of(job_of("job", [test])))
    page.click("#rows summary")
    for where in ("#new", "#rows"):
        assert page.texts(f"{where} pre") == [message, "before", *["The same as above."] * 2]


def test_a_message_stands_above_its_traceback_only_if_that_is_long(show):
    message, detail = "not close\nworst: 3", "t.py:1: in t\nE   not close\nE   worst: 3"
    details = {"t.py::short": detail, "t.py::long": "    f()\n" * 30 + detail}
    tests = [TestResult(id, "failed", message, 0, "new", text) for id, text in details.items()]
    assert show(run_of(job_of("job", tests))).texts("#new h5") == ["Traceback", "Message", "Traceback"]


def test_a_cause_s_issue_text_is_copied_whole(show):
    run = red_night()
    cause = next(cause for cause in run.causes if cause.id == "conv")
    page = show(run)
    page.click("[data-cause=conv] .issue summary")
    assert page.texts("[data-cause=conv] .issue code") == [issue_title(cause)]
    page.evaluate(
        "addEventListener('copy', event => window.copied = event.clipboardData.getData('text/plain'))"
    )
    page.click("[data-cause=conv] .issue pre + .copy")
    assert page.evaluate("window.copied") == issue_text(run, cause, findings.views(run))


def test_a_cause_holds_the_script_of_its_faulty_operator(show):
    run = red_night()
    *others, job = run.jobs
    evidence = OperatorEvidence("native_layer_norm", "wrong", script="import torch")
    found = Explanation(test=NORM, kind="operator", operators=(evidence.operator,), evidence=(evidence,))
    page = show(replace(run, jobs=(*others, replace(job, explanations=(found,)))))
    assert page.texts(".operator pre") == page.texts("[data-cause=norm] .operator pre") == ["import torch"]
    assert page.texts(".operator summary b") == ["native_layer_norm is wrong"]


def test_fixed_and_vanished_tests_tables_and_an_error_job(show):
    page = show(red_night(), place={"job": JOB, "test": "test_ops.py::test_gone"})
    assert (page.texts("#vanished .target .id"), in_view(page, ".target")) == (
        ["test_ops.py::test_gone"],
        True,
    )
    assert page.texts("#fixed li .muted") == [f"{JOB} (simulated) · was: wrong stride"]
    page.click("#fixed .id")
    assert (unfolded(page), page.texts("#rows .target .tag")) == (["test_mended"], ["fixed"])
    assert page.texts("#tables [open] td") == ["resnet18", "3.1x", "bert", "0.9x"]
    page.click(".cell.error")
    assert in_view(page, "#new-1") and page.texts("#new-1 :is(.badge, .notice)") == [
        "error",
        "never reported",
    ]
    assert page.texts("#new-1 .command") == []


def test_a_flaky_test_names_the_leak_that_failed_it(show):
    leak = "t.py::test_big kept 900 MiB"
    failed = Result("t.py::test_next", "failed", 0, "out of memory", leak=leak)
    page = show(
        run_of(job_of("job", [TestResult(failed.id, "flaky", "", status="flaky", earlier=(failed,))]))
    )
    assert leak in page.texts("#flaky li")[0]
    search(page, "test_big")
    assert page.texts("#rows .said") == [f"a leak: {leak}"]


def test_a_cancelled_run_is_not_shown_as_green_or_as_failures(show):
    tests = [*passing(2), TestResult("t.py::test_late", "not_run", "cancelled")]
    job = job_of("job", tests, verdict="error", interrupted=True, reasons=("it was cancelled",))
    page = show(run_of(job, cancelled=True, notes=("to go on: `nightrig run --resume runs/1`",)))
    assert page.texts("h1 .badge") == ["CANCELLED"] and page.evaluate("document.title").startswith(
        "CANCELLED"
    )
    assert page.texts("main > .notice code") == ["nightrig run --resume runs/1"]
    assert (page.texts(".finding"), page.texts("#rows .outcome")) == ([], ["passed", "passed", "not run"])


def test_backticks_become_code_and_their_text_stays_text(tmp_path):
    write_reports(run_of(notes=("add `<img src=x>\x1b` to <b>, not `",)), tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert r"add <code>&lt;img src=x&gt;\x1b</code> to &lt;b&gt;, not `" in page
    assert r"add `<img src=x>\x1b` to \<b\>, not \`" in (tmp_path / "summary.md").read_text()
