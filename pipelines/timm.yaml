description: timm's models on the device.
source: {git: https://github.com/huggingface/pytorch-image-models, ref: main}
install: [., torchvision, pytest-timeout]
env:
  TORCH_DEVICE: "{{ device }}"
pytest: [tests/test_models.py::test_model_forward, tests/test_models.py::test_model_backward]
min_tests: 1500
shards: auto
