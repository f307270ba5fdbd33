import pytest

from support.project import outcomes

SOURCE = {
    "pyproject.toml": """
        [build-system]
        requires = ["hatchling"]
        build-backend = "hatchling.build"
        [project]
        name = "timm"
        version = "1.0"
        dependencies = ["torch", "torchvision"]
    """,
    "timm/__init__.py": "",
    "tests/test_models.py": """
        import importlib, os, pytest, timm, torch

        if (backend := os.environ.get("TORCH_BACKEND")) is not None:
            importlib.import_module(backend)
        DEVICE = os.environ.get("TORCH_DEVICE", "cpu")
        MODELS = [f"test_net{n}" for n in range(15)] + ["resnet"]
        MODELS += [] if "GITHUB_ACTIONS" in os.environ else ["giant"]

        def pytest_generate_tests(metafunc):
            metafunc.parametrize("size,model", [(1, model) for model in MODELS])

        def test_model_forward(size, model): torch.ones(size, device=DEVICE)
        def test_model_backward(size, model): torch.ones(size, device=DEVICE)
        def test_model_default_cfgs(size, model): torch.ones(size, device=DEVICE)
        def test_model_default_cfgs_non_std(size, model): torch.ones(size, device=DEVICE)
        def test_model_forward_torchscript(size, model): torch.ones(size, device=DEVICE)
        def test_model_forward_fx(size, model): torch.ones(size)
        def test_model_inference(size, model): raise ConnectionError("it downloads weights")
    """,
}


@pytest.fixture(autouse=True)
def upstream(rig):
    rig.packages("numpy")
    return rig.upstream("huggingface/pytorch-image-models", SOURCE)


def test_the_smoke_selection_ignores_an_empty_backend_variable_of_the_host(rig):
    rig.settings(forward=["TORCH_*"])
    run = rig.shipped("timm-smoke", "cpu", env={"TORCH_BACKEND": "", "TORCH_DEVICE": "cuda"})
    assert run.code == 0, run
    assert set(outcomes(run.job)) == {
        f"tests/test_models.py::test_model_{direction}[1-test_net{number}]"
        for direction in ("forward", "backward")
        for number in range(15)
    }


def test_the_full_suite_runs_only_device_tests_and_is_red_with_too_few(rig):
    run = rig.shipped("timm", "npu")
    results = outcomes(run.job)
    assert set(results.values()) == {"passed"}, run
    assert len(results) == 5 * 16
    assert not [test for test in results if "giant" in test or "_fx" in test]
    (reason,) = run.job["reasons"]
    assert run.code == 1 and "3000" in reason.replace(",", ""), run


def test_a_renamed_switch_is_not_green(rig, upstream):
    file = upstream.folder / "tests/test_models.py"
    upstream.commit({"tests/test_models.py": file.read_text().replace("TORCH_DEVICE", "TIMM_DEVICE")})
    run = rig.shipped("timm-smoke", "npu")
    assert set(outcomes(run.job).values()) == {"passed"}, run
    assert run.code == 1 and "never touched" in str(run.job["reasons"]), run
