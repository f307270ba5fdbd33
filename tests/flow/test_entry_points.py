"""The ways in: nox from a checkout, and a wheel installed elsewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.project import Folder

ROOT = Path(__file__).parents[2]


def test_nox_returns_each_exit_code_unchanged(project):
    project.suite("good", "def test_a(): pass")
    project.suite("bad", "def test_a(): assert False")
    project.matrix("good")
    nox = [sys.executable, ROOT / "scripts" / "nox", "-s"]
    subprocess.run([*nox, "cli", "--", "--version"], check=True)

    def code(*words):
        env = project.environment() | {"NIGHTRIG_RETRY_SECONDS": "0.1"}
        command = [*nox, "integration", "--", "--device", "cpu", "--runtime", "local", *words]
        return subprocess.run(command, cwd=project.path, env=env).returncode

    assert [code(), code("--suite", "bad"), code("--suite", "absent"), code("--torch", "nightly")] == [
        0,
        1,
        2,
        3,
    ]


@pytest.fixture
def installed(tmp_path, wheelhouse):
    """nightrig from its sdist's wheel, in front of the checkout, with this environment's dependencies."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    offline = ["--no-index", "--find-links", wheelhouse]
    subprocess.run(
        [*uv, "build", *offline, "--python", sys.executable, "-o", tmp_path / "dist", ROOT], check=True
    )
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    subprocess.run(
        [
            *uv,
            "pip",
            "install",
            "--no-deps",
            "--python",
            sys.executable,
            "--target",
            tmp_path / "site",
            wheel,
        ],
        check=True,
    )
    return tmp_path / "site"


def test_init_then_run_from_a_wheel(installed, tmp_path, wheelhouse, torch_wheelhouse):
    project = Folder(tmp_path / "elsewhere", wheelhouse, torch_wheelhouse)
    project.env["PYTHONPATH"] = str(installed)
    where = [sys.executable, "-c", "from nightrig import paths; print(paths.builtin_folder())"]
    assert subprocess.check_output(where, env=os.environ | project.env, text=True).startswith(str(installed))
    done = project.shell(re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])
    assert done.code == 0, done
    runs = [json.loads(file.read_text()) for file in sorted(project.path.glob("runs/*/run.json"))]
    assert [(job["id"], job["counts"]) for run in runs for job in run["jobs"]] == [
        ("cpu-2.13.0-example", {"passed": 2}),
        ("sim-2.13.0-example", {"passed": 2}),
    ]
    assert (project.path / ".github" / "workflows" / "nightly.yml").is_file()
    mine = project.write("matrix.yaml", "mine")
    assert "kept matrix.yaml" in project.nightrig("init").err
    assert mine.read_text() == "mine"
