"""Runs a workflow with act, on this host. Artifacts are folders, through stand-in actions."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from support.services import need

ROOT = Path(__file__).parents[2]

CHECKOUT = """
import os, shutil
source = os.environ["CHANGED" if os.environ["WHAT"] == "change" else "REPOSITORY"]
shutil.copytree(source, os.environ["WHAT"] or ".", dirs_exist_ok=True)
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
        folder = target if os.environ["MERGE"] else target / artifact.name
        shutil.copytree(artifact, folder, dirs_exist_ok=True)
"""


def stand_in(folder, script):
    folder.mkdir()
    (folder / "main.py").write_text(script)
    inputs = {"NAME": "name", "PATTERN": "pattern", "WHAT": "path", "MERGE": "merge-multiple"}
    env = {variable: f"${{{{ inputs.{name} }}}}" for variable, name in inputs.items()}
    action = {
        "name": folder.name,
        "description": "A stand-in",
        "inputs": {name: {"description": name, "default": ""} for name in inputs.values()},
        "runs": {
            "using": "composite",
            "steps": [{"shell": "bash", "env": env, "run": f"{sys.executable} {folder / 'main.py'}"}],
        },
    }
    (folder / "action.yml").write_text(json.dumps(action))
    return folder


class Act:
    """Makes the project a repository with this one workflow. `folder` holds the actions and artifacts."""

    def __init__(self, project, workflow, folder):
        self.project, self.folder, self.artifacts = project, folder, folder / "artifacts"
        self.artifacts.mkdir()
        nox = [sys.executable, str(ROOT / "scripts" / "nox")]
        subprocess.run([*nox, "-s", "cli", "--", "--version"], check=True)
        project.write("scripts/nox", f'#!/bin/sh\nexec {" ".join(nox)} "$@"\n').chmod(0o755)
        text = workflow.read_text()
        project.write(f".github/workflows/{workflow.name}", text)
        scripts = {"upload-artifact": UPLOAD, "download-artifact": DOWNLOAD, "checkout": CHECKOUT}
        # act would fetch any action that is not mapped, even for a step that it skips.
        uses = set(re.findall(r"uses: (\S+/(\S+)@\S+)", text))
        assert len(uses) == len(set(re.findall(r"uses: (\S+)", text)))
        self.actions = {use: stand_in(folder / name, scripts.get(name, "exit(1)")) for use, name in uses}
        git = ["git", "-C", project.path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run([*git, "init", "-q"], check=True)
        subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)

    def run(self, *words, variables=(), secrets=(), **env):
        """Returns act's exit code and its log. `words` start with the event."""
        kept = ("PATH", "NIGHTRIG_CACHE", "NIGHTRIG_CONFIG", "AWS_EC2_METADATA_DISABLED")
        own = {
            "HOME": str(self.folder),
            "ACT_DISABLE_VERSION_CHECK": "1",
            "DOCKER_HOST": f"unix://{self.folder}/none.sock",
            "ARTIFACTS": str(self.artifacts),
            "LOSE": "nothing",
            "REPOSITORY": str(self.project.path),
        }
        env = {name: os.environ[name] for name in kept} | self.project.env | own | env
        command = [need("act"), *words, "-P", "ubuntu-latest=-self-hosted", "--action-offline-mode"]
        command += ["--container-daemon-socket", "-", "--no-cache-server"]
        command += ["--cache-server-addr", "127.0.0.1", "--artifact-server-addr", "127.0.0.1"]
        command += [f"--local-repository={use}={folder}" for use, folder in self.actions.items()]
        command += [f"--var={pair}" for pair in variables] + [f"--secret={pair}" for pair in secrets]
        done = subprocess.run(
            command, cwd=self.project.path, env=env, capture_output=True, text=True, timeout=900
        )
        return done.returncode, done.stdout + done.stderr
