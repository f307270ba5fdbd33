"""Saved plans, shards over machines, and `report`."""

import json
import shutil

import pytest

from nightrig.errors import ConfigError
from nightrig.flow.report_inputs import find_inputs
from nightrig.values.host import Host
from support.project import outcomes

TESTS = "import pytest\n@pytest.mark.parametrize('n', range(7))\ndef test_n(n): pass\n"
JUNIT = """<testsuite>
<testcase classname="c" name="a"/><testcase classname="c" name="b"><failure message="no"/></testcase>
</testsuite>"""


@pytest.fixture
def planned(project):
    project.suite("one", TESTS, min_tests=7)
    project.suite("two", TESTS, min_tests=7, shards=2)
    project.matrix("one", "two")
    assert project.nightrig("plan", "--out", "plan").code == 0
    project.write("suites/one/test_suite.py", "def test_changed_since(): assert False")
    (project.path / "matrix.yaml").unlink()
    return project


def test_shards_of_a_plan_merge_and_a_missing_one_is_never_a_pass(planned):
    parts = [
        planned.run("--plan", "plan", "--shard", f"{i}/2", "--out", f"parts/{i}", "--store", "store")
        for i in (1, 2)
    ]
    assert [part.code for part in parts] == [0, 0], parts
    assert sum(part.json["counts"]["passed"] for part in parts) == 14
    whole = planned.nightrig(
        "report", "parts", "parts/1", "--plan", "plan", "--out", "all", "--store", "store", "--json"
    )
    assert (whole.code, whole.json["counts"]) == (0, {"passed": 14}), whole
    stored = planned.path / "store" / whole.json["id"]
    assert json.loads((stored / "run.json").read_text()) == whole.json
    assert sorted(part.name for part in (stored / "parts").iterdir()) == ["1of2", "2of2"]
    half = planned.nightrig("report", "parts/1", "--out", "half", "--json")
    assert half.code == 3
    assert "shard 2/2 never reported" in half.json["jobs"][0]["reasons"]


def test_a_planned_job_that_never_reported_is_an_error(planned):
    assert planned.run("--plan", "plan", "--only", "cpu-none-one", "--out", "parts/one").code == 0
    merged = planned.nightrig("report", "parts", "--plan", "plan", "--json")
    assert (merged.code, [job["verdict"] for job in merged.json["jobs"]]) == (3, ["pass", "error"])
    assert planned.nightrig("report", "nothing", "--plan", "plan", "--out", "none").code == 3
    alone = planned.nightrig("report", "parts", "--out", "alone", "--json")
    assert "lacks 1 of its plan's jobs, such as cpu-none-two" in alone.json["notes"][0]


def test_two_results_of_one_job_are_not_folded_into_a_pass(project):
    project.matrix("s")
    for out, body in (("red", "assert False"), ("green", "pass")):
        project.suite("s", f"def test_a(): {body}")
        project.run("--out", out)
    merged = project.nightrig("report", "red", "green")
    assert merged.code == 2
    assert "different results" in merged.err


def test_shards_that_tested_different_code_are_an_error(project):
    project.matrix("s")
    for index in (1, 2):
        project.suite("s", f"{TESTS}# {index}")
        project.run("--shard", f"{index}/2", "--out", f"parts/{index}")
    merged = project.nightrig("report", "parts", "--json")
    assert merged.code == 3
    assert "locks differ" in merged.job["reasons"][0]


def test_other_tools_junit_files_merge(project):
    project.write("a/results.xml", JUNIT)
    project.write("b/results.xml", JUNIT)
    merged = project.nightrig("report", "a", "b/results.xml", "--json")
    assert (merged.code, merged.json["counts"]) == (1, {"passed": 2, "failed": 2})
    assert [job["id"] for job in merged.json["jobs"]] == ["results", "results-2"]
    assert sorted(outcomes(merged.json["jobs"][0]).values()) == ["failed", "passed"]
    assert project.nightrig("report", "absent.xml").code == 2


def test_the_junit_corpus_gives_its_recorded_counts(project, shared):
    corpus = shared / "data" / "junit"
    expected = json.loads((corpus / "expected.json").read_text())
    jobs = project.nightrig("report", corpus, "--json").json["jobs"]
    assert {f"{job['id']}.xml": job["counts"] for job in jobs} == {
        name: {outcome: count for outcome, count in counts.items() if count}
        for name, counts in expected.items()
    }


def test_a_job_that_history_made_red_stays_red_without_that_history(project):
    project.matrix("s")
    for tests, out in ((TESTS, "first"), ("def test_a(): pass", "second")):
        project.suite("s", tests)
        code = project.run("--store", "store", "--out", out).code
    assert code == 1
    assert project.nightrig("report", "second").code == 1
    assert project.nightrig("report", "second", "--out", "copy").code == 1


def test_a_shard_of_an_empty_selection_is_not_a_pass(project):
    project.suite("s", TESTS, pytest=["-k", "nothing"])
    project.matrix("s")
    assert project.run("--shard", "1/2").code == 1


def test_a_failed_job_that_is_run_again_stays_in_the_store(project, tmp_path):
    """The commands are those of the nightly workflow, with "Re-run failed jobs" after the first report."""
    once = f"import os\ndef test_a():\n    assert os.path.exists({str(tmp_path / 'again')!r}), 'first try'"
    project.suite("s", once)
    project.suite("other", "def test_a(): pass")
    project.matrix("s", "other")
    options = ("--plan", "plan", "--store", "store")
    run_id = project.nightrig("plan", "--out", "plan", "--store", "store", "--json").json["id"]
    project.run(*options, "--only", "cpu-none-other", "--out", "parts/other")
    codes = []
    for number in (1, 2):
        project.run(*options, "--only", "cpu-none-s", "--out", f"parts/try{number}")
        codes.append(project.nightrig("report", f"store/{run_id}/parts", "parts", *options).code)
        (tmp_path / "again").touch()
    assert codes == [1, 0]
    store = project.path / "store"
    verdicts = {
        str(file.parent.relative_to(store)).replace(run_id, "RUN"): json.loads(file.read_text())["verdict"]
        for file in store.rglob("run.json")
    }
    assert verdicts == {
        "RUN": "fail",
        "RUN-try2": "pass",
        "RUN/parts/cpu-none-other": "pass",
        "RUN/parts/cpu-none-s": "fail",
        "RUN/parts/cpu-none-s-try2": "pass",
    }
    assert [len(list(store.glob(f"history/cpu-none-{job}/*"))) for job in ("s", "other")] == [2, 1]
    assert "flaky" in project.nightrig("history", "--store", "store", "--test", "test_suite.py::test_a").out


def test_a_plans_damaged_files_cost_only_their_own_jobs(project, tmp_path):
    project.write("known.yaml", f"# {tmp_path}, so that no cache has this file\nformat: 1")
    project.suite("listed", TESTS, baseline="known.yaml")
    project.suite("damaged", TESTS)
    project.suite("good", TESTS)
    project.matrix("listed", "damaged", "good")
    assert (
        project.nightrig("plan", "--out", "plan", env={"NIGHTRIG_CACHE": str(tmp_path / "cache")}).code == 0
    )
    lock = json.loads((project.path / "plan/jobs/cpu-none-listed/lock.json").read_text())
    (project.path / "plan/blobs" / lock["baseline"]).unlink()
    project.write("plan/jobs/cpu-none-damaged/lock.json", "{")
    run = project.run("--plan", "plan", "--store", "store")
    assert (run.code, [job["verdict"] for job in run.json["jobs"]]) == (3, ["error", "error", "pass"]), run
    assert (project.path / "store" / run.json["id"] / "run.json").exists()


def test_results_that_cannot_be_read_where_they_are_are_refused(tmp_path):
    (tmp_path / "run/jobs/j").mkdir(parents=True)
    (tmp_path / "run/jobs/j/events.jsonl").touch()
    (tmp_path / "junit").mkdir()
    (tmp_path / "junit/r.xml").write_text(JUNIT)
    shutil.make_archive(tmp_path / "tar/part", "gztar", tmp_path / "run")
    shutil.make_archive(tmp_path / "zipped/junit", "zip", tmp_path / "junit")
    shutil.make_archive(tmp_path / "inner/part", "zip", tmp_path / "run")
    shutil.make_archive(tmp_path / "nested", "zip", tmp_path / "inner")
    for name in ("run", "tar", "zipped", "nested.zip"):
        with pytest.raises(ConfigError, match="lost its plan.json" if name == "run" else "unpack it first"):
            find_inputs([str(tmp_path / "junit"), str(tmp_path / name)], "", Host(), print)
    shutil.make_archive(tmp_path / "junit/logs", "gztar", tmp_path / "zipped")
    assert len(find_inputs([str(tmp_path / "junit")], "", Host(), print).junit_files) == 1


def test_a_try_that_was_moved_aside_by_the_same_out_is_still_reported(project, tmp_path):
    project.suite("s", f"import os\ndef test_a(): assert os.path.exists({str(tmp_path / 'ok')!r})")
    project.matrix("s")
    project.nightrig("plan", "--out", "plan")
    for code in (1, 0):
        assert project.run("--plan", "plan", "--shard", "1/2", "--out", "parts/1").code == code
        (tmp_path / "ok").touch()
    merged = project.nightrig("report", "parts", "--plan", "plan", "--json")
    assert "try 1 did not pass: test_suite.py::test_a" in merged.job["notes"][-1]
