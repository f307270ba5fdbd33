"""The shipped workflows are linted, and the nightly one is run by act."""

import json
import subprocess
from pathlib import Path

import pytest

from support import index
from support.act import Act
from support.project import Folder
from support.services import need

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / ".github" / "workflows" / "nightly.yml"


def test_actionlint_and_zizmor_find_nothing():
    workflows = [*WORKFLOW.parent.glob("*.yml"), *ROOT.glob("src/nightrig/starter/.github/workflows/*.yml")]
    for command in ([need("actionlint"), "-oneline"], [need("zizmor"), "--offline"]):
        done = subprocess.run([*command, *workflows], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert not any("continue-on-error" in file.read_text() for file in workflows)


@pytest.fixture
def act(tmp_path, wheelhouse):
    """Runs the workflow on two jobs; gives act's exit code, its log and the merged run.json."""
    project = Folder(tmp_path / "repository", wheelhouse)
    runner = Act(project, WORKFLOW, tmp_path)

    def run(second, lose="nothing", torch="none", **options):
        project.suite("first", "def test_a(): pass")
        project.suite("second", second)
        project.matrix("first", "second", torch=torch)
        code, log = runner.run("workflow_dispatch", LOSE=lose, **options)
        merged = list(runner.artifacts.glob("run-*/run.json"))
        assert merged, log[-6000:]
        return code, log, json.loads(merged[0].read_text())

    run.artifacts, run.project = runner.artifacts, project
    return run


def test_green_when_both_jobs_pass_on_a_backend_that_was_built_once(act, tmp_path):
    project, store = act.project, tmp_path / "store"
    index.torch("2.12.0+cpu").save(tmp_path / "wheels")
    project.settings(wheelhouses=[*project.host["wheelhouses"], str(tmp_path / "wheels")])
    backend = {"package": "acme", "module": "acme", "path": "backend", "build_requires": ["setuptools"]}
    project.write("images/cpu.yaml", {"extends": "cpu", "backend": backend})
    project.write("backend/setup.py", "import setuptools; setuptools.setup(name='acme', py_modules=['acme'])")
    project.write("backend/acme.py", f"# {tmp_path}")
    code, log, run = act("def test_b(): import acme", torch="2.12.0", variables=[f"NIGHTRIG_STORE={store}"])
    assert (code, run["verdict"], run["counts"]) == (0, "pass", {"passed": 2}), log[-6000:]
    (building,) = [line for line in log.splitlines() if "building acme" in line]
    assert ("build for" in building, len(list(store.glob("builds/*")))) == (True, 1)


def test_red_when_one_crashes_and_its_core_is_in_the_store_only(act, s3):
    crash = """
        import ctypes, os

        def test_b():
            os.write(1, b"::set-output name=planted::1\\n")
            ctypes.string_at(0)
        """
    code, log, run = act(
        crash,
        variables=[f"NIGHTRIG_STORE=s3://{s3.bucket}/fleet", f"NIGHTRIG_S3_ENDPOINT={s3.url}"],
        secrets=[f"{name}={s3.env[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")],
    )
    assert (code, run["verdict"], run["counts"]) == (1, "fail", {"passed": 1, "crashed": 1}), log[-6000:]
    assert "::set-output:: planted" not in log
    assert [key for key in s3.keys(f"fleet/{run['id']}/jobs/") if key.endswith(".zst")]
    assert list(act.artifacts.rglob("*.zst")) == []


def test_red_when_one_never_reports(act):
    code, log, run = act("def test_b(): pass", lose="second")
    assert (code, [job["verdict"] for job in run["jobs"]]) == (1, ["pass", "error"]), log[-6000:]
    assert "never reported" in run["jobs"][1]["reasons"][0]


def test_many_jobs_share_legs_by_runner(tmp_path):
    project = Folder(tmp_path)
    many = list(map(str, range(300)))
    project.matrix(
        "smoke", device="npu", torch="nightly", arch="aarch64", driver=[">=25.2", "24.1.rc2"], n=many
    )
    legs = project.nightrig("plan", "--github", env={"GITHUB_OUTPUT": str(tmp_path / "outputs")}).json[
        "include"
    ]
    assert len(legs) <= 256
    assert len({job for leg in legs for job in leg["jobs"].split(",")}) == 600
    assert {tuple(leg["runner"]) for leg in legs} == {
        ("self-hosted", "npu", "ARM64", "driver-ge25.2"),
        ("self-hosted", "npu", "ARM64", "driver-24.1.rc2"),
    }
    assert all(
        ("ge25.2" in job) == ("driver-ge25.2" in leg["runner"])
        for leg in legs
        for job in leg["jobs"].split(",")
    )
    assert json.loads((tmp_path / "outputs").read_text().splitlines()[0].removeprefix("matrix=")) == {
        "include": legs
    }
