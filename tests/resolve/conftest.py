import pytest

from support import jobs
from support.gitrepo import GitServer
from support.index import Index


@pytest.fixture
def index():
    with Index() as server:
        yield server


@pytest.fixture
def bench(tmp_path, index, monkeypatch):
    jobs.isolate(monkeypatch)
    return jobs.Bench(tmp_path, index)


@pytest.fixture
def git(tmp_path):
    with GitServer(tmp_path / "git") as server:
        yield server
