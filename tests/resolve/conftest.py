import datetime

import pytest

from nightrig.resolve import torch_versions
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
    monkeypatch.setattr(torch_versions, "today", lambda: datetime.date(2026, 12, 4))
    return jobs.Bench(tmp_path, index)


@pytest.fixture
def git(tmp_path):
    with GitServer(tmp_path / "git") as server:
        yield server
