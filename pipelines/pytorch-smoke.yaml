extends: pytorch
description: PyTorch's own tests of complex tensors and of views.
pytest: [test/test_complex.py, test/test_view_ops.py, -pnightrig.agent.plugins.hardware_labels, "-k=_{{ device }}"]
timeout: {test: 5m, job: 1h}
min_tests: 100
shards: 1
