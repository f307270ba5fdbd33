"""The shipped NPU profile, against what Ascend and PyTorch really publish."""

import subprocess
import sys

import pytest
from msgspec.structs import replace
from packaging.version import Version

from nightrig.cache import Cache
from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.resolve.backend_wheels import backend_wheel
from nightrig.resolve.memo import Memo
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import pinned_versions
from nightrig.resolve.wheel_metadata import read_metadata
from nightrig.values.device import Backend, Device
from nightrig.values.host import Host
from nightrig.values.job import BY_METADATA
from nightrig.values.plan import Choice
from support.index import Index, torch, wheel
from support.jobs import closed_port, contents, layer
from support.project import Folder


def npu_job(folder, torch="nightly", **axes):
    Folder(folder).matrix("smoke", device="npu", torch=torch, **axes)
    (job,) = find_jobs(Project(folder), Choice())
    return job


@pytest.mark.parametrize(
    ("torch", "cann", "version"),
    [
        ("2.14.0", "9.1.0", "2.14.0"),
        ("2.14.0", "9.0.0", ""),
        ("2.15.0", "8.5.0", ""),
        ("2.15.0", "9.1.0", BY_METADATA),
        ("2.20", "9.9.0", BY_METADATA),
    ],
)
def test_only_a_torch_past_the_table_is_paired_by_metadata(tmp_path, torch, cann, version):
    assert npu_job(tmp_path, torch, cann=cann).backend_version == version


def test_past_the_table_a_release_comes_first_and_then_the_source(bench, index):
    bench.stock(*(torch(f"2.{minor}.0+cpu") for minor in (15, 16, 17, 19)))
    for version, needs in {
        "2.14.0": "==2.14.0",
        "2.16.0": "==2.16.0+cpu",
        "2.18.0": "==2.18.0",
        "3": ">=2",
    }.items():
        index.add(wheel("torch-npu", version, [f"torch{needs}"]))
    index.add(wheel("ninja", "1"))
    bench.write({"npu/setup.py": ""})
    backend = Backend("torch-npu", "torch_npu", path="npu", build_requires=("ninja",), source_torch="<2.16")
    job = {"device": Device(type="npu", backend=backend), "backend_version": BY_METADATA}
    lock = bench.lock("2.16.0", **job)
    assert (lock.packages["torch-npu"], lock.backend_source) == ("2.16.0", None)
    assert "newer than the profile's table" in lock.notes[0]
    assert bench.lock("2.15.0", **job).backend_source
    for version in ("2.17.0", "2.19.0"):
        with pytest.raises(ConfigError, match=f"no torch-npu release .* requires torch {version}"):
            bench.lock(version, **job)


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_the_newest_real_torch_npu_is_paired_with_its_torch(tmp_path, arch):
    """It asks pip's own index, so it fails if Ascend changes how its wheels name their torch."""
    solver = Solver(Memo(Cache(tmp_path / "cache", Host())), Target.of({"python": "3.11", "arch": arch}), "")
    (newest,) = solver.solve(SolveRequest(("torch-npu",), ("--no-deps", "--only-binary=:all:")), "it", [])
    (pin,) = pinned_versions(read_metadata(solver.memo, newest).requirements(solver.target)["torch"])
    job = npu_job(tmp_path, pin.public, arch=arch)
    for each in (job, replace(job, backend_version=BY_METADATA)):
        found = backend_wheel(solver, each, []).link
        assert (Version(found.version).release, arch in found.filename) == (
            Version(newest.version).release,
            True,
        )


def test_skipped_submodules_are_not_fetched_at_any_depth(bench, index, git):
    bench.stock(torch("2.13.0+cpu"))
    index.add(wheel("setuptools", "80"), wheel("wheel", "1"))
    leaf, plugin, outer = map(git.repository, ("leaf", "plugin", "outer"))
    for repository in (leaf, plugin, outer):
        repository.commit({"a.cpp": repository.folder.name})
    plugin.add_submodule("unused", leaf, f"{closed_port()}/leaf")
    outer.add_submodule("third_party/plugin", plugin, "../plugin")
    outer.add_submodule("third_party/rpc", leaf, f"{closed_port()}/leaf")
    skip = ("third_party/rpc/", "third_party/plugin/unused")
    backend = Backend("torch-npu", "torch_npu", git=outer.url, skip_submodules=skip)
    lock = bench.lock("2.13.0", device=Device(type="npu", backend=backend))
    files = contents(bench.cache().unpacked(lock.backend_source))
    assert {name for name in files if name.endswith(".cpp")} == {"a.cpp", "third_party/plugin/a.cpp"}
    with pytest.raises(InfrastructureError, match="mirrors"):
        bench.lock("2.13.0", device=Device(type="npu", backend=replace(backend, skip_submodules=skip[:1])))


def test_a_profile_with_its_own_build_command_gets_all_submodules(tmp_path):
    assert npu_job(tmp_path).device.backend.skip_submodules
    Folder(tmp_path).write("images/npu.yaml", {"extends": "npu", "backend": {"build": "make"}})
    assert npu_job(tmp_path).device.backend.skip_submodules == ()


@pytest.mark.parametrize(
    ("version", "builds"), [("2.15.0.dev1+cpu", True), ("2.1.0", False), ("2.17.0", False)]
)
def test_the_build_stops_for_a_torch_that_op_plugin_does_not_list(tmp_path, version, builds):
    source = Folder(tmp_path / "source")
    source.write(
        "third_party/op-plugin/op_plugin/config/op_plugin_functions.yaml", "all_version: [v2.14, v2.15]"
    )
    source.write("ci/build.sh", "echo compiling")
    source.write(f"torch-{version}.dist-info/METADATA", f"Name: torch\nVersion: {version}\n")
    script = f'python() {{ {sys.executable} "$@"; }}\n{npu_job(tmp_path).device.backend.build}'
    done = subprocess.run(["bash", "-ec", script], cwd=source.path, capture_output=True, text=True)
    assert (done.returncode == 0, "compiling" in done.stdout) == (builds, builds)
    assert ("has no operators for torch" in done.stdout) != builds


def test_the_profile_keeps_to_the_tools_that_ascend_uses(bench, index, tmp_path):
    device = npu_job(tmp_path / "shipped").device
    bench.stock(torch("2.13.0+cpu"))
    bench.write({"npu/setup.py": ""})
    versions = {"protobuf": ("6.33.5", "7.0"), "setuptools": ("81.0.0", "82.0"), "wheel": ("0.45.1", "0.49")}
    for name in (line.partition("<")[0] for line in (*device.install, *device.backend.build_requires)):
        index.add(*(wheel(name, version) for version in versions.get(name, ["1"])))
    lock = bench.lock("2.13.0", device=replace(device, backend=replace(device.backend, git="", path="npu")))
    found = lock.packages | layer(lock, "build")
    assert [found[name] for name in versions] == [old for old, _ in versions.values()]


def test_torchcodec_comes_from_torch_s_own_index_or_gets_a_note(bench, index):
    index.add(wheel("torchcodec", "1.0.0"), wheel("datasets", "1", ["torchcodec"]))
    index.add_release("2.13.0")
    assert "may be a CUDA build" in bench.lock("2.13.0", install=("datasets",)).notes[0]
    index.add(wheel("torchcodec", "1.0.0+cpu"), wheel("torchcodec", "1.1.0+cpu"), to="whl/cpu")
    lock = bench.lock("2.13.0", install=("datasets",))
    assert (lock.packages["torchcodec"], lock.notes) == ("1.0.0+cpu", ())
    index.add_nightly(20261203)
    index.add(wheel("torchcodec", "1.1.0.dev20261203+cpu"), to="whl/nightly/cpu")
    assert bench.lock("nightly", install=("torchcodec",)).packages["torchcodec"] == "1.1.0.dev20261203+cpu"


def test_wheels_on_another_host_than_their_index_take_a_mirror_of_their_own(bench):
    other_host = closed_port()

    class Linking(Index):
        def _link(self, path, file):
            return super()._link(path, file).replace('href="', f'href="{other_host}')

    with Linking() as mirror:
        mirror.add_release("2.13.0")
        bench.indexes["release"] = f"{mirror.url}/whl/cpu"
        device = Device(type="npu")
        with pytest.raises(InfrastructureError, match=other_host):
            bench.lock("2.13.0", device=device)
        bench.host = Host(mirrors={f"{other_host}/": f"{mirror.url}/"})
        (locked,) = [each for each in bench.lock("2.13.0", device=device).wheels if each.name == "torch"]
    assert locked.url.startswith(other_host)


def test_the_default_index_s_other_cuda_variant_is_refused_with_the_way_out(bench, index):
    index.add(torch("2.16.0", requires=["cuda-toolkit==13.2.1"]), wheel("cuda-toolkit", "13.2.1"))
    bench.indexes["release"] = closed_port()
    device = Device(type="cuda", variant="cu130", default_index=("cu130",))
    with pytest.raises(InfrastructureError, match="add cu132 to the profile's `default_index`"):
        bench.lock("2.16.0", device=device)
    assert bench.lock("2.16.0", device=replace(device, default_index=("cu132",))).torch == "2.16.0"
