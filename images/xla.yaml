type: xla
description: PyTorch/XLA, on its CPU client
variant: cpu
default_index: "*"
base_image: python:{{ python }}-slim
system: [libpython3-dev]  # torch_xla links to libpython, which a distribution's own Python comes without
install: [setuptools]
env:
  PJRT_DEVICE: CPU
  CPU_NUM_DEVICES: "2"
  JAX_PLATFORMS: cpu
  TPU_SKIP_MDS_QUERY: "1"  # never ask a cloud's metadata server for TPUs
  CUDA_VISIBLE_DEVICES: ""  # torch from the default index is a CUDA build
backend:
  package: torch-xla
  module: torch_xla
contract:
  load: import torch_xla, torch_xla.debug.metrics as xla_metrics
  synchronize: torch_xla.sync(wait=True); torch_xla.core.xla_model.wait_device_ops()
  use_counter: xla_metrics.counter_value("CreateXlaTensor")
  # torch_xla also lists `.item()` as a fallback, although it only copies a value.
  fallback_counts: >-
    {op: xla_metrics.counter_value(op) for op in xla_metrics.executed_fallback_ops()
    if op != "aten::_local_scalar_dense"}
# The wheel declares no requirement on torch, but loads only beside the release that it was built for.
releases:
  - when: {}
    torch: {2.9.0: 2.9.0}
host:
  chip_count: 2
  runner_labels: [self-hosted, xla]
