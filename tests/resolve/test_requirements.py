import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.errors import ConfigError, SetupError
from nightrig.resolve.requirements import Requirements
from nightrig.resolve.torch_index import parse_page
from nightrig.values.device import Backend, Device
from nightrig.values.suite import Source, Variation
from support.index import sdist, torch, wheel
from support.jobs import layer

BACKEND = """
import os, pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    assert "AWS_SECRET_ACCESS_KEY" not in os.environ
    info = pathlib.Path(folder, "mine-1.dist-info")
    info.mkdir()
    lines = ["Metadata-Version: 2.1", "Name: mine", "Version: 1", "Requires-Dist: einops"]
    (info / "METADATA").write_text("\\n".join(lines))
    return info.name
"""
IN_TREE = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture
def stocked(bench, index):
    bench.stock(torch("2.13.0+cpu"))
    index.add(torch("2.1.0"), wheel("einops", "1.0"), wheel("einops", "2.0"), wheel("setuptools", "80"))
    index.add(wheel("wheel", "1"), wheel("stale", "1.0", ["torch<2.2", "einops<2"]))
    return bench


def test_a_cap_in_a_file_names_both_sides_and_override_frees_it(stocked):
    stocked.write({"requirements.txt": "einops\ntorch<2.2.0\n"})
    with pytest.raises(
        ConfigError, match=r"(?s)2\.13\.0\+cpu.*requirements.txt:2 requires torch<2.2.0.*override"
    ):
        stocked.lock("2.13.0", install=("-r requirements.txt",))
    assert stocked.lock("2.13.0", install=("-r requirements.txt",), override=("torch",)).torch == "2.13.0+cpu"


def test_a_dependency_s_cap_names_both_sides_and_override_frees_it(stocked):
    with pytest.raises(
        ConfigError, match=r"(?s)2\.13\.0\+cpu.*stale.* depends? on torch<2\.2.*override: \[torch\]"
    ):
        stocked.lock("2.13.0", install=("stale",))
    lock = stocked.lock("2.13.0", install=("stale",), override=("torch", "einops>=2"))
    assert (lock.packages["torch"], lock.packages["einops"]) == ("2.13.0+cpu", "2.0")


@pytest.mark.parametrize(
    ("torch_axis", "line", "message"),
    [
        ("none", "stale", "`torch: none`, but torch is required by stale"),
        ("none", "torchvision", "`torch: none`, but torchvision"),
        ("2.13.0", "torch @ http://127.0.0.1:9/torch-2.1-py3-none-any.whl", "takes torch from a URL"),
        ("2.13.0", "absent", "cannot be met.*\n.*absent was not found"),
        ("none", ".", "it has no `source`"),
    ],
)
def test_impossible_requirements(stocked, torch_axis, line, message):
    with pytest.raises(ConfigError, match=message):
        stocked.lock(torch_axis, install=(line,))


def test_the_device_s_variation_and_templates_apply(stocked):
    change = {"cpu": Variation(install=("einops=={{ wanted }}",))}
    lock = stocked.lock(by_device=change, settings={"wanted": "1.0"})
    assert (lock.packages["einops"], lock.suite.by_device) == ("1.0", change)


def test_a_static_project_is_read_and_never_installed_from_the_index(stocked, index):
    index.add(wheel("My_Lib", "9"), wheel("plugin", "1", ["my-lib>=5"]), wheel("hatchling", "1"))
    project = """
        [build-system]
        requires = ["hatchling"]
        [project]
        name = "my.lib"
        dynamic = ["version"]
        dependencies = ["torch>=2", "einops<2"]
        optional-dependencies = {all = ["my_lib[test,all]"], test = ["plugin"], docs = ["absent"]}
    """
    stocked.write({"lib/pyproject.toml": project, "lib/dev.txt": "-e .[all]\n"})
    lock = stocked.lock("2.13.0", source=Source(path="lib"), install=("-r dev.txt",))
    assert lock.installs_source
    assert lock.packages == {"torch": "2.13.0+cpu", "einops": "1.0", "plugin": "1", "pytest": "1.0"}
    assert layer(lock, "build") == {"hatchling": "1"}
    with pytest.raises(ConfigError, match=r"no extra 'tests'.*test"):
        stocked.lock("2.13.0", source=Source(path="lib"), install=(".[tests]",))


def test_a_dynamic_project_is_asked_without_the_store_s_keys(stocked, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    stocked.write({"lib/pyproject.toml": IN_TREE, "lib/backend.py": BACKEND})
    assert stocked.lock(source=Source(path="lib"), install=(".",)).packages == {
        "einops": "2.0",
        "pytest": "1.0",
    }
    stocked.write({"lib/backend.py": "raise SystemExit('no compiler')"})
    with pytest.raises(SetupError, match="no compiler"):
        stocked.lock(source=Source(path="lib"), install=(".",))


def test_no_binary_locks_the_sdist_and_its_build_requirements(stocked, index):
    index.add(wheel("soundfile", "1.0", ["einops"]), sdist("soundfile", "1.0", {"setup.py": ""}, ["einops"]))
    lock = stocked.lock(install=("soundfile", "--no-binary soundfile"))
    assert "soundfile-1.0.tar.gz" in [w.filename for w in lock.wheels]
    assert (lock.packages["einops"], layer(lock, "build").keys()) == ("2.0", {"setuptools", "wheel"})


@pytest.mark.parametrize("form", ["git+{}@main#egg=accelerate", "accelerate[x] @ git+{}", "-e git+{}"])
def test_a_git_requirement_is_locked_by_commit_and_travels_with_the_run(stocked, git, form):
    repository = git.repository("accelerate")
    project = '[project]\nname = "accelerate"\nversion = "1.2"\ndependencies = ["einops"]\n'
    commit = repository.commit({"pyproject.toml": project})
    stocked.write({"tests.txt": form.format(repository.url)})
    lock = stocked.lock(install=("-r tests.txt",))
    (locked,) = (w for w in lock.wheels if w.layer == "suite")
    assert (locked.filename, locked.commit, lock.blobs) == ("accelerate-1.2.tar.gz", commit, (locked.sha256,))
    assert "einops" in lock.packages
    with tarfile.open(stocked.cache().wheel(locked)) as archive:
        assert archive.getnames() == ["source/pyproject.toml"]


def test_an_override_replaces_a_git_requirement_with_a_release(stocked, git):
    line = f"einops @ git+{git.url}/no-such-repository"
    lock = stocked.lock(install=(line,), override=("einops",))
    assert [w.filename for w in lock.wheels if w.name == "einops"] == ["einops-2.0-py3-none-any.whl"]


def test_a_wheel_named_by_its_url(stocked, index):
    url = f"{index.url}/simple/einops-1.0-py3-none-any.whl"
    (locked, *_) = stocked.lock(install=(f"einops @ {url}",)).wheels
    assert (locked.version, locked.url) == ("1.0", url)


def read(folder, files, line="-r a.txt"):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    found = Requirements((folder,))
    found.add(line, "install")
    return found


def test_a_file_as_people_save_it(tmp_path):
    text = (
        "\ufeff# tests\r\n\r\n  numpy >= 1.2  # why\r\nscipy==1.0 \\\r\n    --hash=sha256:00\r\n"
        "--extra-index-url https://user:secret@example.invalid\r\n-rsub/b.txt\r\n--no-binary=a,b"
    )
    found = read(
        tmp_path, {"a.txt": text.encode(), "sub/b.txt": b"-r ../a.txt\n-c c.txt\n", "sub/c.txt": b"x<2"}
    )
    assert [(str(x.requirement), x.origin) for x in found.lines] == [
        ("numpy>=1.2", "a.txt:3"),
        ("scipy==1.0", "a.txt:4"),
    ]
    assert [str(line.requirement) for line in found.constraints] == ["x<2"]
    assert found.options == ["--no-binary=a", "--no-binary=b"]
    assert found.ignored_indexes[0].startswith("a.txt:6: --extra-index-url is ignored")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("numpy".encode("utf-16"), "a.txt is not UTF-8"),
        (b"\nnumpy=1.2", "a.txt:2: 'numpy=1.2' is not a requirement"),
        (b"./vendor/lib", "cannot be locked"),
        (b"lib @ file:///srv/lib.whl", "cannot be locked"),
        (b"lib-1-py3-none-any.whl", "cannot be locked"),
        (b"-r ../outside.txt", "no file ../outside.txt"),
        (b"-r", "needs a value"),
        (b"--config-settings x=y", "not supported"),
    ],
)
def test_bad_lines(tmp_path, data, message):
    (tmp_path / "outside.txt").write_text("numpy")
    with pytest.raises(ConfigError, match=message):
        read(tmp_path / "source", {"a.txt": data})


PIECES = [
    "-r",
    "-e",
    "--no-binary",
    " ",
    ".",
    "[",
    "]",
    "git+",
    "https://",
    "@",
    "#",
    "egg=",
    ";",
    "=",
    "/",
    "a",
    "\\\n",
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=9).map("".join))
def test_any_text_is_read_or_refused(text):
    found = Requirements()
    try:
        found.add_file(text.encode(), "a.txt", None, constraint=False)
    except ConfigError as error:
        assert str(error).startswith("a.txt:")
    else:
        assert not any(str(line.requirement).startswith("-") for line in found.lines)


def test_a_page_as_pytorch_writes_it():
    name = "torch-2.14.0.dev20260719{}cpu-cp312-cp312-manylinux_2_28_aarch64.whl"
    page = (
        f'<a href="https://other.invalid/{name.format("%2B")}" data-core-metadata="sha256=0">x</a><br/>'
        f'<a href="/whl/torch-1.0-py3-none-any.whl#sha256={"a" * 64}">x</a><a href="../">up</a><a>'
        '<a href="torch-2.0-py3-none-any.whl" data-yanked>x</a><a href="file:///torch-3-py3-none-any.whl">'
    )
    first, second = parse_page("https://index.invalid/whl/nightly/cpu/torch/", page.encode())
    assert (first.filename, first.sha256, first.has_metadata) == (name.format("+"), "", True)
    assert second.url == "https://index.invalid/whl/torch-1.0-py3-none-any.whl"
    assert (second.sha256, second.has_metadata) == ("a" * 64, False)


def test_dependency_groups_include_other_groups_and_the_project_itself(stocked, index):
    index.add(wheel("plugin", "9"), wheel("six", "1"), wheel("mock", "1"))
    project = """
        [project]
        name = "plugin"
        optional-dependencies = {fast = ["six"]}
        [dependency-groups]
        Unit_Test = ["einops<2", {include-group = "base"}]
        base = ["plugin[fast]", {include-group = "unit-test"}]
    """
    stocked.write({"lib/pyproject.toml": project, "lib/sub/pyproject.toml": "dependency-groups.a = ['mock']"})
    source = Source(path="lib")
    lock = stocked.lock(source=source, install=("--group unit-test", "--group=sub/pyproject.toml:a"))
    assert lock.packages == {"einops": "1.0", "six": "1", "mock": "1", "pytest": "1.0"}
    assert lock.installs_source
    for line, message in {".[base]": "add `--group base`", "--group bass": "did you mean 'base'"}.items():
        with pytest.raises(ConfigError, match=message):
            stocked.lock(source=source, install=(line,))


def test_an_ignored_index_is_named_whether_or_not_the_job_resolves(stocked):
    stocked.write({"a.txt": "--extra-index-url http://127.0.0.1:9/vendor\n"})
    assert "a.txt:1: --extra-index-url is ignored" in stocked.lock(install=("-r a.txt",)).notes[0]
    with pytest.raises(ConfigError, match=r"(?s)vendorlib.*a.txt:1: --extra-index-url is ignored.*PIP_EXTRA"):
        stocked.lock(install=("-r a.txt", "vendorlib"))


@pytest.mark.parametrize(("line", "side"), [("-r a.txt", "a.txt:1 requires"), ("plugin", "a dependency")])
def test_a_pin_on_the_backend_names_both_sides_and_override_ignores_it(stocked, index, line, side):
    index.add(
        wheel("torch-acme", "2.13.0"), wheel("torch-acme", "2.7.1"), wheel("torch-acme", "3", ["absent"])
    )
    index.add(wheel("plugin", "1", ["torch-acme==2.7.1"]))
    stocked.write({"a.txt": "torch_acme==2.7.1"})
    device = Device(type="acme", backend=Backend("torch_acme", "torch_acme"))
    job = {"device": device, "backend_version": "2.13.0", "install": (line,)}
    with pytest.raises(ConfigError, match=rf"(?s)torch-acme 2\.13\.0, but {side}.*override: \[torch-acme\]"):
        stocked.lock("2.13.0", **job)
    assert stocked.lock("2.13.0", override=("torch-acme",), **job).packages["torch-acme"] == "2.13.0"


def test_the_source_s_build_backend_gets_the_job_s_torch_and_overrides(stocked):
    check = "import torch, einops\nassert (torch.__version__, einops.__version__) == ('2.13.0+cpu', '2.0')\n"
    project = IN_TREE.replace("[]", """["torch==2.1.0", 'einops<2']""")
    stocked.write({"lib/pyproject.toml": project, "lib/backend.py": check + BACKEND})
    lock = stocked.lock("2.13.0", source=Source(path="lib"), install=(".",), override=("torch", "einops>=2"))
    assert layer(lock, "build") == {"einops": "2.0"}
    assert (stocked.cache().unpacked(lock.source) / "pyproject.toml").read_text() == project


def test_a_version_from_git_is_the_commit_s_tag_or_gets_a_note(stocked, index, git):
    index.add(wheel("setuptools-scm", "9"))
    repository = git.repository("plugin")
    project = '[build-system]\nrequires = ["setuptools_scm"]\n[project]\nname = "p"\ndynamic = ["version"]'
    tagged = repository.commit({"pyproject.toml": project})
    for tag in ("v1.2.0", "v1.2.0rc1", "stable"):
        repository.git("tag", "-a", tag, "-m", tag)
    repository.commit({"a": ""})
    for ref in ("v1.2.0", tagged):
        lock = stocked.lock(source=Source(git=repository.url, ref=ref), install=(".",))
        assert (lock.source.version, lock.notes) == ("1.2.0", ())
    for source in (Source(git=repository.url), Source(path=str(repository.folder))):
        assert "built as version 0.0.0" in stocked.lock(source=source, install=(".",)).notes[0]
