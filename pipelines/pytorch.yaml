description: PyTorch's own tests, at the installed wheel's commit.
source: {git: https://github.com/pytorch/pytorch, ref: torch, only: [test, tools, pytest.ini]}
install: [pytest<9, expecttest, hypothesis, numpy, pyyaml, psutil]
env:
  PYTORCH_TESTING_DEVICE_ONLY_FOR: "{{ device }}"
pytest: [test/test_ops.py]
min_tests: 10000
shards: auto
