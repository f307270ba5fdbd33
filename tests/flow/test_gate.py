"""`run --against` and `diff`, through the real command, on a main that is red and has a flaky test."""

import json
import shutil

import pytest

from support.project import Folder

SUITE = """
import os, pathlib, pytest

# The tests of main.

def test_first(): pass
def test_breaks(): pass
def test_skips(): pass
def test_goes(): pass
def test_red(): raise ValueError("red on main")
def test_red_too(): raise KeyError("also red")

def test_flaky():
    counter = pathlib.Path(os.environ["COUNTER"])
    with counter.open("a") as file:
        file.write("x")
    assert counter.stat().st_size % 2

def test_needs_a_clean_process(): assert "POLLUTED" not in os.environ
"""
JOB = "cpu-none-main"


def name(test):
    return f"test_suite.py::{test}"


@pytest.fixture(scope="module")
def main(tmp_path_factory, wheelhouse):
    project = Folder(tmp_path_factory.mktemp("gate"), wheelhouse)
    project.suite("main", SUITE, env={"COUNTER": str(project.path / "counter")})
    project.matrix("main")
    project.settings(store="store")
    night = project.run()
    assert (night.code, night.job["counts"]) == (1, {"passed": 6, "failed": 2}), night
    project.night = night.json["id"]
    return project


@pytest.fixture
def change(main, tmp_path):
    """Writes a changed copy of the suite, in which the flaky test fails next. Returns the options for it."""

    def write(*replacements, **files):
        text = SUITE
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "change").mkdir(exist_ok=True)
        for file, content in {"test_suite": text, **files}.items():
            (tmp_path / "change" / f"{file}.py").write_text(content)
        (main.path / "counter").write_text("x")
        return "--against", "latest", "--source", tmp_path / "change"

    return write


def test_a_harmless_change_passes_and_leaves_the_store_alone(main, change):
    before = sorted((main.path / "store").rglob("*"))
    done = main.run(*change(("The tests of main", "Another comment"), ("test_red_too", "test_renamed")))
    assert (done.code, done.job["worse"], done.job["counts"]["failed"]) == (0, {}, 3), done
    assert f"not blamed on the change: {name('test_flaky')}, as it is flaky" in done.err
    assert sorted((main.path / "store").rglob("*")) == before


def test_each_worsening_fails_and_the_verdict_survives_shards_and_a_zip(main, change, tmp_path):
    options = change(
        ("test_breaks(): pass", "test_breaks(): assert False"),
        ("test_skips(): pass", "test_skips(): pytest.skip('later')"),
        ("def test_goes(): pass", ""),
        ('raise ValueError("red on main")', "os._exit(7)"),
    )
    worse = {"test_breaks": "broken", "test_skips": "skipped", "test_goes": "vanished", "test_red": "crashed"}
    worse = {name(test): kind for test, kind in worse.items()}
    plan = tmp_path / "plan"
    assert main.nightrig("plan", *options, "--out", plan).code == 0
    for shard in (1, 2):
        main.run("--plan", plan, "--shard", f"{shard}/2", "--out", tmp_path / "parts" / str(shard))
    merged = main.nightrig("report", tmp_path / "parts", "--plan", plan, "--out", tmp_path / "gate", "--json")
    assert (merged.code, merged.job["worse"]) == (1, worse), merged
    summary = (tmp_path / "gate" / "summary.md").read_text()
    assert all(test in summary for test in worse)
    assert "test_red_too" not in summary

    archive = shutil.make_archive(tmp_path / "artifact", "zip", tmp_path / "gate")
    again = main.nightrig("report", archive, "--out", tmp_path / "again", "--store", "store", "--json")
    assert (again.code, again.job["worse"]) == (1, worse), again
    assert [file.stem for file in (main.path / "store" / "history" / JOB).iterdir()] == [main.night]

    diff = main.nightrig("diff", "latest", archive, "--json")
    assert (diff.code, diff.json["before"]) == (1, main.night), diff
    assert (diff.job["skipped"], diff.job["vanished"]) == ([name("test_skips")], [name("test_goes")])

    (tmp_path / "gate" / "jobs" / JOB / "against" / "result.json").unlink()
    assert main.nightrig("report", tmp_path / "gate").code == 3


@pytest.mark.slow
def test_a_failure_that_needs_the_rest_of_the_suite_is_not_called_flaky(main, change):
    done = main.run(*change(test_zzz="import os\nos.environ['POLLUTED'] = '1'\ndef test_last(): pass"))
    assert (done.code, done.job["worse"]) == (1, {name("test_needs_a_clean_process"): "broken"}), done


def test_fail_fast_goes_past_old_and_flaky_failures_with_a_read_only_store(main, change, tmp_path):
    store = shutil.make_archive(tmp_path / "store", "zip", main.path / "store")
    done = main.run(*change(), "--fail-fast", "--store", store)
    assert "this gate is not uploaded" in done.err, done
    assert (done.code, done.job["partial"], sum(done.job["counts"].values())) == (0, False, 8), done


def test_a_test_that_was_not_selected_is_not_gone_but_a_deleted_one_is(main, change):
    done = main.run(*change(("def test_goes(): pass", "")), "-k", "first")
    assert (done.code, done.job["worse"]) == (1, {name("test_goes"): "vanished"}), done


def test_a_patch_goes_onto_the_night_s_source_and_a_fault_of_the_job_fails(main, tmp_path):
    hook = "def pytest_sessionfinish(session):\n+    session.exitstatus = 1"
    patch = tmp_path / "change.patch"
    patch.write_text(f"--- /dev/null\n+++ b/conftest.py\n@@ -0,0 +1,2 @@\n+{hook}\n")
    (main.path / "suites" / "main" / "test_suite.py").write_text("Today's main is not what is tested.")
    (main.path / "counter").write_text("")
    done = main.run("--against", main.night, "--patch", patch, "--out", tmp_path / "gate")
    assert (done.code, done.job["worse"], len(done.job["reasons"])) == (1, {}, 1), done
    night, gate = (
        json.loads((run / "jobs" / JOB / "lock.json").read_text())
        for run in (main.path / "store" / main.night, tmp_path / "gate")
    )
    assert {key for key in night if night[key] != gate[key]} == {"source", "suite"}


def test_a_gate_needs_a_change_and_a_run(main, change):
    assert "needs the change" in main.run("--against", "latest").err
    done = main.run(*change()[2:], "--against", "v9")
    assert (done.code, "no run of that name" in done.err) == (2, True), done
