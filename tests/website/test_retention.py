"""`clean --store`."""

import os

import pytest

from nightrig.cache.builds import BuildRecord
from nightrig.cli import main
from nightrig.errors import InfrastructureError
from nightrig.flow.retention import apply_retention
from nightrig.flow.site import update_site
from nightrig.store.folder import FolderStore
from nightrig.values.base import encode
from nightrig.values.device import Device
from nightrig.values.lock import Lock, Wheel
from nightrig.values.plan import Choice
from nightrig.values.suite import Suite
from support.stored_nights import job, linked_files, run_id, store_night

CORE = "jobs/cpu-nightly-ops/crashes/1-1/core.zst"
DAY = 86400


def wheel(letter):
    return Wheel("torch", "1.dev1", "torch.whl", letter * 64, "torch")


def with_files(store, run, wheels=""):
    """Gives the run a core, an artifact that looks like one, and a lock whose wheels are in the store."""
    lock = Lock(
        job="a",
        axes={},
        settings={},
        suite=Suite(pytest=()),
        device=Device(type="cpu"),
        wheels=tuple(map(wheel, wheels)),
    )
    store.put(f"{run}/jobs/a/lock.json", encode(lock))
    for key in (
        f"{run}/{CORE}",
        f"{run}/jobs/a/artifacts/data.zst",
        *(f"blobs/{each * 64}" for each in wheels),
    ):
        store.put(key, b"data")
    return run


def clean(store, *words):
    return main(["clean", "--store", store.url, *words])


def runs_in(store):
    return {name for name in store.folders() if name[0].isdecimal()}


def test_cores_go_first_then_runs_and_what_is_kept_stays_whole(store, capsys):
    named = with_files(store, store_night(store, 300), "a")
    expired = with_files(store, store_night(store, 200, job("cpu-nightly-ops", "broken")), "abc")
    never_merged = with_files(store, store_night(store, 150, folder="/parts/1of2", entry=False, part="1of2"))
    middle = with_files(store, store_night(store, 20), "c")
    newest = with_files(store, store_night(store, 0))
    theirs = [
        "notes.txt",
        f"blobs/{'d' * 64}",
        "20200101-000000-backup/db.sql",
        f"other/{expired}/run.json",
        f"{expired}/notes.txt",
    ]
    for key in theirs:
        store.put(key, b"theirs")
    assert main(["name", named, "v1", "--store", store.url]) == 0
    update_site(store)
    before = store.objects()

    assert clean(store, "--dry-run") == 0
    planned = capsys.readouterr().err.partition("\n")[2]
    assert store.objects() == before
    assert clean(store) == 0
    assert capsys.readouterr().err == planned.replace("would remove", "removed")
    assert "it has the name v1" in planned and "would remove 3 cores" in planned

    of_runs = {key for key in before if key.startswith((f"{expired}/", never_merged))} - set(theirs)
    others = {f"{middle}/{CORE}", f"blobs/{'b' * 64}", f"site/runs/{expired}.json"}
    assert before.keys() - set(store.keys()) == of_runs | others
    assert linked_files(store) == {"latest.json", *(f"{run}/report.html" for run in (named, middle, newest))}


def test_the_newest_nights_and_a_running_one_outlast_any_period(folder):
    store_night(folder, 9)
    npu = store_night(folder, 8, job("npu-nightly-ops"))
    complete = store_night(folder, 7)
    store_night(folder, 6, ended=False)
    newest = store_night(folder, 5, job("cpu-nightly-ops", verdict="error", interrupted=True))
    store_night(folder, 4, choice=Choice(against="x"))
    running = store_night(folder, 1, ended=False)
    assert clean(folder, "--older-than", "0") == 0
    assert runs_in(folder) == {npu, complete, newest, running}


def test_history_keeps_what_the_next_night_is_judged_by(folder):
    store_night(folder, 100)
    store_night(folder, 0)
    assert main(["name", run_id(100), "v1", "--store", folder.url]) == 0
    for days in range(60, 101):
        for key in (
            f"history/a/{run_id(days)}.json",
            f"history/a/{run_id(days)}-try2.json",
            f"notified/{run_id(days)}.ab.json",
        ):
            folder.put(key, b"{}")
    clean(folder, "--older-than", "30d")
    for prefix in ("history/a", "notified"):
        assert {key.rpartition("/")[2][:20] for key in folder.keys(prefix)} == set(
            map(run_id, [*range(60, 90), 100])
        )


def test_a_build_stays_while_it_is_new_or_a_kept_run_has_its_wheel(folder):
    with_files(folder, store_night(folder, 0), "a")
    for letter in "abc":
        folder.put(f"builds/{letter}.json", encode(BuildRecord(key=letter, wheel=wheel(letter))))
        folder.put(f"blobs/{letter * 64}", b"wheel")
    for letter in "ab":
        os.utime(f"{folder.url}/builds/{letter}.json", (0, 0))
    clean(folder)
    assert folder.keys("builds") == ["builds/a.json", "builds/c.json"]
    assert [key[-1] for key in folder.keys("blobs")] == ["a", "c"]


def test_no_wheel_is_removed_if_a_kept_lock_cannot_be_read(folder, capsys):
    with_files(folder, store_night(folder, 200), "a")
    folder.put(f"{store_night(folder, 0)}/jobs/a/lock.json", b'{"format": 2}')
    clean(folder)
    assert (len(runs_in(folder)), len(folder.keys("blobs"))) == (1, 1)
    assert "keeping all wheels" in capsys.readouterr().err


@pytest.mark.parametrize(
    "stops_at", ["core.zst", "run.json", "aa11.json", "a" * 64, "report.html", "plan.json"]
)
def test_an_interrupted_clean_leaves_no_dead_link_and_the_next_one_ends_it(folder, monkeypatch, stops_at):
    with_files(folder, store_night(folder, 200), "a")
    newest, delete = store_night(folder, 0), FolderStore.delete
    update_site(folder)

    def failing(self, key):
        if key.endswith(stops_at):
            raise InfrastructureError("the store is away")
        delete(self, key)

    with monkeypatch.context() as patch, pytest.raises(InfrastructureError):
        patch.setattr(FolderStore, "delete", failing)
        apply_retention(folder, 90 * DAY, DAY, print, dry_run=False)
    assert all(map(folder.exists, linked_files(folder)))
    assert clean(folder) == 0
    assert folder.folders() == [newest, "site"]


def test_the_projects_store_is_cleaned_unless_a_name_is_damaged(folder, tmp_path, capsys):
    assert (clean(folder), main(["clean", "--store"]), main(["clean", "--dry-run"])) == (2, 2, 2)
    assert "holds no run" in capsys.readouterr().err
    old, newest = store_night(folder, 200), store_night(folder, 0)
    (tmp_path / "nightrig.yaml").write_text(f"store: {folder.url}")
    folder.put("names/v1.json", b"{")
    assert (main(["clean", "--store"]), runs_in(folder)) == (2, {old, newest})
    folder.delete("names/v1.json")
    assert (main(["clean", "--store"]), runs_in(folder)) == (0, {newest})
