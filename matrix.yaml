# What to test. Under each device every key is an axis: see docs/configuration.md.
matrix:
  npu:
    torch: [nightly, 2.12.0]
    arch: aarch64  # that of most Ascend hosts; write x86_64 for the others
    cann: 9.1.0
    driver: ">=25.2"
    suite: [timm, transformers-examples, pytorch-examples, torchbench, pytorch, parity]
  cuda:
    torch: nightly
    suite: [timm-smoke, pytorch-smoke, parity]
  sim:
    torch: 2.13.0
    suite: [smoke, parity-smoke]
  cpu:
    torch: 2.13.0
    suite: [einops, opt-einsum, safetensors]
