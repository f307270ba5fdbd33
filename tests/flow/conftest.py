import pytest

from support.project import Folder


@pytest.fixture
def project(tmp_path, wheelhouse):
    return Folder(tmp_path / "project", wheelhouse)


@pytest.fixture(params=["local", "docker"])
def runtime(request, project):
    if request.param == "docker":
        project.in_containers(request.getfixturevalue("base_image"))
    return request.param
