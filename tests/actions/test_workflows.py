"""The shipped workflows: linted, and really run by act. Artifacts are folders, through stand-in actions."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.project import Folder
from support.services import need

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / ".github" / "workflows" / "nightly.yml"

CHECKOUT = """
import os, shutil
shutil.copytree(os.environ["REPOSITORY"], ".", dirs_exist_ok=True)
"""
UPLOAD = """
import fnmatch, os, pathlib, shutil
source, *excluded = os.environ["WHAT"].split()
target = pathlib.Path(os.environ["ARTIFACTS"], os.environ["NAME"])
def ignored(folder, names):
    return [n for n in names if any(fnmatch.fnmatch(f"{folder}/{n}", p[1:]) for p in excluded)]
if os.path.isdir(source) and not target.name.endswith(os.environ["LOSE"]):
    shutil.copytree(source, target, ignore=ignored)
"""
DOWNLOAD = """
import os, pathlib, shutil
artifacts, target = pathlib.Path(os.environ["ARTIFACTS"]), pathlib.Path(os.environ["WHAT"])
if os.environ["NAME"]:
    shutil.copytree(artifacts / os.environ["NAME"], target)
else:
    for artifact in artifacts.glob(os.environ["PATTERN"]):
        shutil.copytree(artifact, target / artifact.name)
"""


def test_actionlint_and_zizmor_find_nothing():
    workflows = sorted(WORKFLOW.parent.glob("*.yml"))
    for command in ([need("actionlint"), "-oneline"], [need("zizmor"), "--offline"]):
        done = subprocess.run([*command, *workflows], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert not any("continue-on-error" in file.read_text() for file in workflows)


def stand_in(folder, script):
    folder.mkdir()
    (folder / "main.py").write_text(script)
    env = {"NAME": "${{ inputs.name }}", "PATTERN": "${{ inputs.pattern }}", "WHAT": "${{ inputs.path }}"}
    action = {
        "name": folder.name,
        "description": "A stand-in",
        "inputs": {name: {"description": name, "default": ""} for name in ("name", "pattern", "path")},
        "runs": {
            "using": "composite",
            "steps": [{"shell": "bash", "env": env, "run": f"{sys.executable} {folder / 'main.py'}"}],
        },
    }
    (folder / "action.yml").write_text(json.dumps(action))
    return folder


@pytest.fixture
def act(tmp_path, wheelhouse):
    """Runs the workflow on two jobs; gives act's exit code, its log and the merged run.json."""
    project = Folder(tmp_path / "repository", wheelhouse)
    nox = [sys.executable, str(ROOT / "scripts" / "nox")]
    subprocess.run([*nox, "-s", "cli", "--", "--version"], check=True)
    project.write("scripts/nox", f'#!/bin/sh\nexec {" ".join(nox)} "$@"\n').chmod(0o755)
    shutil.copy(WORKFLOW, project.write(".github/workflows/nightly.yml", ""))
    artifacts = tmp_path / "artifacts"
    artifacts.mkdir()
    scripts = {"upload-artifact": UPLOAD, "download-artifact": DOWNLOAD, "checkout": CHECKOUT}
    # act would fetch any action that is not mapped, even for a step that it skips.
    uses = set(re.findall(r"uses: (\S+/(\S+)@\S+)", WORKFLOW.read_text()))
    assert len(uses) == len(set(re.findall(r"uses: (\S+)", WORKFLOW.read_text())))
    actions = {use: stand_in(tmp_path / name, scripts.get(name, "exit(1)")) for use, name in uses}
    git = ["git", "-C", project.path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)

    def run(second, lose="nothing", variables=(), secrets=()):
        project.suite("first", "def test_a(): pass")
        project.suite("second", second)
        project.matrix("first", "second")
        kept = {
            name: os.environ[name]
            for name in ("PATH", "NIGHTRIG_CACHE", "NIGHTRIG_CONFIG", "AWS_EC2_METADATA_DISABLED")
        }
        env = (
            kept
            | project.env
            | {
                "HOME": str(tmp_path),
                "ACT_DISABLE_VERSION_CHECK": "1",
                "DOCKER_HOST": f"unix://{tmp_path}/none.sock",
                "ARTIFACTS": str(artifacts),
                "LOSE": lose,
                "REPOSITORY": str(project.path),
            }
        )
        command = [
            need("act"),
            "workflow_dispatch",
            "-P",
            "ubuntu-latest=-self-hosted",
            "--action-offline-mode",
        ]
        command += ["--container-daemon-socket", "-", "--no-cache-server"]
        command += ["--cache-server-addr", "127.0.0.1", "--artifact-server-addr", "127.0.0.1"]
        command += [f"--local-repository={use}={folder}" for use, folder in actions.items()]
        command += [f"--var={pair}" for pair in variables] + [f"--secret={pair}" for pair in secrets]
        done = subprocess.run(command, cwd=project.path, env=env, capture_output=True, text=True, timeout=900)
        log = done.stdout + done.stderr
        merged = list(artifacts.glob("run-*/run.json"))
        assert merged, log[-6000:]
        return done.returncode, log, json.loads(merged[0].read_text())

    run.artifacts = artifacts
    return run


def test_green_when_both_jobs_pass(act):
    code, log, run = act("def test_b(): pass")
    assert (code, run["verdict"], run["counts"]) == (0, "pass", {"passed": 2}), log[-6000:]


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
