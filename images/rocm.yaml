type: cuda  # torch's name for a ROCm device too
description: AMD GPU, through ROCm
axes:
  rocm: "7.14"  # Nightlies for 7.2 ended in August 2026. Older releases of torch need an older value.
variant: rocm{{ rocm.split('.')[:2] | join('.') }}
default_index: rocm{{ rocm.split('.')[:2] | join('.') }}
base_image: python:{{ python }}  # torch's wheels bring the ROCm libraries
cpu_env:
  HIP_VISIBLE_DEVICES: ""
  CUDA_VISIBLE_DEVICES: ""
toolkit: python -c "import torch; print(torch.version.hip)"
fatal:
  - Memory access fault by GPU
  - an illegal memory access was encountered
  - unspecified launch failure
host:
  # Render nodes are not numbered as ROCm numbers its GPUs, so a job gets them all and the variable selects.
  chips:
    command: [sh, -c, amd-smi list --csv || rocm-smi --showid]  # AMD has deprecated the second
    pattern: '^(?:GPU\[)?(\d+)[],]'
  nodes: /dev/kfd
  optional_nodes: /dev/dri/renderD*
  groups: [video, render]
  security_opt: seccomp=unconfined
  driver: {file: /sys/module/amdgpu/version}
  status: [sh, -c, amd-smi metric || rocm-smi]
  visible: ROCR_VISIBLE_DEVICES
  resource: amd.com/gpu
  runner_labels: [self-hosted, rocm]
  missing: Install the amdgpu driver and ROCm's tools until `amd-smi list` lists the GPUs.
