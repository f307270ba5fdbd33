"""A plain run, shards with `report`, a resumed run and a zip all give the verdict of a model of the rules.

Each seed draws several jobs, each with its own outcomes, baseline, settings and earlier night. The model
below uses none of nightrig's code. NIGHTRIG_TEST_VERDICT_SEEDS sets the number of seeds.
"""

import json
import os
import random
import shutil
import signal
from dataclasses import dataclass

import pytest

from support.project import Folder, finish
from support.services import wait_for

JOBS = 4
SUITE = """
import json, os, pathlib, time, pytest

SCRIPT = json.loads(pathlib.Path("script.json").read_text())
STATE = pathlib.Path(os.environ["STATE"])
NOT_RUN = pytest.mark.xfail(run=False)

@pytest.fixture
def action(name):
    tries = STATE / name
    done = len(tries.read_text()) if tries.exists() else 0
    if (stop := STATE / f"stop-{name}-{done}").exists():
        stop.rename(STATE / "waiting")
        time.sleep(600)
    tries.write_text("x" * (done + 1))
    chosen = SCRIPT[name][min(done, 1)]
    yield chosen
    if chosen == "teardown":
        raise KeyError("wrong")

@pytest.mark.parametrize("name", [pytest.param(n, marks=NOT_RUN) if SCRIPT[n][0] == "not run" else n for n in SCRIPT])
def test(name, action):
    if action == "missing": raise NotImplementedError("no kernel")
    if action in ("wrong", "teardown"): raise KeyError("wrong")
    if action == "crash": os._exit(7)
    if action == "skip": pytest.skip()
    if action == "xfail": pytest.xfail()
"""  # noqa: E501
FAILURES = ("missing", "wrong", "crash", "teardown")
ENTRIES = {
    "missing": {"fails_with": ["NotImplementedError: no kernel"]},
    "wrong": {"fails_with": ["KeyError: 'wrong'"]},
    "any": {"fails_with": ["any"]},
    "format 1": {},
    "crash": {"outcome": ["crashed"]},
    "expired": {"fails_with": ["any"], "expires": "2020-01-01"},
}
EXCUSED = {
    "missing": {"missing"},
    "wrong": {"wrong"},
    "any": {"missing", "wrong"},
    "format 1": {"missing", "wrong"},
    "crash": {"missing", "wrong", "crash"},
}


@dataclass
class Scenario:
    script: dict
    """What each test does at its first try, and at every later one."""
    baseline: dict
    settings: dict
    last_night: int
    """How many tests passed on the night before."""


def draw(chance, job):
    script, baseline = {}, {}
    for number in range(chance.randint(4, 12)):
        name = f"{job}_{number}"
        if chance.random() < 0.8:
            script[name] = [chance.choice(["pass"] * 6 + ["skip", "xfail", "not run"])] * 2
        else:
            first = chance.choice(FAILURES)
            script[name] = [first, chance.choice([first, first, "pass", "pass", "skip", "xfail"])]
        first = script[name][0]
        if chance.random() < (0.85 if first in FAILURES else 0.1):
            fitting = first in ENTRIES and chance.random() < 0.6
            baseline[name] = first if fitting else chance.choice(list(ENTRIES))
    settings = {
        "retries": chance.choice([0, 1, 2]),
        "fail_on_flaky": chance.random() < 0.2,
        "min_tests": chance.choice([1, 1, 1, len(script)]),
    }
    return Scenario(script, baseline, settings, chance.choice([1, 1, 1, 40]))


def model(scenario):
    """Returns the job's verdict, and the tests that are new failures."""
    executed, new, flaky = 0, set(), False
    for name, (first, later) in scenario.script.items():
        executed += first not in ("skip", "not run")
        if first in FAILURES and scenario.settings["retries"] and later == "pass":
            flaky = True
        elif first in FAILURES and first not in EXCUSED.get(scenario.baseline.get(name), ()):
            new.add(f"test_suite.py::test[{name}]")
    too_few = executed < scenario.settings["min_tests"] or executed < 0.8 * scenario.last_night
    red = new or too_few or (flaky and scenario.settings["fail_on_flaky"])
    return "fail" if red else "pass", new


def judged(finished):
    jobs = {
        job["axes"]["suite"]: (job["verdict"], {t["id"] for t in job["tests"] if t.get("status") == "new"})
        for job in finished.json["jobs"]
    }
    assert finished.code == any(verdict != "pass" for verdict, _ in jobs.values()), finished
    return jobs


def write(project, job, scenario, script):
    files = {"test_suite.py": SUITE, "script.json": json.dumps(script)}
    project.suite(job, files, baseline=f"{job}.yaml", **scenario.settings)
    known = [
        {"reason": "r", "exact": True, "tests": [f"test_suite.py::test[{name}]"], **ENTRIES[kind]}
        for name, kind in scenario.baseline.items()
    ]
    project.write(f"{job}.yaml", {"known": known})


@pytest.mark.parametrize("seed", range(int(os.environ.get("NIGHTRIG_TEST_VERDICT_SEEDS", "1"))))
def test_every_path_gives_the_model_s_verdict(project, tmp_path, seed):
    chance = random.Random(seed)
    scenarios = {f"s{number}": draw(chance, f"s{number}") for number in range(JOBS)}
    expected = {job: model(scenario) for job, scenario in scenarios.items()}
    project.settings(forward=["STATE"])
    project.matrix(*scenarios)

    def begin(path):
        """Gives one path its own count of tries, and its own copy of the store with the earlier night."""
        (tmp_path / path).mkdir()
        project.env["STATE"] = str(tmp_path / path)
        if (project.path / "history").exists():
            shutil.copytree(project.path / "history", project.path / f"{path}-store")
        return "--store", f"{path}-store"

    for job, scenario in scenarios.items():
        count = max(scenario.last_night, scenario.settings["min_tests"])
        scenario.last_night = count
        write(project, job, scenario, {f"{job}_{n}": ["pass"] * 2 for n in range(count)})
    begin("earlier")
    assert project.run("--store", "history").code == 0
    for job, scenario in scenarios.items():
        write(project, job, scenario, scenario.script)
    assert {job: model(scenario) for job, scenario in scenarios.items()} == expected

    assert judged(project.run("--out", "plain", *begin("plain"))) == expected

    store, count = begin("shards"), chance.choice([2, 3])
    project.settings(store=store[1])
    assert project.nightrig("plan", "--out", "plan").code == 0
    for index in range(1, count + 1):
        project.run("--plan", "plan", "--shard", f"{index}/{count}", "--out", f"parts/{index}")
    project.settings(store="")
    assert judged(project.nightrig("report", "parts", "--plan", "plan", "--json")) == expected

    store = begin("resumed")
    script = chance.choice(list(scenarios.values()))
    places = [(name, 0) for name, (first, _) in script.script.items() if first != "not run"]
    if script.settings["retries"]:
        places += [(name, 1) for name, (first, _) in script.script.items() if first in FAILURES] * 3
    (tmp_path / "resumed" / "stop-{}-{}".format(*chance.choice(places))).touch()
    process = project.start("run", "--runtime", "local", "--out", "resumed", *store)
    wait_for((tmp_path / "resumed" / "waiting").exists)
    process.send_signal(chance.choice([signal.SIGTERM, signal.SIGKILL]))
    assert finish(process).code != 0
    assert judged(project.nightrig("run", "--resume", "resumed", "--json")) == expected

    stranger = Folder(tmp_path / "stranger")
    stranger.env["NIGHTRIG_CACHE"] = str(tmp_path / "empty")
    archive = shutil.make_archive(stranger.path / "run", "zip", project.path / "plain")
    shutil.rmtree(project.path)
    assert judged(stranger.nightrig("report", archive, "--json")) == expected
