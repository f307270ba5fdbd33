"""The shards of one host take tests from each other, and each test still gets exactly one result."""

import json
import signal

import pytest

from support.project import finish, outcomes
from support.services import wait_for

# Without history, shard 1 gets a, c and e, and shard 2 gets b, d and f. `a` ends only after `e`, so shard 2
# must take c and e. It leaves the class `Two` for that, and comes back to it.
SUITE = """
import os, pathlib, time, unittest

STATE = pathlib.Path(os.environ["STATE"])

def note(text):
    with open(STATE / f"process-{os.getpid()}", "a") as file:
        file.write(text + " ")
    (STATE / text).touch()

def wait(name):
    while not (STATE / name).exists():
        time.sleep(0.02)

class Base(unittest.TestCase):
    @classmethod
    def setUpClass(cls): note(f"+{cls.__name__}")
    @classmethod
    def tearDownClass(cls): note(f"-{cls.__name__}")

class One(Base):
    def test_a(self): note("a"), wait("e")
    def test_b(self): wait("a"), note("b")
    def test_c(self):
        note("c")
        if (STATE / "crash").exists():
            (STATE / "crash").unlink()
            os._exit(7)

class Two(Base):
    def test_d(self): note("d")
    def test_e(self):
        note("e")
        if (STATE / "hang").exists():
            time.sleep(600)
    def test_f(self): note("f")
"""


@pytest.fixture
def state(project, tmp_path):
    folder = tmp_path / "state"
    folder.mkdir()
    project.settings(mounts=[f"{folder}:rw"])
    return folder


def write_suite(project, state, **settings):
    project.suite("s", SUITE, shards=2, env={"STATE": str(state)}, timeout={"test": "2m"}, **settings)
    project.matrix("s")


def processes(state):
    """Returns what each test process did, and forgets it."""
    notes = sorted(file.read_text().strip() for file in state.glob("process-*"))
    for file in state.iterdir():
        file.unlink()
    return notes


def events(project, kind):
    text = (project.path / "out/jobs/cpu-none-s/events.jsonl").read_text()
    return [event for event in map(json.loads, text.splitlines()) if event["event"] == kind]


def letters(job):
    return {test[-1]: outcome for test, outcome in outcomes(job).items()}


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_an_idle_shard_takes_the_tests_behind_a_long_one_and_a_repro_keeps_them_there(project, state, runner):
    write_suite(project, state, **{runner: []})
    done = project.run("--out", "out")
    assert (done.code, done.json["counts"], len(events(project, "result"))) == (0, {"passed": 6}, 6), done
    expected = ["+One a -One", "+One b -One +Two d f -Two +One c -One +Two e -Two"]
    assert processes(state) == expected
    if runner == "pytest":
        project.nightrig("repro", "out", "--runtime", "local")
        assert processes(state) == expected


def test_a_taken_test_is_retried_in_the_container_where_it_crashed(project, state, base_image):
    project.in_containers(base_image)
    write_suite(project, state, retries=1)
    (state / "crash").touch()
    done = project.run("--out", "out", runtime="docker")
    assert (done.code, letters(done.job)) == (0, {**dict.fromkeys("abdef", "passed"), "c": "flaky"}), done
    assert len(events(project, "result")) == 7


def test_a_taken_test_without_a_result_is_an_error_until_a_resume_runs_it(project, state):
    write_suite(project, state)
    (state / "hang").touch()
    process = project.start("run", "--runtime", "local", "--out", "out", "--json")
    wait_for((project.path / "out/jobs/cpu-none-s/events.jsonl").exists)
    process.send_signal(signal.SIGTERM)
    job = finish(process).job
    assert (job["verdict"], letters(job)["e"]) == ("error", "not_run")

    (state / "hang").unlink()
    resumed = project.run("--resume", "out")
    assert (resumed.code, resumed.json["counts"]) == (0, {"passed": 6}), resumed
    assert len(events(project, "result")) == 6
