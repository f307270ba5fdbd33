description: transformers' example scripts.
source: {git: https://github.com/huggingface/transformers, ref: main}
system: [libgl, libsndfile]
install: [., -r examples/pytorch/_tests_requirements.txt]
override: [torch]
env:
  TRANSFORMERS_TEST_DEVICE: "{{ device }}"
pytest: [examples/pytorch/test_pytorch_examples.py]
min_tests: 15
shards: auto
