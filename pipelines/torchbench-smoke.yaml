extends: torchbench
description: Three small TorchBench models that need no installation and download nothing.
system: []
install: [numpy, psutil, pyyaml]
setup: []
unittest:
  - test.py
  - -k=*.test_phlippe_resnet_*_{{ device }}
  - -k=*.test_lennard_jones_*_{{ device }}
  - -k=*.test_pyhpc_equation_of_state_eval_{{ device }}
timeout: {test: 10m, job: 1h}
min_tests: 9
shards: 1
