"""Messages, the alarm on silence and the relay's file, through `report`'s judge and publisher."""

import functools
import json
import os
import re
from datetime import UTC, datetime, timedelta

import pytest
import yaml
from msgspec.structs import replace

from nightrig.cli import main
from nightrig.config.project import Project
from nightrig.errors import InfrastructureError
from nightrig.flow.channels import open_channels
from nightrig.flow.report import report
from nightrig.flow.run_folder import RunFolder
from nightrig.judge import judge_run
from nightrig.judge.causes import changes_between, summary_of
from nightrig.prepare.variables import inherited
from nightrig.report.message import message_of
from nightrig.store import s3 as s3_store
from nightrig.values.events import Begin, Exit, Result, event_line
from nightrig.values.host import Host
from nightrig.values.plan import Choice, Limits, Plan, Planned
from support.judging import attempt, judged, lock_of
from support.receiver import Receiver

pytestmark = pytest.mark.xdist_group("apprise")  # Apprise takes a second to load its plugins.

TOKEN = "s3cr3tT0ken"
LOST = None


@pytest.fixture
def receiver(monkeypatch):
    with Receiver() as server:
        monkeypatch.setenv("HOOK", f"json://{server.address}/{TOKEN}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def events(errors):
    """Three tests pass, but for those that have an error, or "skipped"."""
    if errors is LOST:
        return [Begin(attempt="a1"), Exit(error="the runner was lost")]
    failed = {
        test: text if text == "skipped" else Result(test, "failed", message=text)
        for test, text in errors.items()
    }
    return attempt(dict.fromkeys("abc", "passed") | failed)


class Nights:
    """Makes the folder of one night after another, and reports it. The 30th night began a day ago."""

    def __init__(self, path, store=""):
        self.path, self.store, self.day = path, store or str(path / "store"), 0
        settings = {"store": self.store, "notify": ["$HOOK"], "site_url": "http://127.0.0.1:9/ci/"}
        (path / "nightrig.yaml").write_text(yaml.safe_dump(settings))

    def __call__(self, plan=None, **jobs):
        self.day += 1
        self.began = datetime.now(UTC) - timedelta(days=31 - self.day)
        return self.again(plan, **jobs)

    def again(self, plan=None, try_id="", **jobs):
        """With a `try_id`, it is a further try of the last night."""
        id = f"{self.began:%Y%m%d-%H%M%S}-abcdef"
        self.folder = folder = RunFolder(self.path / f"{id}{try_id}")
        planned = []
        for device, errors in jobs.items():
            lock = replace(lock_of(device), torch=f"2.14.0.dev{self.day}", torch_commit=f"{self.day:040}")
            folder.job(lock.job).write_lock(lock)
            folder.store.put(f"jobs/{lock.job}/events.jsonl", b"".join(map(event_line, events(errors))))
            planned.append(Planned(lock.job, lock.axes))
        started = self.began.isoformat(timespec="seconds")
        folder.write_plan(Plan(id=id, started=started, jobs=tuple(planned), try_id=try_id, **plan or {}))
        return self.report()

    def report(self, folder=None):
        paths = [str((folder or self.folder).path)]
        run, _, self.code = report(Project(self.path), paths, "", None, self.store, print)
        return run


@pytest.fixture
def night(tmp_path, receiver, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Nights(tmp_path)


A, B = {"a": "ValueError: cannot add 3 rows"}, {"b": "KeyError: 'conv'"}
MONTH = {
    # The first day of each state, the errors on cpu and npu, and the title of that day's message.
    1: ({}, {}, ""),
    3: ({}, A, "FAIL: 1 new cause"),
    6: (A, A, "FAIL: 1 cause in more tests"),
    8: (A, LOST, "FAIL: 1 job with no answer"),
    9: ({}, LOST, ""),
    11: ({}, A, "FAIL: 1 job recovered"),
    21: (B, {}, "FAIL: 1 new cause, 1 fixed cause"),
    23: ({"b": "skipped"}, {}, "PASS: 1 cause gone"),
    25: ({}, {"a": "ValueError: cannot add 7 rows"}, "FAIL: 1 new cause"),
    29: ({}, {}, "PASS: 1 fixed cause"),
}


def test_thirty_nights_into_s3_give_one_message_for_each_change(tmp_path, s3, receiver, monkeypatch):
    monkeypatch.setattr(s3_store, "_connect", functools.cache(s3_store._connect))  # It saves ten seconds.
    night = Nights(tmp_path, f"s3://{s3.bucket}/month")
    runs, messages, pages = {}, {}, {}
    for day in range(1, 31):
        cpu, npu, _ = MONTH[max(start for start in MONTH if start <= day)]
        runs[day] = night(cpu=cpu, npu=npu)
        if day in (3, 29):
            night.report()
        if received := receiver.take():
            (messages[day],) = received
        if day in (2, 3, 9, 20, 21, 27, 30):
            pages[day] = s3.read("month/index.html").decode()
            assert json.loads(s3.read("month/latest.json"))["id"] == runs[day].id
    titles = {day: text.partition("\n")[0] for day, text in messages.items()}
    assert titles == {day: f"nightrig {title}" for day, (_, _, title) in MONTH.items() if title}

    (first,), (late,), (returned,) = (runs[day].causes for day in (3, 20, 25))
    assert first.id == late.id == returned.id
    assert (late.first_bad, late.first_bad.run) == (first.first_bad, runs[3].id)
    assert returned.first_bad.run == runs[25].id
    assert "changed: torch 2.14.0.dev24 to 2.14.0.dev25" in messages[25]
    assert f"http://127.0.0.1:9/ci/{runs[25].id}/report.html#cause={first.id}" in messages[25]
    assert f"FIXED [{first.id}]" in messages[21]
    assert f"## Cause {first.id}" in s3.read(f"month/{runs[25].id}/issues.md").decode()
    for key in s3.keys("month/notified/") + s3.keys(f"month/{runs[3].id}/"):
        assert TOKEN.encode() not in s3.read(key)

    # The site: each cell of the matrix, and the cause's age. On day 9 only a job with no answer has it.
    cells = re.findall(r'<a class="(pass|fail|error)" href="([^"/]+)/report.html#job=([^"]+)"', pages[30])
    assert sorted(cells) == sorted((job.verdict, run.id, job.id) for run in runs.values() for job in run.jobs)
    age = rf'data-cause="{first.id}">\s*<span class="age">([^<]+)'
    ages = [re.findall(age, page) for page in pages.values()]
    assert ages == [[], ["last night"], ["6 days"], ["17 days"], [], ["2 days"], []]


@pytest.mark.parametrize(
    "plan",
    [{"choice": Choice(backend="1.0")}, {"limits": Limits(keywords="a")}, {"choice": Choice(suites=("x",))}],
    ids=["other code", "-k", "--suite"],
)
def test_a_run_that_is_no_night_sends_nothing_and_hides_nothing(night, receiver, plan):
    night(cpu={})
    night(plan, cpu=A)
    assert receiver.take() == []
    night(cpu=A)
    assert len(receiver.take()) == 1


def test_a_budget_that_was_not_reached_hides_no_job_without_an_answer(night, receiver):
    run = night({"limits": Limits(budget=3600)}, cpu=A, npu=LOST)
    (message,) = receiver.take()
    assert message.startswith("nightrig FAIL: 1 new cause, 1 job with no answer\n")
    assert not any("not a night" in note for note in run.notes)


def test_an_old_night_that_is_reported_again_sends_nothing(night, receiver, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("HOOK", "")
        night(cpu=A)
        old = night.folder
        night(cpu={})
    night.report(old)
    assert receiver.take() == []


def test_a_further_try_sends_only_what_it_adds(night, receiver):
    night(cpu=A, npu=LOST)
    night.again(try_id="2", cpu=A, npu=LOST)
    assert len(receiver.take()) == 1
    night.again(try_id="3", cpu=A, npu={})
    assert [text.partition("\n")[0] for text in receiver.take()] == ["nightrig FAIL: 1 job recovered"]


@pytest.mark.parametrize("retry", ["report", "next night"])
def test_a_failed_delivery_is_reported_and_made_up_for(night, receiver, retry):
    night(cpu=A)
    receiver.answer = (500, TOKEN.encode())
    run = night(cpu={})
    (note,) = run.notes
    assert (run.verdict, night.code) == ("pass", 0)
    assert "was not delivered" in note and "HTTP 500" in note and TOKEN not in note
    receiver.answer, receiver.bodies = (200, b""), []
    for _ in range(2):
        night.report() if retry == "report" else night(cpu={})
    assert [text.partition("\n")[0] for text in receiver.take()] == ["nightrig PASS: 1 fixed cause"]


@pytest.mark.parametrize(
    ("address", "error"),
    [("$UNSET_HOOK", "needs the variable UNSET_HOOK"), (f"slak://{TOKEN}", "is not a valid Apprise URL")],
)
def test_a_night_does_not_start_with_an_address_that_cannot_work(project, address, error, capsys):
    project.suite("a", "def test_a(): pass")
    project.matrix("a")
    project.settings(notify=[address])
    out = project.path / "out"
    assert main(["run", "--runtime=local", f"--matrix={project.path}", f"--out={out}"]) == 2
    said = capsys.readouterr().err
    assert f"address 1 of `notify` {error}" in said and TOKEN not in said and not out.exists()


def test_a_machine_without_the_addresses_runs_a_saved_plan_and_report_sends(project, receiver):
    project.suite("a", "def test_a(): assert 0")
    project.matrix("a")
    project.settings(notify=["$ONLY_FOR_REPORT"], store="store")
    assert project.nightrig("plan", "--out=plan").code == 0
    run = project.run("--plan=plan", "--out=night")
    assert (run.code, receiver.take()) == (1, []) and "no message was sent" in run.err, run
    assert project.nightrig("report", "night", env={"ONLY_FOR_REPORT": os.environ["HOOK"]}).code == 1
    assert len(receiver.take()) == 1


def test_variables_hold_addresses_and_reach_no_job(monkeypatch):
    values = {"TWO": "json://127.0.0.1:9/a\n json://127.0.0.1:9/b\n", "PART": "c", "OFF": "", "OTHER": "1"}
    for name, value in values.items():
        monkeypatch.setenv(f"MY_{name}", value)
    notify = ("$MY_TWO", "json://127.0.0.1:9/${MY_OFF}", "json://127.0.0.1:9/${MY_PART}")
    host = Host(notify=notify, forward=("MY_*",), secrets=("MY_TWO",))
    channels, errors = open_channels(host)
    assert {each.key: each.service.fullpath for each in channels} == {"1": "/a", "1-2": "/b", "3": "/c"}
    assert (errors, inherited(host)) == ([], {"MY_OTHER": "1"})


SERVICES = {
    # The address, the attribute that holds the service's own host, and an answer that refuses.
    "slack": ("slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", "webhook_url", (403, b"invalid_token")),
    "feishu": ("feishu://abc123", "notify_url", (200, b'{"code": 19024}')),
    "dingtalk": ("dingtalk://abc123", "notify_url", (200, b'{"errcode": 310000}')),
    "wecom": ("wecombot://abc123", "api_url", (200, b'{"errcode": 93000}')),
}
PAGING = '<!channel> <@U1> &lt;!here&gt; @everyone @all <at user_id="all"></at> '


@pytest.mark.parametrize("name", SERVICES)
def test_each_service_gets_a_short_message_that_pages_nobody_and_its_refusal_is_seen(receiver, name):
    address, attribute, refusal = SERVICES[name]
    (channel,), _ = open_channels(Host(notify=(address,)))
    assert getattr(channel.service, attribute).startswith("https://")
    setattr(channel.service, attribute, f"http://{receiver.address}/hook")
    channel.service.request_rate_per_sec = 0
    errors = {f"t{n}": f"{'E' * n}Error: {PAGING}{'模型' * 200}" for n in range(1, 40)}
    run = judge_run("run", [judged(events(errors), lock_of("<@U2>"))])
    night = summary_of(run)
    message = message_of(run, night, changes_between([], night))

    receiver.answer = (200, b"ok" if name == "slack" else b'{"code": 0, "errcode": 0}')
    channel.send(*message, is_bad=True)
    (body,) = receiver.bodies
    text = json.dumps(json.loads(body), ensure_ascii=False)
    assert "39 new causes" in text and "模型" in text and "more in the report" in text
    assert not re.search("[<>@]" + ("|&lt;" if name == "slack" else ""), text)
    assert len("\r\n".join(message).encode()) <= 2048 and len(body) < 20_000

    receiver.answer = refusal
    with pytest.raises(InfrastructureError, match=r"HTTP 403|the code (19024|310000|93000)"):
        channel.send(*message, is_bad=True)


def test_the_alarm_on_silence(night, capsys):
    def stale(*words):
        return main(["history", *words, "--stale", "36h"])

    assert stale() == 1 and "holds no night" in capsys.readouterr().out
    night.day = 28
    night(cpu={}, npu={})
    assert stale() == 1 and main(["history", "--stale", "3d"]) == 0
    night({"limits": Limits(keywords="a")}, cpu={})
    assert stale() == 1
    night(cpu=A)
    assert (stale(), stale("cpu-nightly-smoke"), stale("npu-nightly-smoke"), stale("typo")) == (1, 0, 1, 1)


def test_the_alarm_reads_a_history_that_has_no_runs(night):
    night.day = 29
    night(cpu={})
    (night.path / "only").mkdir()
    (night.path / "store/history").rename(night.path / "only/history")
    assert [main(["history", "--store=only", "--stale", limit]) for limit in ("36h", "12h")] == [0, 1]


@pytest.mark.parametrize(("plan", "commits"), [({}, [f"{1:040}"]), ({"choice": Choice(backend="1.0")}, [])])
def test_report_writes_the_relay_s_inputs_only_for_a_night(night, plan, commits):
    night(plan, npu=A)
    assert main(["report", str(night.folder.path), "--relay=relay.json"]) == 1
    assert [each["delivery-id"] for each in json.loads((night.path / "relay.json").read_text())] == commits
