import datetime
import functools
import http.server
import json
import os
import re
import resource
import shutil
import threading
import types

import pytest
from msgspec.structs import replace

from nightrig.cli import main
from nightrig.config.jobs import host_arch
from nightrig.doctor import host_checks
from support import index
from support.ascend import AscendHost
from support.gitrepo import Repository
from support.services import free_port


@pytest.fixture
def site(tmp_path):
    """Serves a default index with pytest, and PyTorch's index for the variant cpu."""
    root = tmp_path / "site"
    for folder, wheel in (
        ("simple/pytest", "pytest-9.0-py3-none-any.whl"),
        ("cpu/torch", f"torch-2.15.0.dev{datetime.date.today():%Y%m%d}-py3-none-any.whl"),
    ):
        (root / folder).mkdir(parents=True)
        link = f'<a href="{wheel}#sha256={"0" * 64}" data-core-metadata="true">{wheel}</a>'
        (root / folder / "index.html").write_text(link)
        name, version = wheel.split("-")[:2]
        (root / folder / f"{wheel}.metadata").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Quiet, directory=root)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def project(tmp_path, site, monkeypatch):
    root = tmp_path / "project"
    (root / "pipelines").mkdir(parents=True)
    (root / "pipelines" / "mine.yaml").write_text("pytest: [.]\n")
    mirrors = {"https://download.pytorch.org/whl/nightly": site, "https://gitcode.com": f"file://{tmp_path}"}
    (root / "nightrig.yaml").write_text(f"mirrors: {json.dumps(mirrors)}\n")
    (tmp_path / "kernel" / "yama").mkdir(parents=True)
    (tmp_path / "kernel" / "core_pattern").write_text("core\n")
    monkeypatch.setattr(host_checks, "KERNEL", tmp_path / "kernel")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=50 << 30))
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"{site}/simple")
    monkeypatch.setenv("NIGHTRIG_LEASES", str(tmp_path / "leases"))
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "0.01")
    monkeypatch.chdir(root)
    return root


def write_matrix(project, cells, indexes="{}"):
    (project / "matrix.yaml").write_text(f"matrix: {{{cells}}}\nindexes: {indexes}\n")


@pytest.fixture
def doctor(project, capsys):
    """Returns the findings that are not `ok`, as text, having checked the exit code and the fixes."""

    def run(*options, runtime="local"):
        code = main(["doctor", "--json", "--runtime", runtime, *options])
        report = json.loads(capsys.readouterr().out)
        run.all = [f"{f['state']} {f['check']}: {f['detail']}" for f in report["findings"]]
        assert report["ok"] == (not any(line.startswith("problem") for line in run.all))
        assert code == (0 if report["ok"] else 3)
        assert all(bool(f["fix"]) == (f["state"] != "ok") for f in report["findings"])
        return [line for line in run.all if not line.startswith("ok")]

    return run


def test_a_sound_host_without_a_matrix(doctor, tmp_path):
    assert doctor("--device", "sim", "--store", str(tmp_path / "store")) == []
    assert "ok device: simulated sim chip ids: 0, 1, 2, 3, 4, 5, 6, 7" in doctor.all
    checks = {line.split()[1].rstrip(":") for line in doctor.all}
    assert checks == {"engine", "device", "leases", "cores", "disk", "index", "store"}


@pytest.fixture
def backend_repository(tmp_path):
    """Makes the repository to which the project's mirror sends the npu profile."""
    repository = Repository(tmp_path / "Ascend" / "pytorch.git")
    repository.commit({"setup.py": ""})
    repository.git("branch", "-M", "master")
    return repository


def test_the_whole_night_is_walked(doctor, project, backend_repository, tmp_path):
    AscendHost(project)
    (project / "pipelines" / "gone.yaml").write_text(
        f"pytest: [.]\nsource: {{git: 'file://{tmp_path}/Ascend/pytorch.git', ref: gone}}\n"
    )
    arch = "aarch64" if host_arch() == "x86_64" else "x86_64"
    with index.Index() as server:
        server.add_nightly(f"{datetime.date.today():%Y%m%d}", series="2.17.0")
        server.add_release("2.12.0")
        server.add_release("2.11.0")
        server.add(index.wheel("pytest", "9.0"), index.wheel("torch_npu", "2.12.0", ["torch==2.12.0"]))
        cells = f"npu: {{torch: [nightly, 2.12.0, 2.11.0], suite: [mine, gone], arch: {arch}}}"
        write_matrix(project, cells, json.dumps(server.indexes))
        doctor()
    for expected in (
        f"problem arch: the matrix has npu jobs for {arch},",
        "ok git: https://gitcode.com/Ascend/pytorch.git has master",
        "problem git: .* has no branch, tag or commit 'gone'",
        r"ok torch: npu gets torch 2.17.0.dev.* with torch-npu built from source",
        r"warning torch: npu, torch 2.17.0.dev.* known to accept torch >=2.13",
        rf"ok torch: npu gets torch 2.12.0\+cpu for Python 3.11 on {arch}, with torch-npu 2.12.0",
        "problem torch: npu, torch 2.11.0: there is no wheel of the backend",
    ):
        assert sum(bool(re.match(expected, line)) for line in doctor.all) == 1, (expected, doctor.all)


def test_the_host_of_a_nested_submodule_is_checked(doctor, project, backend_repository, tmp_path):
    AscendHost(project)
    write_matrix(project, "npu: {torch: nightly, suite: mine}")
    outer, inner = Repository(tmp_path / "outer"), Repository(tmp_path / "inner")
    inner.commit({"a": ""})
    outer.add_submodule("inner", inner, "../elsewhere")
    backend_repository.add_submodule("third_party/outer", outer, "https://gitcode.com/outer")
    backend_repository.add_submodule("third_party/Tensorpipe", inner, "https://gitcode.com/skipped")
    (problem,) = (line for line in doctor() if line.startswith("problem git"))
    assert "gitcode.com/elsewhere" in problem
    inner.folder.rename(tmp_path / "elsewhere")
    doctor()
    assert any(line.endswith("its 2 submodule(s) can be fetched") for line in doctor.all)


def test_a_missing_python_and_a_node_that_containers_cannot_open(doctor, project, monkeypatch):
    write_matrix(project, "cpu: {torch: none, suite: mine, python: '3.99'}")
    assert doctor() == ["problem python: the job needs Python 3.99, and this host has none"]
    host = AscendHost(project, chips=(0,))
    for node in host.dev.iterdir():
        node.chmod(0o660)
    owner = (host.dev / "davinci0").stat()
    monkeypatch.setattr(os, "getuid", lambda: owner.st_uid + 1)
    monkeypatch.setattr(os, "getgid", lambda: owner.st_gid + 1)
    for groups, problems in ((("absent",), 1), ((str(owner.st_gid),), 0)):
        device = replace(host.device, host=replace(host.device.host, groups=groups))
        found = host_checks.check_device("npu", device, [], local=False)
        assert sum("containers cannot open" in each.detail for each in found) == problems


def test_an_ascend_host(doctor, project, backend_repository):
    host = AscendHost(project)
    profile = project / "images" / "npu.yaml"
    profile.write_text(
        json.dumps(json.loads(profile.read_text()) | {"activate": [str(project / "set_env.sh")]})
    )
    write_matrix(project, "npu: {torch: nightly, suite: mine, driver: ['>=24.1', '>=25.2']}")
    host.report(health={1: "Critical"}, processes={2: 77})
    (host.dev / "davinci_manager").unlink()
    assert doctor() == [
        "warning device: npu chip 1 is unhealthy (Critical)",
        "warning device: npu chip 2 is in use by process 77",
        f"problem device: npu jobs need {host.dev}/davinci_manager, which is missing",
        f"problem device: local npu jobs need {project}/set_env.sh, which is missing",
        "problem driver: jobs need npu driver >=25.2, and this host's is 24.1.rc2.2",
    ]
    assert any(line.startswith("ok leases: 2 npu chips free") for line in doctor.all)
    shutil.rmtree(host.dev)
    assert doctor() == ["problem device: this host has no npu chip"]


def test_indexes(doctor, project, site, monkeypatch):
    closed = f"127.0.0.1:{free_port()}"
    indexes = f"{{nightly: '{site}/gone', release: 'http://me:hunter2@{closed}'}}"
    write_matrix(project, "cpu: {torch: [nightly, 2.13.0, none], suite: mine}", indexes)
    monkeypatch.setenv("PIP_INDEX_URL", f"{site}/empty")
    default, nightly, release = doctor()
    assert default.startswith("problem index: pytest cannot be found")
    assert nightly == f"problem index: {site}/gone lists no torch: no nightly can be tested"
    assert release.startswith(f"warning index: http://{closed}/torch/ is out of reach")
    assert "hunter2" not in release


def test_a_device_without_jobs_uses_the_matrixs_indexes(doctor, project, site):
    write_matrix(project, "cpu: {torch: none, suite: mine}", f"{{nightly: '{site}/own/{{{{ variant }}}}'}}")
    assert doctor("--device", "sim") == [
        f"warning index: {site}/own/cpu lists no torch: no nightly can be tested"
    ]


def test_kernel_settings_and_disks(doctor, tmp_path, monkeypatch):
    (tmp_path / "kernel" / "core_pattern").write_text("|/usr/share/apport/apport -p%p\n")
    (tmp_path / "kernel" / "yama" / "ptrace_scope").write_text("2\n")
    (tmp_path / "file").touch()
    monkeypatch.setenv("NIGHTRIG_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=1 << 30))
    found = "\n".join(doctor("--device", "cpu"))
    assert re.search(r"warning cores: .* hands cores to .*/usr/share/apport/apport", found)
    assert "warning cores: kernel.yama.ptrace_scope is 2" in found
    assert "problem disk: cannot write the cache" in found
    assert "problem disk: 1.0 GiB free for run folders" in found


@pytest.mark.parametrize(("hard_limit", "free", "cause"), [(4096, 50 << 30, "4096"), (-1, 1 << 20, "1 MiB")])
def test_no_core_is_promised_where_the_agent_would_keep_none(project, monkeypatch, hard_limit, free, cause):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (0, hard_limit))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=free))
    (found,) = host_checks.check_cores(local=True)
    assert found.state == "warning" and cause in found.detail and found.fix


def test_no_engine(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    assert doctor("--device", "cpu", runtime="auto") == [
        "warning engine: no container engine answers, so jobs run locally"
    ]
    assert doctor("--device", "cpu", runtime="docker")[0].startswith("problem engine:")


def test_a_runtime_that_cannot_be_opened(doctor, project, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    (problem,) = doctor("--device", "npu", runtime="kubernetes")  # A cluster's chips are not on this host.
    assert problem.startswith("problem engine: could not read the cluster's settings")
    with (project / "nightrig.yaml").open("a") as file:
        file.write("mounts: [/a:/b:/c]\n")
    (problem,) = doctor("--device", "cpu", runtime="auto")
    assert problem.startswith("problem engine: mounts has '/a:/b:/c'")


def test_missing_programs(doctor, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name in ("bash", "git") else which(name))
    assert doctor("--device", "cpu") == [
        "problem programs: the local runtime needs bash",
        "warning programs: git is missing, so no repository can be fetched and no patch applied",
    ]


def test_base_images(doctor, project, base_image):
    absent = f"127.0.0.1:{free_port()}/absent:1"
    with (project / "nightrig.yaml").open("a") as file:
        file.write(f"base_images: {{cpu: '{base_image}', sim: '{absent}'}}\n")
    assert doctor("--device", "cpu,sim", runtime="docker") == [
        f"problem image: {absent} is not on this host, and cannot be pulled from its registry"
    ]
    assert f"ok image: {base_image} is on this host" in doctor.all


def test_store(doctor, s3):
    assert doctor("--device", "cpu", "--store", f"s3://{s3.bucket}/doctor") == []
    (problem,) = doctor("--device", "cpu", "--store", "s3://no-such-bucket")
    assert problem.startswith("problem store:")


def test_text_gives_each_fix_and_bad_usage_is_refused(project, tmp_path, capsys):
    (tmp_path / "leases").touch()
    assert main(["doctor", "--runtime", "local", "--device", "sim"]) == 3
    text = capsys.readouterr().out
    assert "problem  leases   cannot keep chip leases" in text
    assert "fix: Make that folder writable by all users" in text
    assert text.endswith("1 problem, 0 warnings\n")
    assert main(["doctor", "--device", "nup"]) == 2
    assert "no device 'nup'" in capsys.readouterr().err
