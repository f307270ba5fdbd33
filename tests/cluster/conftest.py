import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nightrig.values.base import decode
from nightrig.values.lock import Lock
from support.cluster import Cluster, Namespace, control_plane
from support.cluster_node import Node
from support.project import Folder
from support.services import need
from support.suites import WAITS_FOR_GO

# One source, and so one image, for every test. A pod sees the host only through the folder NOTES.
SUITE = f"""{WAITS_FOR_GO}
def test_segfaults():
    import ctypes
    ctypes.string_at(0)

def test_tells(): assert os.environ["DB_PASSWORD"] == ""
"""


@pytest.fixture(scope="session")
def starting(tmp_path_factory):
    """The control plane starts while the image is built and pushed."""
    need("kube-apiserver")
    with contextlib.ExitStack() as running, ThreadPoolExecutor() as pool:
        kept = os.environ.get("NIGHTRIG_TEST_CLUSTER")
        plane = (
            contextlib.nullcontext(Cluster(kept)) if kept else control_plane(tmp_path_factory.mktemp("k8s"))
        )
        yield pool.submit(running.enter_context, plane)


@pytest.fixture(scope="session")
def new_project(wheelhouse, base_image, registry):
    def make(path, tests="first or waits or last", **suite):
        project = Folder(path, wheelhouse)
        project.in_containers(base_image)
        project.notes = project.write("notes/ran", "").parent
        project.settings(registry=f"{registry}/cluster", mounts=[f"{project.notes}:/notes:rw"])
        project.suite("s", SUITE, pytest=["-k", tests], env={"NOTES": "/notes"}, **suite)
        project.matrix("s")
        return project

    return make


@pytest.fixture(scope="session")
def node(starting, engine, tmp_path_factory):
    node = Node(starting.result(), engine, tmp_path_factory.mktemp("node"), chips=2)
    yield node
    node.close()


@pytest.fixture(scope="session")
def lock(starting, new_project, tmp_path_factory):
    """Of a job whose image is in the registry."""
    project = new_project(tmp_path_factory.mktemp("image"), "first")
    run = project.run("--out", "out", runtime="docker")
    assert run.code == 0, run
    (file,) = project.path.glob("out/jobs/*/lock.json")
    return decode(file.read_bytes(), Lock, file)


@pytest.fixture
def space(lock, node, monkeypatch):
    """A namespace, with KUBECONFIG set to an account that has the shipped rights."""
    space = Namespace(node.cluster)
    monkeypatch.setenv("KUBECONFIG", space.kubeconfig)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    yield space
    space.clear()
    node.cluster.call("DELETE", f"{space.core}/pods", {"gracePeriodSeconds": 0})  # Frees their chips.
