extends: transformers-examples
pytest: [examples/pytorch/test_pytorch_examples.py, -k, test_generation]
shards: 1
