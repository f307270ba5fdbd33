import pytest

from support.project import outcomes

SMOKE = "transformers-examples-smoke"
TESTS = "examples/pytorch/test_pytorch_examples.py"
SOURCE = {
    "setup.py": "from setuptools import setup\nsetup(name='transformers', version='5.0.dev0')",
    "pyproject.toml": "[build-system]\nrequires = ['setuptools']",
    "src/transformers/__init__.py": """
        import importlib, os

        if "TRANSFORMERS_TEST_BACKEND" in os.environ:
            importlib.import_module(os.environ["TRANSFORMERS_TEST_BACKEND"])
        test_device = os.environ.get("TRANSFORMERS_TEST_DEVICE", "cpu")
    """,
    "conftest.py": """
        def pytest_sessionfinish(session, exitstatus):
            session.exitstatus = 0 if exitstatus == 5 else exitstatus
    """,
    "tests/fixtures/sample.txt": "text",
    "examples/pytorch/_tests_requirements.txt": """
        git+https://github.com/huggingface/accelerate@main#egg=accelerate
        torch<2.2.0
        torchvision<0.17
    """,
    TESTS: """
        import accelerate, torch, torchvision, transformers

        def train():
            open("tests/fixtures/sample.txt").close()
            torch.ones(1, device=transformers.test_device)
            print(f"Process rank: 0, device: {accelerate.device()}")

        def test_generation(): train()
        def test_run_clm_config_overrides(): train()
        def test_run_image_classification(): raise ConnectionError("it downloads a data set")
    """,
}
ACCELERATE = {
    "pyproject.toml": "[project]\nname = 'accelerate'\nversion = '1.0'\n"
    "[build-system]\nrequires = ['hatchling']\nbuild-backend = 'hatchling.build'",
    "accelerate/__init__.py": "import torch\ndevice = lambda: 'npu:0' if hasattr(torch, 'npu') else 'cpu'",
}


@pytest.fixture(autouse=True)
def upstream(rig):
    # This host need not have the libraries; test_shipped.py finds them in the image.
    rig.write(f"pipelines/{SMOKE}.yaml", {"extends": SMOKE, "system": []})
    rig.upstream("huggingface/accelerate", ACCELERATE)
    return rig.upstream("huggingface/transformers", SOURCE)


def test_the_examples_find_their_fixtures_and_keep_the_chosen_torch(rig):
    run = rig.shipped(SMOKE, "npu")
    assert run.code == 0, run
    assert outcomes(run.job) == {
        f"{TESTS}::test_generation": "passed",
        f"{TESTS}::test_run_clm_config_overrides": "passed",
    }
    assert run.job["facts"]["torch"] == "2.13.0+cpu"


def test_a_trainer_on_the_cpu_and_a_lost_test_are_both_reported(rig, upstream):
    text = (upstream.folder / TESTS).read_text()
    upstream.commit({TESTS: text.replace("{accelerate.device()}", "cpu").replace("generation", "sampling")})
    run = rig.shipped(SMOKE, "npu")
    reasons = str(run.job["reasons"])
    assert list(outcomes(run.job).values()) == ["passed"], run
    assert run.code == 1 and "device: npu" in reasons and "min_tests" in reasons, run
