extends: pytorch-examples
description: The quick examples that download nothing.
system: [git]
install: [-r dcgan/requirements.txt, -r regression/requirements.txt]
commands:
  dcgan: &dcgan {run: ./run_python_examples.sh dcgan, expect: "Using device: {{ device }}"}
  regression: {run: ./run_python_examples.sh regression, expect: Running example}
timeout: {test: 10m, job: 30m}
min_tests: 2
shards: 1
by_device:
  accelerator:
    commands: {dcgan: *dcgan}
    min_tests: 1
