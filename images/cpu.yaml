type: cpu
description: The host's processor, with every accelerator hidden
variant: cpu
default_index: "*"
base_image: python:{{ python }}-slim
env:
  ASCEND_RT_VISIBLE_DEVICES: ""
  CUDA_VISIBLE_DEVICES: ""
  HIP_VISIBLE_DEVICES: ""
  NIGHTRIG_SIM_VISIBLE_DEVICES: ""
  ONEAPI_DEVICE_SELECTOR: "!*:gpu"
