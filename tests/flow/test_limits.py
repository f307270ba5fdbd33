"""`run -k`, `--budget` and `--fail-fast`, as a user calls them."""

import json
import shutil

import pytest
from junitparser import JUnitXml

from support.project import outcomes

MARKED = """
import pytest
def test_conv(): pass
def test_conv_half(): pass
@pytest.mark.slow
def test_conv_large(): pass
def test_conv_excluded(): assert False
def test_pool(): assert False
"""
TABLE = json.dumps({"title": "Operators", "columns": ["name"], "rows": [["conv"]]})
CASES = """
import pathlib, time, unittest
class TestOps(unittest.TestCase):
    @classmethod
    def tearDownClass(cls): print("torn down")
    def test_a(self): pass
    def test_b(self): self.fail("wrong")
    def test_c(self): pass
"""


def names(job):
    return {test.rpartition("::")[2]: outcome for test, outcome in outcomes(job).items()}


def test_keywords_narrow_each_kind_of_suite_and_every_report_says_so(project):
    project.suite("p", MARKED, pytest=["-k", "not excluded"])
    project.suite("u", CASES.replace("test_a", "test_conv"), unittest=[])
    project.suite(
        "c",
        "",
        commands={
            "conv": f"echo '{TABLE}' > $NIGHTRIG_ARTIFACTS/a.table.json",
            "pool": {"run": "false", "junit": "a.xml"},
        },
        expect=["never"],
    )
    project.matrix("p", "u", "c")
    run = project.run("-k", "CONV and not (half or slow)", "--out", "out", "--store", "store")
    assert run.code == 0, run
    jobs = {job["axes"]["suite"]: job for job in run.json["jobs"]}
    assert [list(names(jobs[name])) for name in "puc"] == [["test_conv"], ["test_conv"], ["conv"]]
    assert [(jobs[name]["coverage"]["covered"], jobs[name]["coverage"]["total"]) for name in "puc"] == [
        (1, 4),
        (1, 3),
        (1, 2),
    ]
    assert {
        "the tests that ran did not print `never` (expect)",
        "-k chooses commands by name, so no case of these was run: pool",
    } < set(jobs["c"]["notes"])
    out, said = project.path / "out", "covered 3 of 9 tests, with -k"
    assert said in run.err and said in (out / "report.html").read_text()
    assert said in (out / "summary.md").read_text().partition("## Support")[2]
    assert "Operators: cpu-none-c (covered 1 of 2 tests" in run.err
    assert "Operators: `cpu-none-c` (covered 1 of 2 tests" in (out / "summary.md").read_text()
    assert "covered 1 of 4 tests" in (out / "junit.xml").read_text()
    assert JUnitXml.fromfile(str(out / "junit.xml")).tests == 6
    assert not (project.path / "store" / "history").exists()

    shutil.make_archive(str(project.path / "run"), "zip", out)
    again = project.nightrig("report", "run.zip", "--out", "again", "--store", "store", "--json")
    assert [job["coverage"] for job in again.json["jobs"]] == [job["coverage"] for job in run.json["jobs"]]
    assert not (project.path / "store" / "history").exists()
    assert "drop -k" in project.run("--resume", "out", "-k", "pool").err


def test_keywords_are_never_green_on_nothing(project):
    project.suite("empty", MARKED, min_tests=0)
    project.suite("broken", {"test_a.py": "def test_typo(): pass", "test_b.py": "import missing"})
    project.matrix("empty", "broken")
    broken, empty = sorted(project.run("-k", "typo").json["jobs"], key=lambda job: job["id"])
    assert (empty["verdict"], broken["verdict"]) == ("fail", "fail")
    assert "selects no test" in empty["reasons"][0]
    assert outcomes(broken)["test_b.py"] == "error"
    refused = project.run("-k", "conv and")
    assert refused.code == 2 and "expected a word" in refused.err


def test_fail_fast_passes_known_and_flaky_failures_and_stops_the_other_jobs(project, tmp_path):
    suite = f"""
    import pathlib
    def test_known(): raise KeyError
    def test_flaky():
        seen = pathlib.Path({str(tmp_path / "seen")!r})
        assert seen.exists() or seen.touch()
    def test_new(): assert False
    def test_never(): pass
    """
    project.suite("a", suite, retries=1, baseline="known.yaml")
    project.write("known.yaml", {"format": 1, "known": [{"tests": "*::test_known"}]})
    project.suite("b", "def test_b(): pass")
    project.matrix("a", "b")
    run = project.run("--fail-fast", "--out", "out")
    first, second = run.json["jobs"]
    assert run.code == 1, run
    assert names(first) == {"test_known": "failed", "test_flaky": "flaky", "test_new": "failed"}
    assert (first["coverage"]["left_out"], first["reasons"]) == (["test_suite.py::test_never"], [])
    assert (second["verdict"], second["tests"]) == ("error", [])
    assert "--fail-fast stopped the run" in second["reasons"][0]
    resumed = project.run("--resume", "out")
    assert [job["tests"] for job in resumed.json["jobs"]] == [first["tests"], []]


def test_fail_fast_stops_the_other_shards_and_tears_a_class_down(project, runtime):
    suite = CASES + "    def test_d(self): pass\n"
    project.suite(
        "u", suite.replace("test_a(self): pass", "test_a(self): time.sleep(600)"), unittest=[], shards=2
    )
    project.matrix("u")
    run = project.run("--fail-fast", "--out", "out", runtime=runtime)
    assert (run.code, names(run.job), run.job["reasons"]) == (1, {"test_b": "failed"}, []), run
    assert (run.job["coverage"]["covered"], run.job["coverage"]["total"]) == (1, 4)
    assert "torn down" in (project.path / "out/jobs/cpu-none-u/output.log").read_text()


@pytest.mark.slow
def test_a_budget_runs_likely_failures_first_and_a_resume_completes_the_run(project, tmp_path):
    slow = tmp_path / "slow"
    suite = f"""
    import os, time, pytest
    @pytest.mark.parametrize("n", range(60))
    def test_slow(n): time.sleep(1 if os.path.exists({str(slow)!r}) else 0.02)
    def test_fragile(): assert os.path.exists({str(slow)!r})
    """
    project.suite("s", suite)
    project.matrix("s")
    assert project.run("--store", "store").code == 1
    slow.touch()
    project.suite("s", suite + "def test_added(): pass\n")
    run = project.run("--budget", "14s", "--store", "store", "--out", "out")
    assert run.code == 0, run
    assert {"test_fragile", "test_added"} < names(run.job).keys()
    coverage = run.job["coverage"]
    assert (coverage["stopped_by"], coverage["total"]) == ("budget", 62)
    assert coverage["covered"] == len(run.job["tests"]) == 62 - len(coverage["left_out"]) < 15
    assert len(list(project.path.glob("store/history/*/*"))) == 1
    assert "this run is not a night" in (project.path / "store" / run.json["id"] / "summary.md").read_text()

    # A result that is lost is not mistaken for a test that was left out.
    shutil.copytree(project.path / "out", project.path / "damaged")
    events = project.path / "damaged/jobs/cpu-none-s/events.jsonl"
    lines = events.read_text().splitlines(keepends=True)
    events.write_text("".join(line for line in lines if "test_added" not in json.loads(line).get("id", "")))
    assert project.nightrig("report", "damaged", "--store", "other").code == 1

    slow.unlink()
    resumed = project.run("--resume", "out", "--budget", "10m")
    assert (resumed.code, resumed.job["coverage"], resumed.job["counts"]) == (0, None, {"passed": 62})
    assert len(list(project.path.glob("store/history/*/*"))) == 2


def test_a_budget_is_not_green_on_nothing_or_on_a_hang(project, tmp_path):
    hang = tmp_path / "hang"
    project.suite("hangs", "", commands={"a": "true", "b": f"test ! -e {hang} || sleep 600"})
    project.suite("late", "def test_a(): pass", setup=[f"test ! -e {hang} || sleep 600"])
    project.matrix("hangs", "late")
    assert project.run("--store", "store", "-j", "2").code == 0
    hang.touch()
    hangs, late = project.run("--budget", "14s", "--store", "store", "-j", "2").json["jobs"]
    assert (hangs["verdict"], outcomes(hangs)["b"]) == ("fail", "timeout")
    assert late["verdict"] == "error"
    assert late["reasons"] == ["the budget ended before any test of this job was executed"]
    assert 'class="notice stopped"' in (project.path / "store" / "index.html").read_text()


def test_partial_shards_merge_into_a_partial_run(project):
    project.suite("s", MARKED)
    project.matrix("s")
    assert project.nightrig("plan", "--out", "plan").code == 0
    for number in (1, 2):
        part = project.run(
            "--plan", "plan", "--shard", f"{number}/2", "-k", "large", "--out", f"parts/{number}"
        )
        assert part.code == 0, part  # One of the two shards is empty.
    merged = project.nightrig("report", "parts", "--plan", "plan", "--store", "store", "--json")
    assert (merged.code, merged.job["coverage"]["covered"], merged.job["coverage"]["total"]) == (0, 1, 5)
    assert not (project.path / "store" / "history").exists()


def test_collect_lists_tests_runs_none_and_finds_a_typo(project, tmp_path):
    ran = tmp_path / "ran"
    project.suite("p", f"def test_a(): open({str(ran)!r}, 'w')\ndef test_b(): pass")
    project.suite("c", "", commands={"test_a": f"touch {ran}"})
    project.suite("typo", CASES, pytest=["test_siute.py"])
    project.suite("broken", "import missing", unittest=[])
    project.matrix("p", "c", "typo", "broken")
    listed = project.nightrig("plan", "--collect", "--runtime", "local", "--json")
    jobs = {job["axes"]["suite"]: job for job in listed.json["jobs"]}
    assert (listed.code, jobs["c"]["tests"], jobs["p"]["problems"]) == (1, ["test_a"], []), listed
    assert jobs["p"]["tests"] == ["test_suite.py::test_a", "test_suite.py::test_b"]
    assert "test_siute.py" in jobs["typo"]["problems"][0] and "missing" in jobs["broken"]["problems"][0]
    narrowed = project.nightrig("plan", "--collect", "--runtime", "local", "--suite", "p", "-k", "_b")
    assert (narrowed.code, narrowed.out) == (0, "test_suite.py::test_b\n"), narrowed
    assert not ran.exists()


@pytest.mark.slow
def test_a_gate_under_a_budget_blames_only_the_change(project, tmp_path):
    slow = tmp_path / "slow"
    suite = f"""
    import os, time, pytest
    def test_red(): assert False
    @pytest.mark.parametrize("n", range(60))
    def test_slow(n): time.sleep(1 if os.path.exists({str(slow)!r}) else 0.02)
    """
    project.suite("s", suite)
    project.matrix("s")
    assert project.run("--out", "night").code == 1
    slow.touch()
    project.write("harmless/test_suite.py", suite + "# A comment.")
    project.write("harmful/test_suite.py", suite + "def test_added(): assert False")
    gate = "--against", "night", "--store", "empty", "--fail-fast", "--source"
    passed = project.run(*gate, "harmless", "--budget", "14s")
    assert (passed.code, passed.job["coverage"]["stopped_by"]) == (0, "budget"), passed
    failed = project.run(*gate, "harmful", "--budget", "5m")
    assert (failed.code, failed.job["worse"]) == (1, {"test_suite.py::test_added": "broken"}), failed
    assert failed.job["coverage"]["covered"] == 1
