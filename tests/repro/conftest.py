import pytest

from support.index import Index
from support.project import Folder


@pytest.fixture
def index():
    with Index() as index:
        yield index


@pytest.fixture
def project(tmp_path, wheelhouse, index):
    """pytest comes from a wheelhouse, and all that can change from the loopback index."""
    project = Folder(tmp_path / "project", wheelhouse)
    project.env |= {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": index.indexes["default"], "PIP_EXTRA_INDEX_URL": ""}
    return project
