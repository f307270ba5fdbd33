"""What the site says of a store's runs, and how it is kept up to date."""

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nightrig.cli import main
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow.site import earlier_nights, read_overview, update_site
from nightrig.judge.nights import last_nights
from nightrig.store.folder import FolderStore
from nightrig.values import result
from nightrig.values.plan import Choice, Limits
from nightrig.values.result import Change, Comparison
from nightrig.values.site import ListedRun
from support.stored_nights import job, linked_files, run_id, store_night

RELEASED = Path(__file__).parents[1] / "formats" / "1" / "store"
RELEASED_RUN = "20261225-140043-71f54a"


def latest(store):
    return json.loads(store.get("latest.json"))


def states(overview):
    return {id: night.job.verdict for id, night in overview.current.items()}


def test_runs_that_end_together_are_all_on_the_site(store):
    def end(number):
        run = store_night(store, 0, job(f"chip{number}-nightly-ops"), suffix=f"aa{number}")
        update_site(store)
        return run

    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(end, range(4)))
    assert linked_files(store) == {"latest.json", *(f"{run}/report.html" for run in runs)}
    assert (latest(store)["id"], len(latest(store)["jobs"])) == (runs[-1], 4)


@pytest.mark.parametrize("again", [False, True], ids=["another run", "the same run, reported again"])
def test_a_slow_writer_does_not_undo_a_later_update(bucket, monkeypatch, again):
    headers, put = set(), bucket.put
    bucket._client.meta.events.register("before-send", lambda request, **_: headers.update(request.headers))

    def overtaken(key, data):
        if key == "index.html":
            monkeypatch.setattr(bucket, "put", put)
            store_night(bucket, 1 if again else 0, job("cpu-nightly-ops", "broken"))
            update_site(bucket)
        put(key, data)

    store_night(bucket, 1)
    monkeypatch.setattr(bucket, "put", overtaken)
    update_site(bucket)
    assert (latest(bucket)["id"], latest(bucket)["verdict"]) == (run_id(1 if again else 0), "fail")
    assert b"1 cause of new failures" in bucket.get("index.html")
    assert not [name for name in headers if name.lower().startswith("if-")]


def test_a_browser_shows_the_files_of_a_bucket_and_does_not_keep_them(bucket, s3):
    store_night(bucket, 0)
    update_site(bucket)
    prefix = bucket.url.split("/", 3)[3]
    heads = [
        s3.client.head_object(Bucket=s3.bucket, Key=f"{prefix}/{name}")
        for name in ("index.html", "latest.json")
    ]
    kinds = [(head["ContentType"], head["CacheControl"]) for head in heads]
    assert kinds == [("text/html", "no-cache"), ("application/json", "no-cache")]


def test_only_whole_runs_of_the_matrix_are_nights_and_all_are_listed(folder):
    red = job("cpu-nightly-ops", "broken")
    others = {
        "gate": {"choice": Choice(against="x", backend="@fix")},
        "experiment": {"choice": Choice(patches=("a.patch",))},
        "selection": {"choice": Choice(suites=("ops",))},
        "partial": {"limits": Limits(keywords="conv")},
        "partial, some jobs": {"other_jobs": ("npu-nightly-ops",)},
        "partial, disabled tests": {"rerun_disabled": True},
    }
    for number, plan in enumerate(others.values()):
        store_night(folder, 1, red, suffix=f"b{number}", **plan)
    assert update_site(folder).newest.kind == "selection"
    night = store_night(folder, 2, limits=Limits(budget=3600))
    store_night(folder, 1, job("cpu-nightly-ops", "broken", partial=True), suffix="c", entry=False)
    store_night(folder, 1, job("cpu-nightly-ops", axes={"suite": "ctest"}), suffix="d")
    store_night(folder, 0, ended=False)
    overview = update_site(folder)
    kinds = ["night", *(kind.partition(",")[0] for kind in others), "partial", "imported"]
    assert [run.kind for run in reversed(overview.runs)] == kinds
    assert (latest(folder)["id"], overview.verdict, overview.causes) == (night, "pass", ())
    assert len(linked_files(folder) - {"latest.json"}) == len(kinds)


def test_the_site_warns_of_a_stopped_run_until_its_jobs_have_had_a_night(folder):
    def warned():
        update_site(folder)
        return re.findall(r'notice stopped">.*?>(.*?)</a>, which failed', folder.get("index.html").decode())

    cut = job("npu-nightly-ops", "broken", partial=True)
    first = store_night(folder, 5, cut, limits=Limits(budget=60))
    assert warned() == [first]
    store_night(folder, 4, job("npu-nightly-ops"))
    second = store_night(folder, 3, cut, limits=Limits(budget=60))
    store_night(folder, 2, job("cpu-nightly-ops"))
    assert warned() == [second]
    store_night(folder, 1, job("npu-nightly-ops"))
    assert warned() == []


def test_a_store_with_only_a_gate_has_no_latest(folder):
    store_night(folder, 0, choice=Choice(against="x"))
    update_site(folder)
    assert (b"No night yet" in folder.get("index.html"), folder.get("latest.json")) == (True, None)


def test_the_last_try_is_the_night_and_what_it_mended_is_flaky(folder):
    store_night(folder, 0, job("cpu-nightly-ops", "race"))
    store_night(folder, 0, job("cpu-nightly-ops", "race"), folder="-try9")
    last = store_night(folder, 0, folder="-try10")
    overview = update_site(folder)
    assert (latest(folder)["id"], latest(folder)["folder"]) == (run_id(0), last)
    assert (len(overview.nights), len(overview.runs), overview.verdict) == (1, 3, "pass")
    assert [(each.test, each.retried, each.nights) for each in overview.flakiest] == [("t.py::race", 1, 1)]
    assert earlier_nights(folder, before=run_id(0)) == []


def test_a_device_that_stops_reporting_stays_and_a_removed_job_does_not(folder):
    npu, old = job("npu-nightly-ops", "on the npu"), job("cpu-2.12-ops", "in a removed job")
    store_night(folder, 5, npu, old)
    for days in (4, 3):
        store_night(folder, days, job("cpu-2.13-ops"))
    overview = update_site(folder)
    assert states(overview) == {"cpu-2.13-ops": "pass", "npu-nightly-ops": "fail"}
    assert [cause.title for cause in overview.causes] == ["on the npu"]
    assert (latest(folder)["verdict"], latest(folder)["overall"]) == ("pass", "fail")
    store_night(folder, -26, job("cpu-2.13-ops"))
    assert states(update_site(folder)) == {"cpu-2.13-ops": "pass"}


@pytest.mark.parametrize("other", ["/ci/release.yaml", "/other/matrix.yaml", "/ci/matrix.yaml"])
def test_two_matrices_share_a_store_and_its_nights(folder, other):
    for days in (1, 0):
        store_night(folder, days, job("npu-2.13-timm", "broken"), matrix=other)
        store_night(folder, days, job("npu-nightly-ops"), suffix="bb22")
    overview = update_site(folder)
    assert states(overview) == {"npu-2.13-timm": "fail", "npu-nightly-ops": "pass"}
    assert [len(night) for night in overview.nights] == [2, 2]


def test_a_job_with_no_answer_keeps_its_causes_open(folder):
    store_night(folder, 1, job("npu-nightly-ops", "broken"))
    store_night(folder, 0, job("npu-nightly-ops", verdict="error", reasons=("never reported",)))
    overview = update_site(folder)
    assert (overview.verdict, latest(folder)["id"], len(overview.causes)) == ("error", run_id(0), 1)
    assert (
        f'"{run_id(1)}/report.html#cause={overview.causes[0].id}">broken' in folder.get("index.html").decode()
    )


def test_a_failure_of_one_night_is_a_flake_if_it_repeats_or_nothing_changed(folder):
    failures = {9: ["twice", "fault"], 6: ["twice", "lasts"], 5: ["lasts"], 2: ["unchanged"]}
    for days in range(10, -1, -1):
        tests = [
            result.TestResult(name, "failed", "", since=run_id(6) if days == 5 else "")
            for name in failures.get(days, ())
        ]
        changes = (Change("torch", "1", "2"),) if days > 2 else ()
        store_night(
            folder,
            days,
            job("cpu-nightly-ops", tests=tests, comparison=Comparison(run_id(days + 1), changes)),
        )
    found = [(each.test, each.lone_failures, each.last.id) for each in read_overview(folder).flakiest]
    assert found == [("twice", 2, run_id(6)), ("unchanged", 1, run_id(2))]


def test_nights_keep_each_jobs_runs_apart_and_in_order():
    for seed in range(50):
        draw = random.Random(seed)
        days = sorted(draw.choices(range(10, 28), k=draw.randint(1, 90)))
        runs = [
            ListedRun(
                folder=f"{number:02}",
                id=f"{number:02}",
                started=f"2026-06-{day}",
                kind="night",
                jobs=dict.fromkeys(draw.sample("abcd", draw.randint(1, 3)), ("", "")),
            )
            for number, day in enumerate(days)
        ]
        nights = last_nights(runs)
        assert len(nights) == 30 or sum(map(len, nights)) == len(runs)
        for id in "abcd":
            shown = [[run for run in night if id in run.jobs] for night in nights]
            own, flat = [run for run in runs if id in run.jobs], [run for night in shown for run in night]
            assert max(map(len, shown)) <= 1
            assert flat == own[len(own) - len(flat) :], seed


def test_old_runs_get_entries_once_and_are_then_not_read_again(folder, monkeypatch):
    runs = [store_night(folder, days, entry=False) for days in range(40)]
    read, read_into = [], FolderStore.read_into
    monkeypatch.setattr(
        FolderStore, "read_into", lambda self, key, file: read.append(key) or read_into(self, key, file)
    )
    assert len(update_site(folder).nights) == read.count("run.json") == 30
    assert linked_files(folder) == {"latest.json", *(f"{run}/report.html" for run in runs)}
    read.clear()
    update_site(folder)
    assert (sum(key.startswith("site/runs/") for key in read), "plan.json" in read) == (30, False)
    assert [night.id for night in earlier_nights(folder, before=runs[1])] == runs[31:1:-1]


def test_damaged_files_of_the_site_are_made_again_and_a_damaged_run_is_named(folder):
    first, second = store_night(folder, 1), store_night(folder, 0, entry=False)
    for key in (f"site/runs/{first}.json", "site/list.json", "names/x.json", f"{second}/run.json"):
        folder.put(key, b"{")
    assert [run.kind for run in update_site(folder).runs] == ["unreadable", "night"]
    assert (latest(folder)["id"], b"is not counted here" in folder.get("index.html")) == (first, True)


@pytest.mark.parametrize("name", ["index.html", "latest.json"])
def test_someone_elses_file_is_not_replaced(folder, name):
    store_night(folder, 0)
    folder.put(name, b"ours")
    with pytest.raises(ConfigError, match=f"{name} is not nightrig's"):
        update_site(folder)
    assert folder.get(name) == b"ours"


def test_a_store_of_the_first_release_gets_a_site(folder):
    shutil.copytree(RELEASED, folder.url)
    overview = update_site(folder)
    assert (latest(folder)["id"], states(overview)) == (RELEASED_RUN, {"cpu-none-sample": "fail"})
    assert overview.causes and all(
        cause.id and cause.first_bad.date == "2026-12-25" for cause in overview.causes
    )
    assert all(map(folder.exists, linked_files(folder)))


@pytest.mark.parametrize("error", [InfrastructureError("the store is away"), KeyError("a bug")])
def test_a_failure_of_the_site_costs_no_result_and_the_next_run_repairs_it(
    folder, monkeypatch, capsys, error
):
    put = FolderStore.put

    def failing(self, key, data):
        if key.startswith("site/"):
            raise error
        put(self, key, data)

    shutil.copytree(RELEASED / RELEASED_RUN, "run")
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "put", failing)
        assert main(["report", "run", "--store", folder.url, "--json"]) == 1
    run = json.loads(capsys.readouterr().out)
    assert (run["notes"][-1][:24], run["store_failed"]) == ("the site was not updated", False)
    assert folder.exists(f"{RELEASED_RUN}/run.json") and folder.keys("history")
    assert update_site(folder).newest.id == RELEASED_RUN


def test_latest_is_the_night_of_the_wanted_job_in_each_command(folder, capsys):
    npu = store_night(folder, 1, job("npu-nightly-ops", "broken"))
    cpu = store_night(folder, 0)
    commands = {
        "repro latest npu-nightly-ops": npu,
        "debug latest --job npu-nightly-ops": npu,
        "explain latest npu-nightly-ops --test t": npu,
        "bisect latest npu-nightly-ops --test t --good latest": npu,
        "diff latest/jobs/npu-nightly-ops latest/jobs/npu-nightly-ops": npu,
        "repro latest mistyped": cpu,
        "baseline check latest": cpu,
        "baseline update latest": cpu,
        "name latest v1": cpu,
        "report latest --out merged": cpu,
    }
    for command, run in commands.items():
        main([*command.split(), "--store", folder.url])
        said = {line for line in capsys.readouterr().err.splitlines() if line.startswith("latest is")}
        assert said == {f"latest is the run {run}"}, command
