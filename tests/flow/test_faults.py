"""Faults through the whole command, in both runtimes. tests/agent has many more, on the agent alone."""

import json
import re
import shutil
from xml.etree import ElementTree

import pytest

from support.faults import FAULTS, HANG_LIMIT
from support.project import outcomes


def run_all(project, runtime, tmp_path, suites):
    """`suites` maps a name to its settings; its files are already in suites/NAME."""
    project.settings(mounts=[f"{tmp_path / 'notes'}:{tmp_path / 'notes'}:rw"])
    for name, settings in suites.items():
        (tmp_path / "notes" / name).mkdir(parents=True)
        project.suite(name, {}, env={"FAULT_TMP": str(tmp_path / "notes" / name)}, **settings)
    project.matrix(*suites)
    run = project.run("--out", "out", "-j", "2", runtime=runtime)
    assert run.code == 1, run
    cases = ElementTree.parse(project.path / "out" / "junit.xml").iter("testcase")
    assert len(list(cases)) >= sum(run.json["counts"].values())
    return {job["axes"]["suite"]: job for job in run.json["jobs"]}


def evidence(job, test):
    (found,) = (each for each in job["tests"] if each["id"] == test)
    return "\n".join(found.get(part, "") for part in ("message", "detail", "output"))


def test_our_own_faults(project, runtime, tmp_path):
    plain = [name for name, fault in FAULTS.items() if not fault.plugins]
    chosen = {re.sub(r"\W+", "-", name): FAULTS[name] for name in plain[:: len(plain) // 5]}
    suites = {}
    for name, fault in chosen.items():
        for file, text in fault.files.items():
            project.write(f"suites/{name}/{file}", text)
        limit = {"timeout": {"test": HANG_LIMIT}} if fault.hangs else {}
        suites[name] = {"pytest": list(fault.arguments), "retries": fault.retries, **limit}
    jobs = run_all(project, runtime, tmp_path, suites)
    assert {name: (job["verdict"], outcomes(job)) for name, job in jobs.items()} == {
        name: (fault.verdict, fault.outcomes) for name, fault in chosen.items()
    }


@pytest.mark.slow
def test_the_fault_corpus(project, runtime, tmp_path, shared):
    cases = {file.parent.name: json.loads(file.read_text()) for file in shared.glob("faults/*/expected.json")}
    for name in cases:
        shutil.copytree(
            shared / "faults" / name, project.path / "suites" / name, copy_function=shutil.copyfile
        )
    limits = {name: {"timeout": {"test": 5 if "hang" in name else 60}} for name in cases}
    for name, job in run_all(project, runtime, tmp_path, limits).items():
        case, found = cases[name], outcomes(job)
        assert (job["verdict"], found.keys()) == (case["verdict"], case["tests"].keys()), name
        for test, right in case["tests"].items():
            assert found[test] in (right if isinstance(right, list) else [right]), (name, test)
        for test, texts in case.get("evidence", {}).items():
            assert all(text in evidence(job, test) for text in texts), name
