"""A cause's id and first bad night, through the judge and the history in a store."""

import datetime
import json

import pytest
from msgspec.structs import replace

from nightrig.flow.culprits import BisectedTest, Culprits, with_culprits
from nightrig.flow.planning import save_history
from nightrig.flow.run_folder import RunFolder
from nightrig.judge import judge_job, judge_run
from nightrig.judge.baselines.reading import parse_baseline
from nightrig.judge.causes import changes_between, open_causes, summary_of, with_proved_fixes
from nightrig.judge.history import record_of
from nightrig.judge.triage import cause_id, load_rules
from nightrig.report import findings, markdown
from nightrig.report.terminal import print_summary
from nightrig.store.folder import FolderStore
from nightrig.store.records import write_history
from nightrig.values.events import Begin, Exit, Result
from nightrig.values.explanation import Explanation, OperatorEvidence
from nightrig.values.plan import Plan, Planned
from nightrig.values.result import Change, FirstBad
from support.judging import attempt, judged, lock_of

LOST = [Begin(attempt="a1"), Exit(error="the runner was lost")]
NOT_CLOSE = "AssertionError: Tensor-likes are not close!"


def run_id(day):
    return f"202603{day:02}-020000-abcdef"


def results(**messages):
    """Each test passes, is skipped, or fails with the given error."""
    return attempt(
        {
            test: text if text in ("passed", "skipped") else Result(test, "failed", message=text)
            for test, text in messages.items()
        }
    )


class Nights:
    """Judges one job on successive days, with the history that a run would save. torch changes every day."""

    def __init__(self, folder):
        self.folder, self.store, self.day = folder, FolderStore(folder / "store"), 0

    def __call__(self, events, baseline="", culprits=None):
        self.day += 1
        lock, id = replace(lock_of(), torch=f"2.14.0.dev{self.day}"), run_id(self.day)
        folder, planned = RunFolder(self.folder / id), Planned(lock.job, lock.axes)
        folder.job(lock.job).write_lock(lock)
        lock = folder.lock(lock.job)
        save_history(folder, Plan(id=id, started="", jobs=(planned,)), planned, self.store)
        job = judge_job(
            lock.job,
            lock.axes,
            lock,
            events,
            rules=load_rules(None),
            today=datetime.date(2026, 3, self.day),
            baseline=parse_baseline(baseline.encode(), "baseline.yaml") if baseline else None,
            history=folder.history(lock.job),
            run=id,
        )
        job = with_culprits(job, Culprits(by_test=culprits or {}))
        write_history(self.store, record_of(id, job, lock))
        return judge_run(id, [job])

    def as_first_release(self):
        for key in self.store.keys("history/"):
            record = json.loads(self.store.get(key))
            del record["causes"], record["first_bad"]
            self.store.put(key, json.dumps(record).encode())


@pytest.fixture
def night(tmp_path):
    return Nights(tmp_path)


def first_bad(day):
    change = Change("torch", f"2.14.0.dev{day - 1}", f"2.14.0.dev{day}")
    return FirstBad(run_id(day), f"2026-03-{day:02}", change.after, (change,), run_id(day - 1))


def test_an_id_is_the_same_in_every_job_and_every_release():
    jobs = [
        judged(results(t=f"OSError: /tmp/{number}/x is {number} bytes"), lock_of(device))
        for number, device in enumerate(["cpu", "npu"])
    ]
    (cause,) = judge_run("run", jobs).causes
    assert (cause.jobs, cause.tests, cause.first_bad) == (tuple(job.id for job in jobs), 2, None)
    assert cause_id("") == "e3b0c44298"


@pytest.mark.parametrize("upgraded_after", [0, 3, 18])
def test_the_first_bad_night_outlasts_the_nights_that_are_read(night, upgraded_after):
    night(results(t="passed"))
    for day in range(2, 21):
        (cause,) = night(results(t="ValueError: a")).causes
        assert cause.first_bad == first_bad(2)
        if day == upgraded_after:
            night.as_first_release()


@pytest.mark.parametrize(
    ("between", "day"),
    [(LOST, 2), (results(t="skipped", u="passed"), 2), (results(t="passed"), 4)],
    ids=["no answer", "skipped", "passed"],
)
def test_only_a_pass_ends_a_cause(night, between, day):
    night(results(t="passed"))
    (before,) = night(results(t="ValueError: a")).causes
    night(between)
    (after,) = night(results(t="ValueError: a")).causes
    assert (after.id, after.first_bad) == (before.id, first_bad(day))


def test_a_test_that_fails_in_another_way_has_a_new_first_bad_night(night):
    night(results(t="ValueError: a"))
    assert night(results(t="KeyError: b")).causes[0].first_bad == first_bad(2)


def test_new_failures_are_not_dated_by_known_ones_with_the_same_message(night):
    baseline = "format: 1\nknown:\n  - {tests: [old], reason: reported}\n"
    night(results(old="ValueError: a", fresh="passed"), baseline)
    for _ in range(2):
        run = night(results(old="ValueError: a", fresh="ValueError: a"), baseline)
        (view,) = findings.views(run)
        assert view.new[0].first_bad == run.causes[0].first_bad == first_bad(2)
        assert view.known[0].first_bad.run == run_id(1)


def test_a_culprit_stays_with_its_cause_and_is_not_claimed_for_later_tests(night):
    night(results(t="ValueError: a", u="passed"), culprits={"t": BisectedTest("torch: ...")})
    assert night(results(t="ValueError: a", u="passed")).causes[0].culprit == "torch: ..."
    grown = night(results(t="ValueError: a", u="ValueError: a"))
    assert grown.causes[0].culprit == f"for the tests that failed before run {run_id(3)}: torch: ..."
    night(results(t="passed", u="passed"))
    assert night(results(t="ValueError: a", u="passed")).causes[0].culprit == ""


def test_reports_show_the_change_of_each_failure_s_own_first_bad_night(night, tmp_path, capsys):
    def reports(run):
        print_summary(run, tmp_path)
        summary = markdown.summary(run, findings.views(run)).replace("\\>", ">").replace("**", "").lower()
        return capsys.readouterr().out, summary

    night(results(t="passed", u="passed"))
    for text in reports(night(results(t="ValueError: a", u="passed"))):
        assert "since: first seen tonight" in text and text.count("dev1 -> 2.14.0.dev2") == 1
    for text in reports(night(results(t="ValueError: a", u="passed"))):
        assert "2026-03-02, torch 2.14.0.dev2" in text and "dev1 -> 2.14.0.dev2" in text
        assert "dev2 -> " not in text and "first seen" not in text
    for text in reports(night(results(t="ValueError: a", u="KeyError: b"))):
        tonight, older = text.split("2026-03-02")
        assert "first seen tonight" in tonight and "dev3 -> " in tonight and "dev3 -> " not in older


def test_reports_give_the_scripts_of_new_failures_and_do_not_ask_to_explain_them(tmp_path, capsys):
    def reports(*explained):
        found = tuple(
            Explanation(
                test=name,
                kind="operator",
                operators=(name,),
                evidence=(OperatorEvidence(name, "wrong", script=f"call_{name}()"),),
            )
            for name in explained
        )
        job = judged(results(norm=NOT_CLOSE, gelu=NOT_CLOSE), baseline="known: {tests: norm}")
        run = judge_run("run", [replace(job, explanations=found)])
        print_summary(run, tmp_path)
        return capsys.readouterr().out, markdown.summary(run, findings.views(run))

    for text in reports("norm"):
        assert "nightrig explain" in text and "call_norm" not in text and "operator explains" not in text
    for text in reports("norm", "gelu"):
        assert "outside its tolerance" in text and "nightrig explain" not in text
        assert (
            "1 operator explains 1 of 1 failure" in text and "call_gelu" in text and "call_norm" not in text
        )


def test_people_read_decoded_ids_and_commands_keep_the_escapes(night, tmp_path, capsys):
    run = night(results(**{r"t.py::t[\u6a21\u578b]": "ValueError: a"}))
    print_summary(run, tmp_path)
    for text in (capsys.readouterr().out, markdown.summary(run, findings.views(run))):
        assert "t.py::t[模型]" in text and r"--test 't.py::t[\u6a21\u578b]'" in text


def summaries(*nights):
    """Each night gives the events of its jobs, by device."""
    return [
        summary_of(judge_run(run_id(day), [judged(events, lock_of(name)) for name, events in jobs.items()]))
        for day, jobs in enumerate(nights, 1)
    ]


GOOD, BAD = results(t="passed", u="passed"), results(t="ValueError: a", u="passed")
WORSE = results(t="ValueError: a", u="ValueError: a")
ALL_SKIPPED = results(t="skipped")


@pytest.mark.parametrize(
    ("nights", "changed"),
    [
        ([{"a": GOOD}], []),
        ([{"a": BAD}], ["new"]),
        ([{"a": BAD}, {"a": BAD}], []),
        ([{"a": BAD}, {"a": WORSE}], ["spread"]),
        ([{"a": WORSE}, {"a": BAD}], []),
        ([{"a": BAD, "b": GOOD}, {"a": BAD, "b": BAD}], ["spread"]),
        ([{"a": BAD, "b": BAD}, {"a": BAD, "b": GOOD}], []),
        ([{"a": BAD}, {"a": LOST}], ["troubled"]),
        ([{"a": BAD}, {"a": LOST}, {"a": LOST}], []),
        ([{"a": BAD}, {"a": LOST}, {"a": BAD}], ["recovered"]),
        ([{"a": BAD}, {"a": LOST}, {"a": GOOD}], ["fixed", "recovered"]),
        ([{"a": BAD, "b": BAD}, {"a": GOOD, "b": LOST}], ["troubled"]),
        ([{"a": BAD}, {"b": GOOD}], []),
        ([{"a": BAD}, {"b": GOOD}, {"a": BAD}], []),
        ([{"a": GOOD}, {"a": ALL_SKIPPED}], ["troubled"]),
    ],
)
def test_what_counts_as_a_change(nights, changed):
    *earlier, last = summaries(*nights)
    changes = changes_between(earlier, last)
    assert [name for name in changes.__struct_fields__ if getattr(changes, name)] == changed
    assert bool(changes) == bool(changed)


BAD_FILE = results(**{"t.py": "ImportError: a", "u": "passed"})


@pytest.mark.parametrize(
    ("earlier", "tonight", "fixed", "gone"),
    [
        ([{"a": BAD}, {"b": BAD}], {"a": GOOD}, ["a"], []),
        ([{"a": BAD, "b": BAD}], {"a": GOOD, "b": GOOD}, ["a", "b"], []),
        ([{"a": BAD, "b": BAD}], {"a": results(t="skipped", u="passed"), "b": GOOD}, [], ["a", "b"]),
        ([{"a": BAD_FILE}], {"a": results(**{"t.py::t": "passed", "t.py::u": "skipped"})}, ["a"], []),
        ([{"a": BAD_FILE}], {"a": results(u="passed")}, [], ["a"]),
    ],
    ids=["another run still has it", "both jobs", "skipped in one job", "a file loads", "a file is removed"],
)
def test_a_fix_needs_a_pass_and_names_its_jobs(earlier, tonight, fixed, gone):
    run = judge_run(run_id(9), [judged(events, lock_of(name)) for name, events in tonight.items()])
    changes = with_proved_fixes(changes_between(summaries(*earlier), summary_of(run)), run)
    devices = [[job[0] for cause in each for job in cause.jobs] for each in (changes.fixed, changes.gone)]
    assert devices == [fixed, gone]


def test_a_cause_stays_open_while_its_job_gives_no_answer():
    (cause,) = open_causes(summaries({"a": GOOD}, {"a": BAD}, {"a": BAD}, {"a": LOST}))
    assert cause.first_bad.run == run_id(2)
    assert open_causes(summaries({"a": BAD}, {"a": LOST}, {"a": GOOD})) == ()
