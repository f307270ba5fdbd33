import pytest

from nightrig.store import open_store
from nightrig.values.host import S3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A store in a folder. The test runs beside it, where there is no nightrig.yaml."""
    monkeypatch.chdir(tmp_path)
    return open_store(str(tmp_path / "store"), S3())


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return open_store(f"s3://{s3.bucket}/{tmp_path.parent.name}/{tmp_path.name}", S3())


@pytest.fixture(params=["folder", "bucket"])
def store(request):
    return request.getfixturevalue(request.param)
