import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from support import services
from support.browser import chromium


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: a long end-to-end test that does not fit into CI's 20 minutes")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sends the tests that share a module's fixture to one worker, so that it is set up only once."""
    for item in items:
        definitions = item._fixtureinfo.name2fixturedefs.values()
        shares = any(each[-1].scope == "module" for each in definitions)
        if shares and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


@pytest.fixture(scope="session")
def session_folder(tmp_path_factory):
    """One folder for all xdist workers."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def isolated(session_folder):
    """No test sees the developer's cache, settings, cloud account or CI job."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("AWS_", "GITHUB_")) or name == "KUBECONFIG":
                patch.delenv(name)
        if not os.environ.get("NIGHTRIG_TEST_COVER_COMMANDS"):
            # Measuring coverage in every process that a test starts makes the tests too slow for CI.
            patch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("NIGHTRIG_CACHE", str(session_folder / "cache"))
        patch.setenv("NIGHTRIG_LEASES", str(session_folder / "leases"))
        patch.setenv("NIGHTRIG_CONFIG", str(session_folder / "config"))
        yield


@pytest.fixture(scope="session")
def shared():
    """Corpora that are kept beside the checkout, for checks beyond our own samples."""
    folder = Path(__file__).parents[2] / "shared"
    return folder if (folder / "faults").is_dir() else pytest.skip("no corpora beside the checkout")


@pytest.fixture(scope="session")
def engine():
    import docker

    if not os.environ.get("NIGHTRIG_TEST_BASE_IMAGE"):
        services.missing("the tests' Docker engine")
    client = docker.from_env(timeout=300)
    yield client
    client.close()


@pytest.fixture(scope="session")
def base_image(engine):
    """Debian 12 with Python 3.11."""
    return os.environ["NIGHTRIG_TEST_BASE_IMAGE"]


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = services.Minio(tmp_path_factory.mktemp("minio"))
    yield server
    server.kill()


@pytest.fixture
def s3(minio, monkeypatch):
    """A running MinIO, with boto3's variables set. A test may kill it."""
    minio.start()
    for name, value in minio.env.items():
        monkeypatch.setenv(name, value)
    return minio


@pytest.fixture(scope="session")
def browser():
    """One page of headless Chromium. Its tests are in the xdist group `browser`, so that it starts once."""
    with chromium(services.need("chromium")) as page:
        yield page


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    address = f"127.0.0.1:{services.free_port()}"
    settings = folder / "registry.yml"
    settings.write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {folder}}}}}\nhttp: {{addr: '{address}'}}\n"
    )
    server = subprocess.Popen(
        [services.need("docker-registry"), "serve", settings],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    services.wait_for(lambda: services.answers(f"http://{address}/v2/"))
    yield address
    server.kill()
    server.wait()


def downloaded(name, *requirements):
    """Wheels are kept between test runs, beside the checkout's other caches."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    folder = Path(__file__).parents[1] / ".nox" / "wheels" / f"{name}-{python}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(folder.name + ".lock")):
        stamp = folder.with_name(folder.name + ".done")
        if not stamp.exists() or stamp.read_text() != repr(requirements):
            pip = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:"]
            subprocess.run([*pip, "-d", folder, *requirements], check=True)
            stamp.write_text(repr(requirements))
    return folder


@pytest.fixture(scope="session")
def wheelhouse():
    """All that a job without torch needs."""
    return downloaded(
        "plain", "pytest", "pystack", "py-spy", "zstandard", "uv", "pip", "setuptools", "hatchling"
    )


@pytest.fixture(scope="session")
def torch_wheelhouse():
    return downloaded("torch", "torch==2.13.0", "numpy")


@pytest.fixture(scope="session")
def jax_wheelhouse(torch_wheelhouse):
    """The folders with all that the shipped `jax` profile needs."""
    return torch_wheelhouse, downloaded("jax", "jax==0.10.2", "torchax==0.0.14.dev20261204")


@pytest.fixture(scope="session")
def scm_wheelhouse():
    """What builds a project that takes its version from git."""
    return downloaded("scm", "setuptools", "setuptools-scm", "wheel")
