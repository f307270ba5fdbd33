extends: pytorch
description: PyTorch's own device-generic tests of collectives and DDP, from the commit of the installed wheel.
env:
  PYTEST_PLUGINS: steady_class_names,nightrig.parity.distributed.pytorch_plugin
  # This is longer than `timeout.test`, so that the ranks of a hang are still there for their native stacks.
  DISTRIBUTED_TESTS_DEFAULT_TIMEOUT: "900"
pytest:
  - test/distributed/algorithms/ddp_comm_hooks/test_ddp_hooks.py
  - test/distributed/tensor/parallel/test_parallelize_api.py
  - test/distributed/tensor/test_api.py
  - test/distributed/tensor/test_redistribute.py
  - test/distributed/test_c10d_object_collectives.py
  - test/distributed/test_functional_api.py
  - -k=not MultiDim  # that class needs eight chips
devices: 4
uses_collectives: true
timeout: {test: 10m, job: 6h}
min_tests: 30
min_device_tests: 20
