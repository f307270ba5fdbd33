description: TorchBench's models, each checked for accuracy, training, inference and placement.
source: {git: https://github.com/pytorch/benchmark, ref: main}
system: [git, libgl, libsndfile]
install: [-r requirements.txt, pip, torchaudio, torchvision]  # install.py needs the last three
setup:
  # Each model's own packages and data. A model that cannot be installed fails its tests, and no others.
  - python install.py --continue_on_fail
env:
  ACCELERATOR: null
  PYTHONDONTWRITEBYTECODE: null  # a worker has 10 s to import torch, too few to compile it
  TIMEOUT: "3600"  # past `timeout.test`, which also takes the stacks
# Not pytest: upstream's conftest.py refuses a machine that is not tuned for benchmarks.
# ACCELERATOR adds tests to the CPU's, so the pattern is what selects the device.
unittest: [test.py, -k, "*_{{ device }}"]
timeout: {test: 20m, job: 16h}
min_tests: 200
shards: auto
by_device:
  accelerator:
    env: {ACCELERATOR: "{{ device }}"}
