description: timm's models, forward, backward and scripted. Only the test functions that use the device run.
source: {git: https://github.com/huggingface/pytorch-image-models, ref: main}
# Without pytest-timeout, upstream's 2 minutes give way to `timeout.test`, which also takes the stacks.
install: [., numpy, torchvision]
env:
  TORCH_DEVICE: "{{ device }}"
  TORCH_BACKEND: null  # a module to import, so it must not be empty
  GITHUB_ACTIONS: "true"  # leaves out the giant models, on every host alike
# Node ids, since `-k test_model_forward` also selects tests that ignore the device.
pytest:
  - tests/test_models.py::test_model_forward
  - tests/test_models.py::test_model_backward
  - tests/test_models.py::test_model_default_cfgs
  - tests/test_models.py::test_model_default_cfgs_non_std
  - tests/test_models.py::test_model_forward_torchscript
timeout: {test: 10m, job: 12h}
min_tests: 3000
shards: auto
by_device:
  npu:
    env: {TORCH_BACKEND: torch_npu}
