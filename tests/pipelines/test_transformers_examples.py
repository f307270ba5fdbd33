import pytest

from support.project import outcomes

SMOKE = "transformers-examples-smoke"
TESTS = "examples/pytorch/test_pytorch_examples.py"
SOURCE = {
    "setup.py": "from setuptools import setup\nsetup(name='transformers', version='5.0.dev0')",
    "pyproject.toml": "[build-system]\nrequires = ['setuptools']\n[tool.pytest.ini_options]\nlog_cli = true",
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
        import logging, os, unittest
        import accelerate, torch, torchvision, transformers

        def train(use_cpu=False):
            open("tests/fixtures/sample.txt").close()
            torch.ones(1, device=transformers.test_device)  # Upstream tries half precision first.
            device = "cpu" if use_cpu else os.environ.get("ACCELERATE_TORCH_DEVICE", "cpu")
            logging.warning(f"Process rank: 0, device: {device}, n_gpu: 0")

        class ExamplesTests(unittest.TestCase):
            def tearDown(self): os.environ.pop("ACCELERATE_TORCH_DEVICE", None)
            def test_run_clm_config_overrides(self): train()
            def test_run_swag(self): train()
            def test_run_image_classification(self): raise ConnectionError("it downloads a data set")
    """,
}
CLM, SWAG = (f"{TESTS}::ExamplesTests::test_run_{name}" for name in ("clm_config_overrides", "swag"))


@pytest.fixture(autouse=True)
def upstream(rig):
    # This host need not have the libraries; test_shipped.py finds them in the image.
    rig.write(f"pipelines/{SMOKE}.yaml", {"extends": SMOKE, "system": []})
    rig.packages("accelerate")
    return rig.upstream("huggingface/transformers", SOURCE)


def test_every_example_gets_the_device_its_fixtures_and_the_chosen_torch(rig):
    run = rig.shipped(SMOKE, "npu")
    assert run.code == 0, run
    assert outcomes(run.job) == {CLM: "passed", SWAG: "passed"}
    assert run.job["facts"]["torch"] == "2.13.0+cpu"


def test_an_example_on_the_cpu_and_a_lost_test_are_both_reported(rig, upstream):
    text = (upstream.folder / TESTS).read_text()
    upstream.commit({TESTS: text.replace("use_cpu=False", "use_cpu=True").replace("swag", "choice")})
    run = rig.shipped(SMOKE, "npu", "--cpu-control", "0")
    reasons = str(run.job["reasons"])
    assert outcomes(run.job) == {CLM: "error"} and "the example ran on the CPU" in run.out, run
    assert run.code == 1 and "device: npu" in reasons and "min_tests" in reasons, run
