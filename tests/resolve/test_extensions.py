"""Projects whose build backend must run, with torch, before their requirements are known."""

import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.errors import ConfigError, SetupError
from nightrig.resolve import with_backend_wheel
from nightrig.resolve.requirements import PyProject
from nightrig.values.base import encode
from nightrig.values.device import Backend, Device
from nightrig.values.suite import Source
from support.index import sdist, torch, wheel
from support.jobs import contents, layer

# It requires the package that the variable NEEDS names, and whatever FIRST appends to `needs`.
BACKEND = """
import os, pathlib
needs = [os.environ.get("NEEDS", "torch")]
FIRST
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = pathlib.Path(folder, "fused-1.0.dist-info")
    info.mkdir()
    lines = ["Metadata-Version: 2.1", "Name: fused", "Version: 1.0", *("Requires-Dist: " + n for n in needs)]
    (info / "METADATA").write_text("\\n".join(lines))
    return info.name
"""
IMPORTS_TORCH = "import torch; needs.append('torch==' + torch.__version__)"
ACME = Device(type="acme", default_index=("*",), backend=Backend("torch_acme", "torch_acme"))


@pytest.fixture
def stocked(bench, index):
    bench.stock(torch("2.13.0+cpu"))
    index.add(torch("2.1.0"), wheel("einops", "1.0"), wheel("six", "1.0"), wheel("setuptools", "80"))
    index.add(wheel("wheel", "1"))
    return bench


def project(first, *requires):
    table = f'[build-system]\nrequires = {list(requires)}\nbuild-backend = "backend"\nbackend-path = ["."]'
    return {"pyproject.toml": table, "backend.py": BACKEND.replace("FIRST", first)}


@pytest.fixture(params=["source", "sdist", "url", "git"])
def offer(request, stocked, index, git):
    """Publishes a project in one of four ways, and returns the suite's settings that install it."""

    def publish(files):
        if request.param == "source":
            stocked.write({f"lib/{name}": text for name, text in files.items()})
            return {"source": Source(path="lib"), "install": (".",)}
        if request.param == "git":
            repository = git.repository("fused")
            repository.commit(files)
            return {"install": (f"fused @ git+{repository.url}",)}
        archive = sdist(
            "fused", "1.0", {**files, "PKG-INFO": "Metadata-Version: 2.1\nName: fused\nVersion: 1.0"}
        )
        index.add(archive)
        return {
            "install": (
                "fused" if request.param == "sdist" else f"fused @ {index.url}/simple/{archive.filename}",
            )
        }

    return publish


@pytest.mark.parametrize("requires", [(), ("torch==2.1.0", "torch-acme==2.1.0")])
def test_a_build_backend_gets_the_job_s_torch_whatever_it_declares(stocked, index, offer, requires):
    index.add(wheel("torch-acme", "2.13.0"), wheel("torch-acme", "2.1.0"))
    suite = offer(project(IMPORTS_TORCH, *requires))
    lock = stocked.lock("2.13.0", device=ACME, backend_version="2.13.0", **suite)
    assert (lock.torch, lock.packages["torch-acme"], layer(lock, "build")) == ("2.13.0+cpu", "2.13.0", {})
    assert not [path for path in index.requests if "torch-2.1.0" in path]
    for file in (file for file in lock.wheels if file.name == "fused"):
        assert stocked.cache().wheel(file).name == "fused-1.0.tar.gz"
    assert str(stocked.root.parent).encode() not in encode(lock)


def test_requirements_follow_the_job_s_variables(stocked, offer):
    suite = offer(project(""))
    for name, other in (("einops", "six"), ("six", "einops")):
        packages = stocked.lock("2.13.0", env={"NEEDS": name}, **suite).packages
        assert (name in packages, other in packages) == (True, False)


@pytest.mark.parametrize("offer", ["sdist"], indirect=True)
def test_a_missing_module_is_named_and_the_advice_works(stocked, offer):
    offer(project("import einops\ntry: import torch\nexcept ImportError: exit('Install PyTorch first')"))
    with pytest.raises(
        SetupError, match=r"imports einops.*add its package to the suite's `install`"
    ) as caught:
        stocked.lock("2.13.0", install=("fused",))
    assert "no-build-isolation" not in str(caught.value)
    assert stocked.lock("2.13.0", install=("fused", "einops")).packages["fused"] == "1.0"


@pytest.mark.parametrize("offer", ["source"], indirect=True)
def test_a_build_that_needs_torch_in_a_job_without_one(stocked, offer):
    with pytest.raises(SetupError, match=r"imports torch.*name a torch for the job"):
        stocked.lock(**offer(project(IMPORTS_TORCH)))


def test_real_setuptools_reads_dynamic_requirements_and_a_tag_s_version(bench, index, git, scm_wheelhouse):
    index.add_folder(scm_wheelhouse)
    bench.stock(torch("2.13.0+cpu"), wheel("einops", "1.0"))
    repository = git.repository("plugin")
    setup = "import torch, setuptools\nsetuptools.setup(name='plugin', install_requires=['einops'], {})"
    repository.commit({"setup.py": setup.format("use_scm_version=True")})
    repository.git("tag", "v1.2.0")
    index.add(wheel("user", "1", ["plugin>=1.2"]))
    lock = bench.lock("2.13.0", source=Source(git=repository.url), install=(".", "user"))
    assert (lock.source.version, lock.packages["einops"]) == ("1.2.0", "1.0")
    assert "setuptools-scm" in layer(lock, "build")
    lock = bench.lock("2.13.0", install=(f"plugin @ git+{repository.url}",))
    assert lock.packages["plugin"] == "1.2.0"


LINES = st.lists(st.sampled_from(["a", "b[x,y]>=1", 'c; os_name == "posix"', "d @ https://h.invalid/d#e"]))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    LINES,
    LINES,
    st.sampled_from(
        [
            "[tool.a]\nrequires = ['x']\n[build-system]\nrequires = {}\nbuild-backend = 'b'",
            "# requires = [\nbuild-system.requires = {}",
            "build-system = {{'requires' = {}}}",
            "[build-system]\r\nrequires = [ # it's ] here\r\n 'z',\r\n]",
            "[tool.a]\nrequires = {}",
        ]
    ),
)
def test_rewriting_build_requirements_changes_nothing_else(tmp_path_factory, old, new, layout):
    file = tmp_path_factory.mktemp("project") / "pyproject.toml"
    file.write_text(layout.format(old))
    expected = tomllib.loads(file.read_text())
    expected.setdefault("build-system", {})["requires"] = new
    PyProject(file.parent, "it").set_build_requires(new)
    assert tomllib.loads(file.read_text()) == expected


def with_backend(**settings):
    return Device(type="acme", default_index=("*",), backend=Backend("torch_acme", "torch_acme", **settings))


def test_a_backend_s_wheel_file_travels_with_the_run(stocked, index):
    index.add(wheel("torch-acme", "9"))
    path = wheel("torch_acme", "0.1", ["torch==2.1.0", "einops"]).save(stocked.root / "dist")
    lock = stocked.lock("2.13.0", device=with_backend(path=str(path)), install=("torch-acme",))
    (given,) = [file for file in lock.wheels if file.given]
    assert (given.version, given.layer, lock.blobs, lock.backend_source) == (
        "0.1",
        "torch",
        (given.sha256,),
        None,
    )
    assert "einops" in lock.packages
    assert "asks for torch==2.1.0" in " ".join(lock.notes)
    assert str(stocked.root).encode() not in encode(lock)

    rebuilt = wheel("torch_acme", "0.1", ["six"]).save(stocked.root / "dist")
    for again in (
        stocked.lock("2.13.0", device=with_backend(path=str(path))),
        with_backend_wheel(lock, rebuilt, stocked.cache()),
    ):
        assert stocked.cache().blob(*again.blobs).read_bytes() == rebuilt.read_bytes()
        assert "six" in again.packages


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other-1-py3-none-any.whl", "a wheel of other, and the device's backend is torch_acme"),
        ("torch_acme-1-cp27-cp27m-win32.whl", "cannot be installed with Python"),
        ("torch_acme-1-py3-none-any.whl", "not a usable wheel"),
        ("torch_acme (1).whl", "not a usable wheel"),
    ],
)
def test_a_wrong_wheel_file_is_refused(stocked, name, message):
    stocked.write({name: "not a zip"})
    with pytest.raises(ConfigError, match=message):
        stocked.lock("2.13.0", device=with_backend(path=name))


def test_ref_backend_is_the_commit_or_folder_that_the_backend_comes_from(stocked, index, git):
    repository = git.repository("acme")
    first, second, _ = (repository.commit({"test/a.py": text, "setup.py": ""}) for text in "123")
    repository.git("tag", "v2.0", second)
    index.add(wheel("torch-acme", "1.0", files={"torch_acme/version.py": f"git_version = {first!r}"}))
    index.add(wheel("torch-acme", "2.0"))
    stocked.write({"checkout/test/a.py": "edited", "checkout/setup.py": ""})

    def tests(version="", **backend):
        source = Source(ref="backend", only=("test",))
        lock = stocked.lock("2.13.0", device=with_backend(**backend), backend_version=version, source=source)
        return contents(stocked.cache().unpacked(lock.source))

    assert tests(git=repository.url, ref=second) == {"test/a.py": "2"}
    assert tests(path="checkout") == {"test/a.py": "edited"}
    assert tests("1.0", git=repository.url) == {"test/a.py": "1"}
    assert tests("2.0", git=repository.url) == {"test/a.py": "2"}
    with pytest.raises(ConfigError, match="needs the backend's repository"):
        tests("1.0")
    with pytest.raises(ConfigError, match="this job has no backend"):
        stocked.lock(source=Source(git=repository.url, ref="backend"))


def test_a_job_with_variables_finds_the_sibling_that_a_dependency_needs(stocked, index):
    stocked.stock(wheel("torchvision", "0.28.0+cpu", ["torch==2.13.0"]))
    index.add(wheel("timm", "1", ["torchvision"]), sdist("old", "1", requires=["einops"]))
    packages = stocked.lock("2.13.0", env={"A": "1"}, install=("timm", "old")).packages
    assert packages.keys() == {"torch", "torchvision", "timm", "old", "einops", "pytest"}
