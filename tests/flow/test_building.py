"""`nightrig build`, and hosts that take its wheels from the store. Each cache folder stands for one host."""

import json
import secrets

import pytest

from support.index import torch, wheel

FAKE_TORCH = """
import torch_acme
class acme: pass
class ones:
    def __init__(self, size, device): self.size = size
    def sum(self): return self
    def item(self): return self.size
"""

SETUP = """
import os, secrets, setuptools
open("torch_acme.py", "w").write(f"SDK = {os.environ.get('SDK')!r}\\nBUILD = {secrets.token_hex(8)!r}")
setuptools.setup(name="torch-acme", version="1.0", py_modules=["torch_acme"])
"""

TEST = """
import os, torch_acme
def test_toolkit():
    assert torch_acme.SDK == os.environ.get("SDK")
"""


@pytest.fixture
def acme(project, tmp_path):
    """A project with two suites, on a device whose backend is built from a folder."""
    torch("2.12.0+cpu", FAKE_TORCH).save(tmp_path / "wheels")
    project.settings(wheelhouses=[*project.host["wheelhouses"], str(tmp_path / "wheels")])
    # The comment keeps another test's image layers from being used.
    project.write("backend/setup.py", f"{SETUP}# {secrets.token_hex(8)}")
    for name in ("first", "second"):
        project.suite(name, TEST, uses_device=False, env={"SUITE": name})
    project.matrix("first", "second", device="acme", torch="2.12.0")
    write_profile(project)
    return project


def write_profile(project, **settings):
    backend = {"package": "torch-acme", "module": "torch_acme", "path": "backend"}
    profile = {"type": "acme", "default_index": "cpu", "host": {"simulated_chips": 1}}
    backend["build_requires"] = ["setuptools"]
    project.write("images/acme.yaml", {**profile, "backend": backend, **settings})


def on(project, host):
    return {"env": {"NIGHTRIG_CACHE": str(project.path.parent / host)}}


def built_wheels(folder):
    locks = (json.loads(path.read_text()) for path in sorted(folder.glob("jobs/*/lock.json")))
    return [each["sha256"] for lock in locks for each in lock["wheels"] if each["built"]]


def test_one_host_builds_and_another_takes_that_wheel_for_all_suites(acme, runtime, s3):
    if runtime == "docker":
        acme.settings(base_images={"acme": acme.host["base_images"]["cpu"]})
    write_profile(acme, toolkit="echo 4.2")
    store, outputs = f"--store=s3://{s3.bucket}/fleet", acme.path / "outputs"
    assert (
        acme.nightrig("plan", "--github", "--out=plan", store, env={"GITHUB_OUTPUT": str(outputs)}).code == 0
    )
    (leg,) = json.loads(dict(line.split("=", 1) for line in outputs.read_text().split())["builds"])["include"]

    words = ["build", "--plan=plan", f"--runtime={runtime}", store, "--json"]
    first = acme.nightrig(*words, f"--only={leg['jobs']}", **on(acme, "builder"))
    (built,) = first.job["wheels"]
    assert (first.code, first.err.count("building torch-acme")) == (0, 1)
    assert f"fleet/blobs/{built['sha256']}" in s3.keys("fleet/")

    run = acme.run("--plan=plan", "--out=run", store, runtime=runtime, **on(acme, "runner"))
    assert run.code == 0, run
    assert built_wheels(acme.path / "run") == [built["sha256"]] * 2


@pytest.mark.slow
def test_a_stored_wheel_is_used_only_for_its_own_key_and_hash(acme, tmp_path):
    script = acme.write("sdk.sh", "export SDK=4.2")
    write_profile(acme, activate=str(script), toolkit="echo $SDK")
    store = tmp_path / "store"
    acme.settings(store=str(store))
    assert acme.nightrig("plan", "--out=plan", "--suite=first").code == 0

    def build(host):
        done = acme.nightrig("build", "--plan=plan", "--runtime=local", "--json", **on(acme, host))
        assert done.code == 0, done
        return done.job["wheels"][0]["sha256"], done.err

    first, _ = build("a")
    assert build("b")[0] == first
    (store / "blobs" / first).write_bytes(b"something else")
    second, said = build("c")
    assert (second != first, "its hash differs" in said) == (True, True)
    assert build("a")[0] == second  # The store's build replaces this host's own.
    assert acme.run("--suite=first", **on(acme, "a")).code == 0

    (old_record,) = store.glob("builds/*")
    script.write_text("export SDK=4.3")
    upgraded = acme.run("--suite=first", **on(acme, "a"))
    assert upgraded.code == 0, upgraded
    assert upgraded.job["comparison"]["changes"] == [{"name": "toolkit", "before": "4.2", "after": "4.3"}]

    build("a")
    (new_record,) = set(store.glob("builds/*")) - {old_record}
    new_record.write_bytes(old_record.read_bytes())
    third, said = build("d")
    assert (third != second, "the record of another build" in said) == (True, True)


def test_a_failed_build_has_the_exit_code_of_its_cause_and_keeps_the_backend(acme, tmp_path):
    acme.suite("first", {"setup.py": "", "pyproject.toml": BROKEN}, install=["."])
    acme.suite("second", TEST, install=["absent"])
    assert acme.nightrig("plan", "--out=plan").code == 2
    words = ["build", "--plan=plan", "--runtime=local", f"--store={tmp_path / 'store'}"]
    done = acme.nightrig(*words)
    assert (done.code, "the suite's source does not build" in done.err) == (1, True), done
    assert "absent" in done.err
    assert len(list(tmp_path.glob("store/builds/*"))) == 1
    assert acme.nightrig(*words, "--device=npu").code == 2


def test_a_wheel_file_and_the_backend_s_own_tests_reach_another_host(acme, tmp_path):
    acme.write(
        "pipelines/own.yaml",
        {"source": {"ref": "backend", "only": ["test"]}, "pytest": [], "uses_device": False},
    )
    acme.write("backend/test/test_own.py", TEST)
    assert acme.run("--suite=own").json["counts"] == {"passed": 1}

    file = wheel("torch_acme", "7", code="SDK = 'mine'").save(tmp_path / "dist")
    assert acme.nightrig("plan", "--out=plan", "--suite=first", f"--backend={file}").code == 0
    file.unlink()
    run = acme.run("--plan=plan", "--cpu-control=0", **on(acme, "other"))
    assert (run.code, "'mine'" in run.job["tests"][0]["message"]) == (1, True), run


BROKEN = """
project = {name = "plugin", version = "1"}
build-system = {requires = [], build-backend = "missing"}
"""
