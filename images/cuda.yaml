type: cuda
description: NVIDIA GPU
axes:
  cuda: "13.0"
variant: cu{{ cuda.split('.')[:2] | join }}
default_index: cu{{ cuda.split('.')[:2] | join }}
# torch's wheels bring the CUDA libraries, and the engine the driver. The full image has a compiler for Triton.
base_image: python:{{ python }}
env:
  CUDA_DEVICE_ORDER: PCI_BUS_ID  # so that CUDA numbers the chips as nvidia-smi does
cpu_env:
  CUDA_VISIBLE_DEVICES: ""
toolkit: python -c "import torch; print(torch.version.cuda)"
fatal:
  - device-side assert triggered
  - an illegal memory access was encountered
  - an illegal instruction was encountered
  - unspecified launch failure
  - uncorrectable ECC error
host:
  chips:
    command: [nvidia-smi, --query-gpu=index, "--format=csv,noheader"]
    pattern: '^(\d+)\s*$'
  uuid:
    command: [nvidia-smi, "--id={chip}", --query-gpu=uuid, "--format=csv,noheader"]
    pattern: '^(GPU-\S+)'
  busy:
    command: [nvidia-smi, "--id={chip}", --query-compute-apps=pid, "--format=csv,noheader"]
    pattern: '^(\d+)\s*$'
  unhealthy:
    command: [nvidia-smi, "--id={chip}", --query-gpu=ecc.errors.uncorrected.volatile.total, "--format=csv,noheader"]
    pattern: '^([1-9]\d*\s*$|.*(?:requires reset|GPU is lost|Unknown Error).*)'
  driver:
    command: [nvidia-smi, --query-gpu=driver_version, "--format=csv,noheader"]
    pattern: '^(\d[\d.]+)\s*$'
  status: nvidia-smi
  visible: CUDA_VISIBLE_DEVICES
  gpus: true
  resource: nvidia.com/gpu
  runner_labels: [self-hosted, cuda]
  missing: Install the NVIDIA driver until `nvidia-smi` lists the GPUs, and the NVIDIA Container Toolkit for containers.
