type: xpu
description: Intel GPU
axes:
  kernel_driver: i915  # or xe, for Battlemage and newer
  python: "3.12"  # the base image's: 3.14 with xe
variant: xpu
default_index: xpu
# xe needs a GPU runtime of 24.13 or later, and Ubuntu 24.04's is older.
base_image: ubuntu:{{ '26.04' if kernel_driver == 'xe' else '24.04' }}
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
  resource: gpu.intel.com/{{ kernel_driver }}
  runner_labels: [self-hosted, xpu]
  missing: Install Intel's GPU driver and XPU Manager until `xpu-smi discovery` lists the GPUs.
