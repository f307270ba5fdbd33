"""The real command and the real agent, on the test cluster."""

import signal

import pytest
import zstandard

from support.project import finish, outcomes
from support.services import wait_for

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture
def project(new_project, space, tmp_path):
    return new_project(tmp_path)


def ran(project):
    return (project.notes / "ran").read_text().split()


def waiting(project):
    """A run whose second test has begun, as the orchestrator already knows."""
    process = project.start("run", "--runtime", "kubernetes", "--out", "out", "--json")

    def seen():
        files = project.path.glob("out/jobs/*/attempts/*/out/events.jsonl")
        return any('"id":"test_suite.py::test_waits"' in file.read_text() for file in files)

    wait_for(lambda: ("waits" in ran(project) and seen()) or process.poll() is not None)
    assert process.poll() is None, finish(process)
    return process


def test_a_crash_comes_back_with_its_core_and_a_secret_stays_hidden(new_project, space, tmp_path):
    project = new_project(tmp_path, "segfaults or tells or last", shards=2)
    project.settings(secrets=["DB_PASSWORD"], cores={"with_secrets": True})
    run = project.run("--out", "out", runtime="kubernetes", env={"DB_PASSWORD": "hunter2-hunter2"})
    assert run.code == 1, run
    assert outcomes(run.job) == {
        "test_suite.py::test_last": "passed",
        "test_suite.py::test_segfaults": "crashed",
        "test_suite.py::test_tells": "failed",
    }
    assert (run.job["facts"]["runtime"], run.job["facts"]["node"]) == ("kubernetes", "test-node")
    assert "'***'" in run.out and "hunter2" not in run.out + run.err
    (core,) = project.path.glob("out/jobs/*/crashes/*/core.zst")
    unpacked = zstandard.ZstdDecompressor().decompressobj()
    assert unpacked.decompress(core.read_bytes())[:4] == b"\x7fELF" and unpacked.eof
    asked = space.requests()
    assert (asked.count(("create", "jobs")), asked.count(("watch", "pods"))) == (2, 1)
    assert space.all("jobs") == []


def test_an_evicted_job_goes_on_from_its_saved_results(project, space):
    process = waiting(project)
    (pod,) = space.all("pods")
    name = pod["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    space.cluster.call("POST", f"{space.core}/pods/{name}/eviction", eviction)
    wait_for(lambda: ran(project).count("waits") == 2 or process.poll() is not None)
    (project.notes / "go").touch()
    run = finish(process)
    assert (run.code, run.json["counts"]) == (0, {"passed": 3}), run
    assert ran(project) == ["first", "waits", "waits", "last"]
    assert f"pod {name} on node test-node was evicted (EvictionByEvictionAPI" in " ".join(run.job["notes"])


@pytest.mark.slow
def test_resume_reattaches_and_repeats_no_test(project, space):
    process = waiting(project)
    process.kill()
    process.communicate()
    no_engine = {"DOCKER_HOST": f"unix://{project.path}/none.sock"}
    resumed = project.start("run", "--resume", "out", "--json", env=no_engine)
    wait_for(lambda: space.requests().count(("get", "pods/exec")) == 2 or resumed.poll() is not None)
    (project.notes / "go").touch()
    run = finish(resumed)
    assert (run.code, run.json["counts"]) == (0, {"passed": 3}), run
    assert ran(project) == ["first", "waits", "last"]
    assert space.requests().count(("create", "jobs")) == 1
    assert space.all("jobs") == []


@pytest.mark.slow
def test_an_orphan_stops_by_itself_and_resume_starts_another_job(project, space):
    project.settings(kubernetes={"orphan_timeout": 3})
    process = waiting(project)
    process.kill()
    process.communicate()
    (job,) = wait_for(lambda: [job for job in space.all("jobs") if job["status"].get("failed")])
    assert job["spec"]["ttlSecondsAfterFinished"] == 600
    project.settings(kubernetes={})
    (project.notes / "go").touch()
    run = project.nightrig("run", "--resume", "out", "--json")
    assert (run.code, run.json["counts"]) == (0, {"passed": 3}), run
    assert ran(project) == ["first", "waits", "waits", "last"]


def test_a_cancel_deletes_the_job_and_keeps_its_results(project, space):
    process = waiting(project)
    process.send_signal(signal.SIGTERM)
    run = finish(process)
    assert (run.code, list(outcomes(run.job).values())) == (130, ["passed", "not_run", "not_run"]), run
    assert space.all("jobs") == []
    wait_for(lambda: not space.all("pods"))
