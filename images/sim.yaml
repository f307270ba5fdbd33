type: sim
description: A simulated accelerator that computes on the CPU
simulated: true
axes:
  faults: ""  # such as scale:gelu_backward; see docs/sim.md
  ulps: "0"
variant: cpu
default_index: "*"
base_image: python:{{ python }}-slim
env:
  TORCH_DEVICE_BACKEND_AUTOLOAD: "1"
  NIGHTRIG_SIM_FAULTS: "{{ faults }}"
  NIGHTRIG_SIM_ULPS: "{{ ulps }}"
  CUDA_VISIBLE_DEVICES: ""  # torch from the default index is a CUDA build
cpu_env:
  TORCH_DEVICE_BACKEND_AUTOLOAD: "0"
  NIGHTRIG_SIM_VISIBLE_DEVICES: ""
backend:
  package: nightrig-sim
  module: nightrig_sim
  path: backends/sim
fatal: SIM FATAL
host:
  simulated_chips: 8
  visible: NIGHTRIG_SIM_VISIBLE_DEVICES
