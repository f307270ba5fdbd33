"""What is decided without an engine: variables, mounts, Dockerfiles and the input folder."""

import os
import subprocess
import sys
from unittest import mock
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.prepare import system, variables
from nightrig.prepare.variables import secret_values
from nightrig.runtime.base import fill_inbox
from nightrig.runtime.docker.containers import Mount, host_mounts, inherited
from nightrig.runtime.docker.description import describe
from nightrig.runtime.docker.images import ImageRegistry
from nightrig.values.attempt import Order
from nightrig.values.host import Host
from nightrig.values.plan import Choice


def environment(**values):
    return mock.patch.dict(os.environ, values, clear=True)


def test_secret_values():
    with environment(
        HF_TOKEN="hf_abcdefgh",
        HF_TOKEN_2="hf_second_one",
        HF_TOKENIZER="bert-base-uncased",
        HF_HUB_DISABLE_IMPLICIT_TOKEN="1",
        HF_TOKEN_PATH="/a/long/path",
        HF_ENDPOINT="https://mirror.example:8443/a@b",
        https_proxy="http://me:p%40ss@proxy:3128",
        no_proxy="localhost:80",
        DEPLOY_A="x1",
        DEPLOY_EMPTY="",
        UNRELATED_TOKEN="not-given-to-jobs",
    ):
        found = secret_values(Host(secrets=("DEPLOY_*",)))
    assert sorted(found.values()) == ["hf_abcdefgh", "hf_second_one", "p%40ss", "p@ss", "x1"]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1),
    st.sampled_from(["http://", ""]),
)
def test_any_proxy_password_is_a_secret(password, scheme):
    with environment(HTTP_PROXY=f"{scheme}me:{quote(password, safe='')}@proxy:3128"):
        assert password in secret_values(Host()).values()


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (("*",), {"PLAIN"}),
        (("*_TOKEN", "A*", "G*"), set()),
        (("AWS_*", "GITHUB_STEP_SUMMARY", "PATH"), set()),
        (("GITHUB_TOKEN", "PYTEST_*"), {"GITHUB_TOKEN", "PYTEST_ADDOPTS"}),
        (("GITHUB_*",), {"GITHUB_TOKEN"}),
    ],
)
def test_what_a_glob_forwards(forward, expected):
    names = (
        "PLAIN PATH AWS_SESSION_TOKEN ACTIONS_RUNTIME_TOKEN GITHUB_TOKEN GITHUB_STEP_SUMMARY PYTEST_ADDOPTS"
    )
    with environment(**dict.fromkeys(names.split(), "x")):
        assert set(variables.inherited(Host(forward=forward))) == expected


def test_a_container_gets_host_paths_only_where_they_are_mounted():
    with environment(HF_HOME="/home/me/hf", HF_DATASETS_CACHE="/data/sets", HF_TOKEN="/starts-with-a-slash"):
        assert set(inherited(Host(mounts=("/data",)))) == {"HF_DATASETS_CACHE", "HF_TOKEN"}


def test_mounts():
    with environment(HOME="/home/me"):
        mounts = host_mounts(Host(mounts=("/a/", "/a:/b", "~/c:rw", "/a b:/d:ro")))
    assert mounts == [
        Mount("/a", "/a"),
        Mount("/a", "/b"),
        Mount("/home/me/c", "/home/me/c", True),
        Mount("/a b", "/d"),
    ]
    for text in ("", "data", "/a:b", "/a:/b:z", "/a:/b:/c:ro"):
        with pytest.raises(ConfigError, match="HOST"):
            host_mounts(Host(mounts=(text,)))


@pytest.mark.parametrize("name", ["a b", "a;reboot", "$(id)", "-o", "a\nRUN id", "a\n", ""])
def test_a_package_name_is_never_a_command(name):
    with pytest.raises(ConfigError, match="not a system package"):
        system.packages([name], "apt")


@pytest.mark.parametrize("address", ["https://hub.example/ci", "hub.example:5000", "hub.example/ci:latest"])
def test_a_registry_is_a_repository(address):
    with pytest.raises(ConfigError, match="HOST/REPOSITORY"):
        ImageRegistry(None, address, [], print, None)


def described(folder, device, axes="", **host):
    (folder / "pipelines").mkdir(exist_ok=True)
    (folder / "pipelines/mine.yaml").write_text("system: [libgl, libsndfile, jq]\npytest: []\ndevices: 2\n")
    (folder / "matrix.yaml").write_text(f"matrix:\n  {device}: {{torch: nightly, suite: mine, {axes}}}\n")
    (job,) = find_jobs(Project(folder), Choice())
    return " ".join(describe(job, Host(**host)).replace("\\\n", "").split())


def test_describe_needs_no_engine_and_shows_no_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefgh")
    text = described(tmp_path, "npu")
    assert "FROM quay.io/ascend/cann:9.1.0-910b-ubuntu22.04-py3.11" in text
    assert "--no-install-recommends jq libgl1 libglib2.0-0 libsndfile1 &&" in text
    assert "--device /dev/davinci0 --device /dev/davinci1 --device /dev/davinci_manager" in text
    assert "src=/usr/local/dcmi,dst=/usr/local/dcmi,ro" in text
    assert "--env ASCEND_RT_VISIBLE_DEVICES=0,1" in text
    assert "--env HF_TOKEN " in text
    assert "hf_abcdefgh" not in text


def test_describe_for_yum_and_for_gpus(tmp_path):
    text = described(tmp_path, "npu", "os: openeuler24.03")
    assert "yum $trust install -y --setopt=install_weak_deps=False glib2 jq libsndfile mesa-libGL &&" in text
    assert "apt-get" not in text
    text = described(tmp_path, "cuda", base_images={"cuda": "my/base:1"})
    assert "FROM my/base:1" in text
    assert """--gpus '"device=0,1"'""" in text


def test_the_inbox_holds_the_agent_and_nothing_of_the_orchestrator(tmp_path):
    order = Order(attempt="1", pytest=("tests",))
    fill_inbox(tmp_path, order)
    assert msgspec.json.decode((tmp_path / "order.json").read_bytes(), type=Order) == order
    assert sorted(os.listdir(tmp_path / "lib/nightrig")) == ["__init__.py", "agent", "parity"]
    subprocess.run([sys.executable, "-S", "-c", "import nightrig.agent"], cwd=tmp_path / "lib", check=True)
