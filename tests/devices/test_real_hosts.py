"""What real hosts do differently from a plain one: pods, users outside the group, modules and other tools."""

import contextlib
import os
import runpy
import socket
import sys
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.devices import discovery, ports
from nightrig.devices.leases import Leases
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.runtime import launch
from nightrig.runtime.docker import containers, engine_diagnosis
from nightrig.runtime.kubernetes import manifests
from nightrig.values.attempt import Attempt, Order
from nightrig.values.device import Access
from nightrig.values.host import Host, Kubernetes
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice
from support.ascend import AscendHost, npu_smi

ROOT = Path(__file__).parents[2]


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Returns a function that puts a shell script on a PATH that has only `sh` and `cat` besides."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("sh", "cat"):
        (folder / name).symlink_to(f"/bin/{name}")
    monkeypatch.setenv("PATH", str(folder))

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write


@pytest.fixture(autouse=True)
def own_leases(tmp_path, monkeypatch):
    monkeypatch.setenv("NIGHTRIG_LEASES", str(tmp_path / "leases"))


def npu_access(host, **axes):
    return host.device_with(**axes).host


def attempt_with(access, *chips):
    job = find_jobs(Project(ROOT), Choice(devices=("npu",)))[0]
    lock = Lock(job=job.id, axes=job.axes, settings=job.settings, suite=job.suite, device=job.device)
    return Attempt("run", lock, Order(attempt="1"), access, chips, len(chips))


def test_the_shipped_npu_jobs_are_for_arm():
    jobs = find_jobs(Project(ROOT), Choice(devices=("npu",)))
    assert {job.settings["arch"] for job in jobs} == {"aarch64"}


def test_a_user_outside_the_group_gets_chips_in_containers_only(tmp_path, monkeypatch):
    host = AscendHost(tmp_path, chips=(0, 1))
    host.status.write_text("dcmi module initialize failed. ret is -8005\n")
    access = npu_access(host)
    assert Leases("npu", access).usable() == ()
    monkeypatch.setattr(os, "access", lambda path, mode: "davinci" not in str(path))
    assert Leases("npu", access).usable() == ("0", "1")
    assert discovery.require("npu", host.device).driver
    ((detail, fix),) = discovery.container_warnings("npu", access)
    assert "cannot open" in detail and "HwHiAiUser" in fix
    with pytest.raises(InfrastructureError, match=r"cannot open .*davinci_manager\. Join .* HwHiAiUser"):
        discovery.require("npu", host.device, containers=False)


@pytest.mark.parametrize(
    ("uid", "mount", "mark", "warned"), [(7, 21, "", 0), (7, 480, "", 1), (0, 480, "", 0), (7, 21, "/", 1)]
)
def test_private_mounts_are_noticed(tmp_path, monkeypatch, uid, mount, mark, warned):
    access = npu_access(AscendHost(tmp_path))
    for pid, number in (("1", 21), ("self", mount)):
        (tmp_path / pid).mkdir()
        (tmp_path / pid / "mountinfo").write_text(f"{number} 1 8:1 / / rw - ext4 /dev/sda1 rw\n")
    monkeypatch.setattr(discovery, "PROC", tmp_path)
    monkeypatch.setattr(discovery, "CONTAINER_MARKS", [mark])
    monkeypatch.setattr(os, "getuid", lambda: uid)
    assert ["PrivateTmp" in fix for _, fix in discovery.container_warnings("npu", access)] == [True] * warned
    assert not list(discovery.container_warnings("npu", replace(access, status=())))


def test_a_pod_counts_its_chips_from_zero(tmp_path, monkeypatch):
    access = npu_access(AscendHost(tmp_path, chips=(4, 5, 6)))
    selected = launch.chip_selection(attempt_with(access, "6", "5"), renumbered=False)
    assert selected == {"ASCEND_RT_VISIBLE_DEVICES": "1,2"}
    for value in ("0,2", "4,6"):
        monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", value)
        assert Leases("npu", access).usable() == ("4", "6")


def test_a_pod_without_the_version_file_asks_npu_smi(tmp_path, program):
    (tmp_path / "table").write_text(npu_smi("a3", [0, 1]))
    program("npu-smi", f"cat {tmp_path}/table")
    driver = replace(Project(tmp_path).device("npu").host.driver, file=str(tmp_path / "version.info"))
    assert discovery.survey(Access(driver=driver)).driver == "24.1.rc2"
    (tmp_path / "version.info").write_text("Version=25.2.0\nInnerversion=V1\n")
    assert discovery.survey(Access(driver=driver)).driver == "25.2.0"


def test_an_a3_leases_pairs_as_whole_modules(tmp_path):
    host = AscendHost(tmp_path)
    access, cancel = npu_access(host, chip="A3"), threading.Event()

    def hold(count, ids=None, access=access):
        return Leases("npu", access, ids).hold(count, cancel, lambda _: cancel.set())

    with hold(1) as single, hold(2) as pair:
        assert (single, pair) == (("0",), ("2", "3"))
    with hold(2, ["1", "2"], npu_access(host)) as pair:
        assert pair == ("1", "2")
    with pytest.raises(InfrastructureError, match="in whole modules of 2, and 0 can"), hold(2, ["1", "2"]):
        pass
    with hold(1, ["0"]), hold(1, ["3"]), pytest.raises(Cancelled), hold(2):
        pass


def test_optional_mounts_are_given_where_they_exist(tmp_path):
    (tmp_path / "liburma.so.0").touch()
    (tmp_path / "liburma.so").symlink_to("gone")
    access = Access(optional_mounts=("", f"{tmp_path}/liburma*", f"{tmp_path}/topo"))
    folders = dict.fromkeys(("inbox", "outbox", "models", "bytecode"), Path("/x"))
    container = containers.for_attempt(attempt_with(access, "0"), Host(), image="i", user="0", **folders)
    assert [m.source for m in container.mounts if m.source.startswith(str(tmp_path))] == [
        f"{tmp_path}/liburma.so.0"
    ]
    host = AscendHost(tmp_path)
    assert "/usr/lib64/libnl*" in npu_access(host, chip="950").optional_mounts
    assert "/usr/lib64/libnl*" not in npu_access(host).optional_mounts


def test_a_gpu_may_be_named_by_its_uuid(tmp_path, program, monkeypatch):
    program("nvidia-smi", 'case "$1" in --id=0) echo GPU-ab11 ;; --id=1) echo GPU-ab22 ;; esac')
    access = Project(tmp_path).device("cuda").host
    for value, chips in (("GPU-ab22", ("1",)), ("GPU-AB1,1", ("0", "1"))):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
        assert discovery.allowed_chips("cuda", access, ["0", "1"], None) == chips
    for unclear in ("GPU-ab", "MIG-ab11"):
        with pytest.raises(InfrastructureError, match=f"names chip {unclear},"):
            discovery.allowed_chips("cuda", access, ["0", "1"], [unclear])


def test_amd_smi_comes_before_rocm_smi(tmp_path, program):
    access = Project(tmp_path).device("rocm").host
    program("rocm-smi", r"printf 'GPU[0]\t: Device ID: 0x74a1\nGPU[0]\t: GUID: 4\n'")
    assert [chip.id for chip in discovery.survey(access).chips] == ["0"]
    program("amd-smi", r"printf 'gpu,gpu_bdf\r\n0,0000:0c:00.0\r\n1,0000:22:00.0\r\n'")
    assert [chip.id for chip in discovery.survey(access).chips] == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "version", "state"),
    [
        ("Docker", "18.09.0", "warning"),
        ("Docker", "20.10.9+dfsg1", "warning"),
        ("Docker", "20.10.10", "ok"),
        ("Docker", "", "ok"),
        ("Podman", "4.3.1", "ok"),
    ],
)
def test_an_old_docker_is_a_warning(name, version, state):
    assert engine_diagnosis(name, version).state == state


def test_nox_moves_on_from_python_3_10(program, monkeypatch, capsys):
    def start():
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "version_info", (3, 10, 12))
            patch.setattr(os, "execv", lambda path, words: sys.exit(Path(path).name))
            runpy.run_path(str(ROOT / "scripts" / "nox"))
        return ended.value.code

    program("python3.11", "exit 1")  # It has no venv.
    assert start() == 3
    assert "apt-get install python3.11-venv" in capsys.readouterr().err
    program("python3.12", "exit 0")
    assert start() == "python3.12"


def test_a_pod_takes_a_scheduler_annotations_and_a_runtime_class():
    def template(**settings):
        attempt = attempt_with(Access(resource="huawei.com/Ascend910"), "0")
        return manifests.job("a", attempt, "i", Host(kubernetes=Kubernetes(**settings)))["spec"]["template"]

    pod = template(scheduler="volcano", runtime_class="ascend", annotations={"a/b": "c"})
    assert (pod["spec"]["schedulerName"], pod["spec"]["runtimeClassName"]) == ("volcano", "ascend")
    assert pod["metadata"]["annotations"] == {"a/b": "c"}
    assert not {"schedulerName", "runtimeClassName"} & template()["spec"].keys()


def test_attempts_get_ports_that_are_free_and_their_own(monkeypatch):
    with contextlib.ExitStack() as held:
        given = [held.enter_context(ports.reserve_ports("HCCL_IF_BASE_PORT")) for _ in range(8)]
        assert len({each["MASTER_PORT"] for each in given}) == 8
        bases = [int(each["HCCL_IF_BASE_PORT"]) for each in given]
        assert len({base + chip for base in bases for chip in range(32)}) == 8 * 32
        taken = int(given[0]["MASTER_PORT"])
        server = socket.create_server(("127.0.0.1", taken))
    monkeypatch.setattr(ports, "_RENDEZVOUS_BLOCKS", range(taken - 1, taken + 1, 2))
    with server, pytest.raises(InfrastructureError, match="no ports are free"), ports.reserve_ports():
        pass
    with ports.reserve_ports() as again:
        assert again["MASTER_PORT"] == str(taken)
