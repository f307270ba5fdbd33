type: xpu
description: Intel GPU
axes:
  python: "3.12"  # the base image's
variant: xpu
default_index: xpu
base_image: ubuntu:24.04
system: [python3, python3-venv, libze1, libze-intel-gpu1, intel-opencl-icd]
cpu_env:
  ONEAPI_DEVICE_SELECTOR: "!*:gpu"
toolkit: python -c "import torch; print(torch.version.xpu)"
fatal: UR_RESULT_ERROR_DEVICE_LOST
host:
  # Render nodes are not numbered as Level Zero numbers its GPUs, so a job gets them all and the variable selects.
  chips: {command: [xpu-smi, discovery, --dump, "1"], pattern: '^\s*(\d+)\s*$'}
  optional_nodes: [/dev/dri/renderD*, /dev/dri/card*]
  groups: [video, render]
  status: [xpu-smi, discovery]
  visible: ZE_AFFINITY_MASK
  resource: gpu.intel.com/i915
  runner_labels: [self-hosted, xpu]
  missing: Install Intel's GPU driver and XPU Manager until `xpu-smi discovery` lists the GPUs.
