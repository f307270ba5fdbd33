description: The programs of pytorch/examples, each one test.
source: {git: https://github.com/pytorch/examples, ref: main}
install: [torchvision]
env: {USE_ACCEL: "True"}
commands:
  dcgan: {run: ./run_python_examples.sh dcgan, expect: "Using device: {{ device }}"}
shards: auto
