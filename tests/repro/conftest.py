import pytest

from nightrig.cli import main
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


@pytest.fixture
def refusal(project, monkeypatch, capsys):
    """What a command says as it exits with 2. It runs in this process, which saves a start."""

    def refused(*words):
        with monkeypatch.context() as patch:
            patch.chdir(project.path)
            for name, value in project.env.items():
                patch.setenv(name, value)
            code = main(list(words))
        said = capsys.readouterr().err
        assert code == 2, said
        return said

    return refused
