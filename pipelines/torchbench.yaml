description: TorchBench's models.
source: {git: https://github.com/pytorch/benchmark, ref: main}
install: [numpy, pyyaml, psutil]
by_device:
  accelerator:
    env: {ACCELERATOR: "{{ device }}"}
unittest: [test.py, -k, "_{{ device }}"]
shards: auto
