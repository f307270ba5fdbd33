"""The shipped suite `distributed-smoke`, on the simulated accelerator and real gloo ranks."""

import pytest

from support.project import Folder


@pytest.fixture
def project(tmp_path, wheelhouse, torch_wheelhouse):
    return Folder(tmp_path / "project", wheelhouse, torch_wheelhouse)


@pytest.mark.slow
def test_it_passes_in_a_container(project, base_image):
    project.in_containers(base_image)
    project.matrix("distributed-smoke", device="sim", torch="2.13.0")
    run = project.run(runtime="docker")
    assert (run.code, run.json["counts"], run.job["passed_on_device"]) == (0, {"passed": 12}, 12), run


def test_a_wrong_all_reduce_is_pinned_on_its_rank(project):
    project.matrix("distributed-smoke", device="sim", torch="2.13.0", faults="scale:all_reduce:rank=1")
    run = project.run()
    failed = [test for test in run.job["tests"] if test["outcome"] != "passed"]
    # int32 cannot be scaled. DDP's step is wrong because its gradients go through all_reduce.
    assert (run.code, run.json["counts"]) == (1, {"passed": 6, "failed": 6}), run
    assert all("all_reduce" in test["id"] or "ddp" in test["id"] for test in failed)
    for test in failed:
        assert "wrong values on rank 1 after" in test["message"] and "right ones on rank 0" in test["message"]
    assert {group["category"] for group in run.job["groups"]} == {"numerics"}
