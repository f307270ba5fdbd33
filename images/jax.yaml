type: jax
description: torchax, on JAX's CPU client
axes:
  jax: 0.10.2
variant: cpu
default_index: "*"
base_image: python:{{ python }}-slim
install: ["jax=={{ jax }}"]  # torchax does not declare it
env:
  JAX_PLATFORMS: cpu
  TPU_SKIP_MDS_QUERY: "1"  # never ask a cloud's metadata server for TPUs
  CUDA_VISIBLE_DEVICES: ""  # torch from the default index is a CUDA build
backend:
  package: torchax
  module: torchax
contract:
  # Without the accuracy mode there are no 64-bit types, and results do not have torch's dtypes.
  load: import jax, torchax; torchax.enable_accuracy_mode(); torchax.enable_globally()
  synchronize: jax.block_until_ready(jax.live_arrays())
  use_function: torchax.tensor.Tensor.__init__
  unsupported: has no lowering
releases:
  - when: {}
    torch: {2.13.0: 0.0.14.dev20261204}
host:
  chip_count: 1
  runner_labels: [ubuntu-latest]
