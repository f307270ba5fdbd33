import pytest

from support.runtimes import Rig, derived_image


@pytest.fixture(scope="session")
def local(tmp_path_factory):
    return Rig(tmp_path_factory.mktemp("local"), "local")


@pytest.fixture(scope="session")
def docker(tmp_path_factory, engine, base_image):
    impatient = "RUN echo 'Acquire::Retries::Delay false;' >/etc/apt/apt.conf.d/impatient"
    rig = Rig(tmp_path_factory.mktemp("docker"), "docker", derived_image(engine, base_image, impatient))
    yield rig
    rig.clear()
    engine.images.remove(rig.base)


@pytest.fixture(scope="session", params=["local", "docker"])
def rig(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def plain(rig):
    return rig.plain()


@pytest.fixture
def setuptools(rig, wheelhouse):
    return rig.locked(next(wheelhouse.glob("setuptools-*")), "build")
