import random

import pytest

from nightrig.errors import ConfigError
from nightrig.values.lock import Tree
from support.gitrepo import GitServer
from support.jobs import contents


@pytest.fixture
def server(tmp_path):
    with GitServer(tmp_path / "git") as server:
        yield server


def test_every_kind_of_ref(cache, server):
    repository = server.repository("r")
    first = repository.commit({"a": "1"})
    repository.git("tag", "-a", "v1", "-m", "v1")
    repository.git("branch", "old/main")
    repository.git("update-ref", "refs/pull/1/head", first)
    second = repository.commit({"a": "2"})
    refs = {"": second, "main": second, "v1": first, "refs/pull/1/head": first, first[:9]: first}
    assert {ref: cache.git.commit(repository.url, ref) for ref in refs} == refs
    with pytest.raises(ConfigError, match="no branch, tag or commit 'mian'"):
        cache.git.commit(repository.url, "mian")


def test_only_the_wanted_files_are_fetched_in_one_batch(cache, server, tmp_path):
    repository = server.repository("r")
    tests = {f"test/{n}.py": str(n) for n in range(30)}
    big = random.Random(0).randbytes(300_000).hex()
    commit = repository.commit({**tests, "big": big, ".gitattributes": "test export-ignore"})
    repository.commit({"test/0.py": "later"})
    tree = Tree("git", repository.url, commit=commit, only=("test",))
    cache.checkout(tree, tmp_path / "one")
    assert contents(tmp_path / "one") == tests
    assert server.bytes_sent < 30_000
    assert len(server.requests) < 10
    server.requests.clear()
    cache.checkout(tree, tmp_path / "two")
    assert server.requests == []


def test_a_server_that_gives_out_only_its_refs(cache, server):
    server.modern = False
    repository = server.repository("r")
    commits = [repository.commit({"a": str(n)}) for n in range(3)]
    for n in (2, 0):
        assert contents(cache.unpacked(Tree("git", repository.url, commit=commits[n]))) == {"a": str(n)}
    with pytest.raises(ConfigError, match="has no commit"):
        cache.unpacked(Tree("git", repository.url, commit="1" * 40))


def test_a_busy_server_is_asked_again(cache, server, monkeypatch):
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "20")
    repository = server.repository("r")
    commit = repository.commit({"a": "1"})
    server.fail(1)
    assert cache.git.commit(repository.url, "main") == commit


def test_commits_between_follow_first_parents(cache, server):
    repository = server.repository("r")
    good = repository.commit({"a": "1"})
    repository.git("switch", "-q", "-c", "side")
    repository.commit({"b": "1"})
    repository.git("switch", "-q", "main")
    middle = repository.commit({"a": "2"})
    repository.git("merge", "-q", "--no-edit", "side")
    bad = repository.git("rev-parse", "HEAD")
    cache.unpacked(Tree("git", repository.url, commit=bad))
    assert cache.commits_between(repository.url, good, bad) == [middle, bad]
    with pytest.raises(ConfigError, match="not an ancestor"):
        cache.commits_between(repository.url, bad, good)


def test_nested_submodules_but_none_from_this_host(cache, server):
    inner, middle, outer = (server.repository(name) for name in ("inner", "middle", "outer"))
    inner.commit({"a": "inner"})
    middle.add_submodule("in", inner)
    tree = Tree("git", outer.url, commit=outer.add_submodule("mid", middle), submodules=True)
    assert contents(cache.unpacked(tree))["mid/in/a"] == "inner"
    commit = outer.add_submodule("local", inner, inner.folder.as_uri())
    with pytest.raises(ConfigError, match="names a folder of this host"):
        cache.unpacked(Tree("git", outer.url, commit=commit, submodules=True))


@pytest.mark.parametrize(
    "tree",
    [
        Tree("git", "--upload-pack=false", commit="1" * 40),
        Tree("git", "ext::false", commit="1" * 40),
        Tree("git", "http://127.0.0.1:9/r", commit="--all"),
        Tree("path", sha256="../../outside"),
        Tree("pypi", "file:///absent.tar.gz", sha256="1" * 64),
    ],
)
def test_a_damaged_lock_is_refused(cache, tree):
    with pytest.raises(ConfigError):
        cache.unpacked(tree)


def test_a_ref_is_never_an_option(cache):
    with pytest.raises(ConfigError, match="not a git ref"):
        cache.git.commit("http://127.0.0.1:9/r", "--heads")
