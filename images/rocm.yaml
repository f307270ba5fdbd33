type: cuda  # torch's name for a ROCm device too
description: AMD GPU, through ROCm
axes:
  rocm: "7.2"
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
  chips: {command: [rocm-smi, --showid], pattern: '^GPU\[(\d+)\]'}
  nodes: /dev/kfd
  optional_nodes: /dev/dri/renderD*
  groups: [video, render]
  security_opt: seccomp=unconfined
  driver: {file: /sys/module/amdgpu/version}
  status: rocm-smi
  visible: ROCR_VISIBLE_DEVICES
  resource: amd.com/gpu
  runner_labels: [self-hosted, rocm]
  missing: Install the amdgpu driver and ROCm's tools until `rocm-smi` lists the GPUs.
