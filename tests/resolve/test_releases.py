import time

import pytest

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.resolve import torch_index
from nightrig.values.base import encode
from nightrig.values.device import Access, Backend, Device
from nightrig.values.host import Host
from nightrig.values.suite import Source
from support.index import commit_of, torch, wheel
from support.jobs import PYTHON, TOOLS, closed_port, contents, layer

CUDA = ["nvidia-cuda-runtime-cu12==12.8.90"]


def test_a_wheelhouse_needs_no_index_and_is_linked_not_copied(bench, index):
    bench.stock(torch("2.13.0+cpu"), *(wheel(name, "0.5") for name in ("pytest", *TOOLS)))
    lock = bench.lock("2.13.0")
    assert index.requests == []
    assert (lock.torch, lock.torch_commit) == ("2.13.0+cpu", commit_of("2.13.0"))
    assert layer(lock, "tools") == dict.fromkeys(TOOLS, "0.5")
    assert all(bench.cache().wheel(w).samefile(bench.wheelhouse / w.filename) for w in lock.wheels)
    assert str(bench.root.parent).encode() not in encode(lock)


def test_another_host_finds_wheelhouse_wheels_on_the_indexes(bench, index, tmp_path):
    bench.stock(torch("2.13.0+cpu"), wheel("pytest", "1.0"))
    index.add_release("2.13.0")
    lock = bench.lock("2.13.0")
    bench.host, bench.cache_folder = Host(), tmp_path / "other"
    assert {w.name for w in lock.wheels if not w.url and bench.cache().wheel(w)} == {"torch", "pytest"}


def test_a_release_from_pytorch_s_index_is_resolved_once(bench, index):
    index.add_release("2.13.0")
    index.add(torch("2.13.0"))
    first = bench.lock("2.13.0")
    index.requests.clear()
    assert bench.lock("2.13.0") == first
    assert (first.torch, first.notes, index.requests) == ("2.13.0+cpu", (), [])


def test_an_unknown_release_lists_the_known_ones(bench, index):
    index.add_release("2.13.0")
    with pytest.raises(ConfigError, match=r"no torch 2\.31\.0 .* it has 2\.13\.0"):
        bench.lock("2.31.0")
    with pytest.raises(ConfigError, match="write nightly, nightly-YYYYMMDD"):
        bench.lock("latest")


@pytest.mark.parametrize("allowed", ["*", "cu128", "cu12*"])
def test_the_default_index_stands_in_at_once_with_a_note(bench, index, monkeypatch, allowed):
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "600")
    bench.indexes["release"] = closed_port()
    index.add(torch("2.13.0", requires=CUDA), wheel("nvidia-cuda-runtime-cu12", "12.8.90"))
    lock = bench.lock("2.13.0", device=Device(type="cpu", default_index=(allowed,)))
    assert lock.torch == "2.13.0"
    assert "default index's cu128 build" in lock.notes[0]


def test_a_build_that_does_not_suit_the_device_is_refused_everywhere(bench, index):
    bench.indexes["release"] = closed_port()
    index.add(torch("2.13.0", requires=CUDA), wheel("nvidia-cuda-runtime-cu12", "12.8.90"))
    bench.stock(torch("2.13.0+rocm7.2"))
    reasons = r"wheelhouse has a rocm7\.2 build.*out of reach.*default index has a cu128 build.*takes cpu"
    with pytest.raises(InfrastructureError, match=reasons):
        bench.lock("2.13.0", device=Device(type="npu", default_index=("cpu",)))


def test_siblings_come_from_where_torch_does(bench, index):
    bench.indexes["release"] = closed_port()
    untagged = wheel("torchvision", "0.28.0", ["torch==2.13.0"])
    bench.stock(torch("2.13.0+cpu"), untagged)
    index.add(wheel("timm", "1.0", ["torchvision"]))
    with pytest.raises(
        InfrastructureError, match=r"same place.*wheelhouse has no torchvision for torch 2.13.0\+cpu"
    ):
        bench.lock("2.13.0", install=("timm",))
    index.add(torch("2.13.0"), untagged, wheel("torchvision", "0.29.0", ["torch==2.14.0"]))
    assert layer(bench.lock("2.13.0", install=("timm",)), "torch") == {
        "torch": "2.13.0",
        "torchvision": "0.28.0",
    }


def test_a_sibling_that_pins_this_torch_beats_a_newer_one_that_merely_allows_it(bench, index):
    for version in ("2.9.0", "2.13.0"):
        index.add_release(version)
    index.add(wheel("torchaudio", "2.9.0+cpu", ["torch (==2.9.0)"]), to="whl/cpu")
    index.add(wheel("torchaudio", "2.11.0+cpu"), wheel("torchaudio", "2.12.0+cpu"), to="whl/cpu")
    assert bench.lock("2.9.0", install=("torchaudio",)).packages["torchaudio"] == "2.9.0+cpu"
    assert bench.lock("2.13.0", install=("torchaudio",)).packages["torchaudio"] == "2.12.0+cpu"
    assert bench.lock("2.13.0", install=("torchaudio<2.12",)).packages["torchaudio"] == "2.11.0+cpu"


def test_no_index_keeps_away_from_pytorch_s_own(bench, index, monkeypatch):

    monkeypatch.setattr(torch_index, "_PYTORCH", f"{index.url}/whl/")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    bench.indexes["default"] = ""
    index.add_release("2.13.0")
    with pytest.raises(InfrastructureError, match="no-index"):
        bench.lock("2.13.0")
    assert index.requests == []


def test_a_damaged_wheel_is_named(bench):
    bench.stock()
    (bench.wheelhouse / "torch-2.13.0+cpu-py3-none-any.whl").write_text("<html>proxy login</html>")
    with pytest.raises(InfrastructureError, match=r"any\.whl is damaged"):
        bench.lock("2.13.0")


def test_unpinned_answers_last_an_hour_and_outlive_the_index(bench, index, monkeypatch):
    now = time.time()
    index.add(wheel("einops", "1.0"))
    job = bench.job(install=("einops",))
    bench.resolve(job)
    index.add(wheel("einops", "2.0"))
    assert bench.resolve(job)["job"].packages["einops"] == "1.0"
    assert bench.resolve(job, refresh=True)["job"].packages["einops"] == "2.0"
    index.add(wheel("einops", "3.0"))
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    index.fail(100)
    stale = bench.resolve(job)["job"]
    assert stale.packages["einops"] == "2.0"
    assert "out of reach, so versions are those resolved at" in stale.notes[0]
    index.recover()
    assert bench.resolve(job)["job"].packages["einops"] == "3.0"


def test_exact_pins_never_expire_but_a_changed_wheelhouse_counts(bench, index, monkeypatch):
    now = time.time()
    bench.stock()
    first = bench.lock(install=("pytest==1.0",))
    monkeypatch.setattr(time, "time", lambda: now + 7 * 86400)
    index.requests.clear()
    assert (bench.lock(install=("pytest==1.0",)), index.requests) == (first, [])
    bench.stock(wheel("pytest", "1.0", code="patched = True"))
    assert bench.lock(install=("pytest==1.0",)).wheels[0].sha256 != first.wheels[0].sha256


def test_tools_are_best_effort(bench):
    bench.indexes["default"] = closed_port()
    bench.stock(wheel("pytest", "1.0"), wheel("py-spy", "1.0"))
    lock = bench.lock()
    assert (lock.packages, layer(lock, "tools")) == ({"pytest": "1.0"}, {"py-spy": "1.0"})
    assert "pystack, zstandard" in lock.notes[0]


def test_a_backend_release_never_moves_torch(bench, index):
    bench.stock(torch("2.13.0+cpu"))
    index.add(torch("2.12.0"), wheel("pyyaml", "6"), wheel("scipy", "1"))
    index.add(*(wheel("torch-npu", v, [f"torch=={v}", "pyyaml"]) for v in ("2.12.0", "2.13.0", "2.14.0")))
    device = Device(type="npu", install=("scipy",), backend=Backend("torch_npu", "torch_npu"))
    forced = bench.lock("2.13.0", device=device, backend_version="2.12.0")
    assert layer(forced, "torch") == {"torch": "2.13.0+cpu", "torch-npu": "2.12.0"}
    assert layer(forced, "dependencies").keys() == {"pytest", "pyyaml", "scipy"}
    assert "asks for torch==2.12.0" in forced.notes[0]
    assert bench.lock("2.13.0", device=device).packages["torch-npu"] == "2.13.0"


def test_a_backend_from_git_has_its_submodules_and_build_requirements(bench, index, git):
    bench.stock(torch("2.13.0+cpu"))
    index.add(*(wheel(name, "1.0") for name in ("ninja", "cmake", "pyyaml")), wheel("torch-npu", "1.0"))
    inner, outer = git.repository("inner"), git.repository("outer")
    inner.commit({"op.cpp": "op"})
    project = '[build-system]\nrequires = ["ninja", "torch==2.1"]\n'
    project += '[project]\ndependencies = ["torch==2.1", "pyyaml"]'
    outer.commit({"pyproject.toml": project})
    commit = outer.add_submodule("third_party/inner", inner, "../inner")
    backend = Backend("torch-npu", "torch_npu", git=outer.url, ref="main")
    lock = bench.lock("2.13.0", device=Device(type="npu", backend=backend), install=("torch_npu",))
    assert lock.backend_source.commit == commit
    assert contents(bench.cache().unpacked(lock.backend_source))["third_party/inner/op.cpp"] == "op"
    assert (lock.packages.keys(), layer(lock, "build")) == ({"torch", "pytest", "pyyaml"}, {"ninja": "1.0"})
    backend = Backend("torch-npu", "torch_npu", git=outer.url, build_requires=("cmake",))
    assert layer(bench.lock("2.13.0", device=Device(type="npu", backend=backend)), "build") == {
        "cmake": "1.0"
    }


def test_a_built_in_backend_is_found_from_any_project(bench, index):
    bench.stock(torch("2.13.0+cpu"))
    index.add(wheel("cmake", "1.0"), wheel("numpy", "2.0"))
    backend = Backend("nightrig-sim", "nightrig_sim", path="backends/sim", build_requires=("cmake",))
    lock = bench.lock("2.13.0", device=Device(type="sim", backend=backend))
    assert (bench.cache().unpacked(lock.backend_source) / "pyproject.toml").is_file()
    assert lock.blobs == (lock.backend_source.sha256,)


def test_a_lock_holds_no_credential_and_no_host_path(bench, index, git, tmp_path):
    index.login = git.login = "bot:hunter2"
    bench.indexes = {name: url.replace("//", "//bot:hunter2@") for name, url in bench.indexes.items()}
    index.add_nightly(20261201)
    repository = git.repository("suite")
    repository.commit({"a.py": "a\n"})
    (tmp_path / "fix.patch").write_text("--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-a\n+b\n")
    bench.write({"known.yaml": "tests: {}", "backend/setup.py": ""})
    backend = Backend("b", "b", path=str(bench.root / "backend"), build_requires=("pytest",))
    bench.host = Host(base_images={"cpu": "mine"})
    cache = bench.cache()
    bench.cache = lambda: cache
    lock = bench.lock(
        "nightly",
        device=Device(type="cpu", backend=backend, host=Access(mounts=(str(tmp_path),))),
        source=Source(
            git=repository.url.replace("//", "//bot:hunter2@"), patches=(str(tmp_path / "fix.patch"),)
        ),
        baseline=str(bench.root / "known.yaml"),
    )
    assert b"hunter2" not in encode(lock)
    assert str(tmp_path).encode() not in encode(lock)
    assert (lock.suite.baseline, lock.base_image) == ("known.yaml", "mine")
    assert cache.blob(lock.baseline).read_text() == "tests: {}"
    assert all(cache.wheel(wheel).is_file() for wheel in lock.wheels)


def test_a_refused_login_is_not_a_missing_package(bench, index):
    index.login = "bot:right"
    bench.indexes["default"] = bench.indexes["default"].replace("//", "//bot:hunter2@")
    with pytest.raises(InfrastructureError) as error:
        bench.lock()
    assert "hunter2" not in str(error.value)


def test_a_missing_baseline_is_a_note_and_the_seed_follows_the_job_id(bench):
    locks = bench.resolve(bench.job(name="a", baseline="new.yaml"), bench.job(name="b"))
    assert locks["a"].baseline == ""
    assert "new.yaml does not exist yet" in locks["a"].notes[0]
    assert locks["a"].seed == bench.lock(name="a").seed != locks["b"].seed


def test_mirrors_are_used_and_not_locked(bench, index, git):
    origin = closed_port()
    index.add_nightly(20261201)
    git.repository("suite").commit({"a": "a"})
    bench.host = Host(mirrors={f"{origin}/": f"{index.url}/", f"{origin}/git/": f"{git.url}/"})
    bench.indexes = {name: url.replace(index.url, origin) for name, url in bench.indexes.items()}
    lock = bench.lock("nightly", source=Source(git=f"{origin}/git/suite"))
    assert all(w.url.startswith(origin) and bench.cache().wheel(w).is_file() for w in lock.wheels)
    assert lock.source.url == f"{origin}/git/suite"


def test_pip_s_files_are_honoured(bench, index, tmp_path, monkeypatch):
    local = tmp_path / "simple/private"
    name = wheel("private", "1.0").save(local).name
    (local / "index.html").write_text(f'<a href="{name}">{name}</a>')
    index.add(wheel("einops", "1.0"), wheel("einops", "2.0"))
    torch("2.13.0+cpu").save(bench.wheelhouse)
    (tmp_path / "limits.txt").write_text("einops<2\ntorch==2.1\n")
    (tmp_path / "pip.conf").write_text(
        f"[global]\nindex-url = {index.url}/simple\nextra-index-url =\n  {local.parent.as_uri()}\n"
        f"[install]\nfind_links = {bench.wheelhouse} {tmp_path}/absent\nconstraint = {tmp_path}/limits.txt\n"
    )
    monkeypatch.setattr("nightrig.cache.pipsettings._files", lambda: [tmp_path / "pip.conf"])
    monkeypatch.delenv("PIP_INDEX_URL")
    bench.indexes["default"] = ""
    lock = bench.lock("2.13.0", install=("einops", "private"))
    assert lock.packages == {"einops": "1.0", "private": "1.0", "pytest": "1.0", "torch": "2.13.0+cpu"}
    assert "takes precedence over torch==2.1" in lock.notes[0]
    assert "find-links folder absent does not exist" in lock.notes[1]
    assert str(tmp_path).encode() not in encode(lock)
    index.fail(100)
    wheel("pytest", "0.9").save(bench.wheelhouse)
    assert bench.lock(install=("private",)).packages == {"private": "1.0", "pytest": "0.9"}


def test_a_wheelhouse_adds_to_the_index_and_a_misspelt_one_is_named(bench):
    bench.stock(wheel("private", "1.0"))
    assert bench.lock(install=("private",)).packages == {"private": "1.0", "pytest": "1.0"}
    bench.host = Host(wheelhouses=(f"{bench.wheelhouse}s",))
    with pytest.raises(ConfigError, match="wheelhouses is not a folder"):
        bench.lock()


@pytest.mark.parametrize("on_index", ["9.0", "1.0"])
def test_a_wheelhouse_s_wheel_wins_even_if_the_index_is_needed(bench, index, on_index):
    own = wheel("private", "1.0", code="OURS = True")
    bench.stock(own)
    index.add(
        wheel("private", on_index), wheel("private", on_index, tag=f"py{PYTHON.replace('.', '')}-none-any")
    )
    lock = bench.lock(install=("private",))
    (locked,) = (each for each in lock.wheels if each.name == "private")
    assert (bench.cache().wheel(locked).read_bytes(), lock.notes) == (own.data, ())


@pytest.mark.parametrize("unfit", [{"requires": ["torch==2.11.0"]}, {"tag": "cp38-cp38-linux_x86_64"}])
def test_an_index_s_wheel_in_place_of_a_wheelhouse_s_gets_a_note(bench, index, unfit):
    bench.stock(wheel("private", "1.1", **unfit), torch("2.11.0+cpu"))
    index.add_release("2.12.0")
    index.add(wheel("private", "0.1"))
    for _ in ("solved", "remembered"):
        (note,) = bench.lock("2.12.0", install=("private",)).notes
        assert note.startswith("private 0.1 comes from an index, although a wheelhouse has private-1.1-")


def test_an_index_s_torch_in_place_of_a_wheelhouse_s_gets_a_note(bench, index):
    bench.stock(torch("2.12.0+cpu"))
    index.add_release("2.12.0", code="OTHER = True")
    index.add(wheel("torchvision", "0.27.0+cpu", ["torch==2.12.0"]), to="whl/cpu")
    (note,) = bench.lock("2.12.0", install=("torchvision",)).notes
    assert note.startswith("torch 2.12.0+cpu comes from an index") and "one of the siblings" in note


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"settings": {"python": "3"}}, "write a version such as 3.12"),
        ({"settings": {"arch": "riscv64"}}, "write x86_64 or aarch64"),
        (
            {"device": Device(type="a", backend=Backend("a", "a")), "backend_version": "9"},
            "no wheel of the backend",
        ),
        ({"source": Source(path="empty"), "install": (".",)}, "no pyproject.toml or setup.py"),
        ({"source": Source(path="torch"), "install": (".",)}, "the source is torch"),
        ({"source": Source(path="toml"), "install": (".",)}, "pyproject.toml of the source cannot be read"),
        ({"source": Source(path="type"), "install": (".",)}, "project.dependencies is not valid"),
        ({"source": Source(path="build"), "install": (".",)}, "build requirements cannot be met"),
    ],
)
def test_a_wrong_job_gets_an_error_that_names_the_cause(bench, job, message):
    bench.write(
        {
            "empty/a.py": "",
            "torch/pyproject.toml": "project.name = 'torch'",
            "toml/pyproject.toml": "[project",
            "type/pyproject.toml": "project = {name = 'a', dependencies = 'numpy'}",
            "build/pyproject.toml": "project.name = 'a'\nbuild-system.requires = ['absent']",
        }
    )
    with pytest.raises(ConfigError, match=message):
        bench.lock(**job)


def test_an_index_of_builds_for_another_device_gives_a_note(bench, index):
    index.add(torch("2.13.0", requires=CUDA), to="whl/cpu")
    index.add(wheel("nvidia-cuda-runtime-cu12", "12.8.90"))
    notes = bench.lock("2.13.0", device=Device(type="npu", default_index=("cpu",))).notes
    assert any("torch 2.13.0 is a cu128 build, and this device takes cpu" in note for note in notes)
