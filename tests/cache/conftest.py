import pytest

from nightrig.cache import Cache
from nightrig.values.host import Host
from support import jobs


@pytest.fixture
def cache(tmp_path, monkeypatch):
    jobs.isolate(monkeypatch)
    return Cache(tmp_path / "cache", Host())
