import re

import pytest

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.base import encode
from nightrig.values.suite import Source
from support.gitrepo import Repository
from support.index import sdist, torch, wheel
from support.jobs import closed_port, contents

PATCH = "--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-{}\n+{}\n"


def files(bench, lock):
    return contents(bench.cache().unpacked(lock.source))


def test_a_branch_is_looked_up_once_in_every_run(bench, git):
    repository = git.repository("suite")
    repository.commit({"a.py": "1"})
    source = Source(git=repository.url, ref="main")
    bench.lock(source=source)
    git.requests.clear()
    bench.resolve(*(bench.job(name=name, source=source) for name in "abc"))
    assert sum("info/refs" in path for path in git.requests) == 1
    commit = repository.commit({"a.py": "2"})
    lock = bench.lock(source=source)
    assert (lock.source.commit, files(bench, lock)) == (commit, {"a.py": "2"})


def test_ref_torch_is_the_wheel_s_commit_or_else_the_tag(bench, git):
    repository = git.repository("pytorch")
    built = repository.commit({"test/a.py": "built", "torch/big.py": ""})
    tagged = repository.commit({"test/a.py": "tagged"})
    for tag in ("v2.12.0", "v2.11.0"):
        repository.git("tag", "-a", tag, "-m", tag)
    bench.stock(torch("2.13.0+cpu", git_version=built), torch("2.12.0+cpu", git_version="Unknown"))
    bench.stock(torch("2.11.0+cpu"), torch("2.10.0+cpu"))
    source = Source(git=repository.url, ref="torch", only=("test/",))
    locks = bench.resolve(*(bench.job(v, v, source=source) for v in ("2.13", "2.12", "2.11", "2.10", "none")))
    assert (locks["2.13"].torch_commit, files(bench, locks["2.13"])) == (built, {"test/a.py": "built"})
    assert locks["2.12"].torch_commit == locks["2.12"].source.commit == locks["2.11"].source.commit == tagged
    assert "at the tag v2.12.0" in locks["2.12"].notes[0]
    assert "there is no tag v2.10.0" in str(locks["2.10"])
    assert "`torch: none`" in str(locks["none"])


def test_a_local_repository_travels_as_a_blob_with_its_commit(bench, tmp_path):
    repository = Repository(tmp_path / "local")
    commit = repository.commit({"a.py": "committed"})
    (repository.folder / "a.py").write_text("edited")
    lock = bench.lock(source=Source(git=str(repository.folder)))
    assert (lock.source.commit, lock.blobs) == (commit, (lock.source.sha256,))
    assert files(bench, lock) == {"a.py": "committed"}
    assert str(tmp_path).encode() not in encode(lock)


def test_an_sdist_is_taken_without_being_built(bench, index):
    archive = sdist("timm", "1.0", {"tests/a.py": "a", "setup.py": "raise SystemExit(1)", "PKG-INFO": ""})
    index.add(archive, wheel("timm", "1.0"), sdist("timm", "2.0"), wheel("binary", "1.0"))
    source = Source(pypi="timm==1.0", only=("tests",))
    lock = bench.lock(source=source)
    assert (lock.source.version, lock.blobs, files(bench, lock)) == ("1.0", (), {"tests/a.py": "a"})
    bench.stock(archive)
    assert bench.lock(source=source).blobs == (lock.source.sha256,)
    with pytest.raises(ConfigError, match="no source archive of binary"):
        bench.lock(source=Source(pypi="binary"))


def test_patches_apply_in_order_and_a_stale_one_is_named(bench):
    Repository(bench.cache_folder.parent)
    bench.write({"suite/a.py": "a\n", "1.patch": PATCH.format("a", "b"), "2.patch": PATCH.format("b", "c")})
    lock = bench.lock(source=Source(path="suite", patches=("1.patch", "2.patch")))
    assert (files(bench, lock), len(lock.blobs)) == ({"a.py": "c\n"}, 3)
    assert (bench.root / "suite/a.py").read_text() == "a\n"
    with pytest.raises(ConfigError, match=r"(?s)the patch 2\.patch does not apply.*a\.py"):
        bench.lock(source=Source(path="suite", patches=("2.patch",)))


def test_a_patch_saved_on_windows(bench):
    bench.write({"suite/a.py": "a\n", "1.patch": "\ufeff" + PATCH.format("a", "b").replace("\n", "\r\n")})
    lock = bench.lock(source=Source(path="suite", patches=("1.patch",)))
    assert (bench.cache().unpacked(lock.source) / "a.py").read_bytes() == b"b\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Source(path="absent"), "absent does not exist"),
        (Source(path=".", only=("tset",)), "names tset"),
        (Source(path=".", only=("../x",)), "leaves the source"),
        (Source(path=".", patches=("absent.patch",)), "absent.patch does not exist"),
        (Source(git="example.invalid/repo"), "neither the URL"),
    ],
)
def test_bad_sources(bench, source, message):
    with pytest.raises(ConfigError, match=message):
        bench.lock(source=source)


def test_a_git_server_out_of_reach_is_infrastructure(bench):
    with pytest.raises(InfrastructureError, match=r"out of reach.*mirrors"):
        bench.lock(source=Source(git=f"{closed_port()}/suite"))


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def named(lock):
    """Maps the start of each note about the source to the names that it lists."""
    return dict(re.search(r", (.{1,20}).*?: (.*?)\.( |$)", note).group(1, 2) for note in lock.notes)


@pytest.fixture
def suite_with_submodules(git):
    inner, corpus, suite = (git.repository(name) for name in ("inner", "corpus", "suite"))
    inner.commit({"deep.txt": "deep"})
    corpus.commit({"cases/a.txt": "a", "other.txt": "other"})
    corpus.add_submodule("inner", inner)
    suite.commit({"test_a.py": ""})
    suite.add_submodule("corpus", corpus, "../corpus")
    suite.add_submodule("unused", inner, f"{git.url}/gone")
    suite.git("config", "-f", ".gitmodules", "submodule.unused.update", "none")
    suite.git("commit", "-qm", "skip one", ".gitmodules")
    return suite


def test_submodules_are_fetched_on_request_and_each_empty_one_is_named(bench, suite_with_submodules):
    url = suite_with_submodules.url
    for _ in ("fetched", "cached"):
        assert named(bench.lock(source=Source(git=url))) == {"these submodules are": "corpus, unused"}
    lock = bench.lock(source=Source(git=url, submodules=True))
    assert files(bench, lock)["corpus/inner/deep.txt"] == "deep"
    assert named(lock) == {"these submodules are": "unused"}
    lock = bench.lock(source=Source(git=url, submodules=True, only=("corpus/cases",)))
    assert (files(bench, lock), lock.notes) == ({"corpus/cases/a.txt": "a"}, ())
    assert bench.lock(source=Source(git=url, only=("test_a.py",))).notes == ()


def test_empty_submodules_of_a_checkout_and_of_an_sdist_are_named(bench, index, suite_with_submodules):
    folder = suite_with_submodules.folder
    for source in (Source(git=str(folder)), Source(path=str(folder))):
        assert named(bench.lock(source=source)) == {"these submodules are": "corpus, unused"}
    modules = '[submodule "a"]\n\tpath = tests/corpus\n[submodule "b"]\n\tpath = tests/full\n'
    index.add(sdist("lib", "1.0", {".gitmodules": modules, "tests/a.py": "", "tests/full/a": ""}))
    lock = bench.lock(source=Source(pypi="lib", only=("tests",)))
    assert named(lock) == {"these submodules are": "tests/corpus"}


@pytest.mark.parametrize("kind", ["git", "path", "pypi"])
def test_lfs_pointers_and_settings_that_only_leaves_out_are_named(bench, index, git, kind):
    texts = {"tests/model.bin": POINTER, "docs/big.bin": POINTER, "conftest.py": "", "pyproject.toml": ""}
    repository = git.repository("lib")
    repository.commit(texts)
    index.add(sdist("lib", "1.0", texts))
    location = {"git": repository.url, "path": str(repository.folder), "pypi": "lib"}[kind]
    assert named(bench.lock(source=Source(only=("tests",), **{kind: location}))) == {
        "these files are Git ": "tests/model.bin",
        "`only` leaves out th": "conftest.py, pyproject.toml",
    }


def test_links_of_a_repository_that_lead_nowhere_are_named(bench, git):
    repository = git.repository("suite")
    repository.commit({"tests/a.py": "", "data/a.txt": ""})
    for name, target in {"out": "../../x", "data": "../data", "b.py": "a.py"}.items():
        (repository.folder / "tests" / name).symlink_to(target)
    repository.git("add", ".")
    repository.commit({})
    assert named(bench.lock(source=Source(git=repository.url, only=("tests",)))) == {
        "these links are left": "tests/out",
        "these links point to": "tests/data",
    }
