"""Someone else's run prefers a container, and gets nothing of this host without --trust."""

import os
import pty
import shutil
import subprocess
import sys

import pytest

from nightrig.config.project import Project
from nightrig.repro.trust import RestrictedProject, is_foreign
from nightrig.values.host import Host


@pytest.fixture
def their_zip(project, tmp_path):
    """Its one command fails, and says which variables it got."""
    project.suite("s", {"x": ""}, commands={"c": 'echo "Error: got <${STATE:-}${KEY:+secret}>"; false'})
    project.matrix("s")
    assert project.run("--out", "night").code == 1
    project.settings(forward=["STATE"], secrets=["KEY"])
    project.env |= {"STATE": "forwarded ", "KEY": "a-very-private-value"}
    return shutil.make_archive(tmp_path / "theirs", "zip", project.path / "night")


def test_without_an_engine_a_zip_gets_no_variables_and_a_terminal_is_asked(project, their_zip, tmp_path):
    project.env["DOCKER_HOST"] = f"unix://{tmp_path}/no-engine.sock"
    script = project.nightrig("repro", their_zip, "--json")
    assert "got <>" in script.out and "add --trust" in script.err, script
    trusted = project.nightrig("repro", their_zip, "--json", "--trust")
    assert "got <forwarded secret>" in trusted.out and "add --trust" not in trusted.err, trusted

    ours, terminal = pty.openpty()
    os.write(ours, b"n\n")
    command = [sys.executable, "-m", "nightrig", "repro", their_zip, "--out", "asked"]
    done = subprocess.run(
        command, cwd=project.path, env=project.environment(), stdin=terminal, stderr=terminal
    )
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(terminal)
    assert done.returncode == 2 and not (project.path / "asked").exists(), shown
    assert shown.index("command  c: echo") < shown.index("Run it? [y/N]")


def test_a_zip_of_a_local_run_is_reproduced_in_a_container(project, their_zip, engine, base_image):
    project.in_containers(base_image)
    again = project.nightrig("repro", their_zip, "--json")
    assert again.job["facts"]["runtime"] == "docker" and "got <>" in again.out, again
    assert again.json["repro"]["same_failure"]


def test_another_users_folder_is_foreign_unless_it_is_in_this_hosts_store(tmp_path, monkeypatch):
    assert not is_foreign(str(tmp_path), Host())
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert is_foreign(str(tmp_path), Host())
    assert not is_foreign(str(tmp_path), Host(store=str(tmp_path.parent)))
    assert not is_foreign("nightly-20261101", Host())


def test_a_foreign_run_cannot_change_what_other_jobs_use(project):
    project.settings(mounts=["/data:/in:rw", "/more"], registry="localhost:1/ci", model_cache="/models")
    host = RestrictedProject(Project(project.path)).host()
    assert (host.mounts, host.registry) == (("/data:/in", "/more"), "")
    assert host.model_cache.endswith("untrusted-models")
