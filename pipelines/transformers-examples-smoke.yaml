extends: transformers-examples
description: The two transformers examples that download only small models.
system: [libgl, libsndfile]
install: [., -r examples/pytorch/_tests_requirements.txt]  # these two decode no audio
pytest: [examples/pytorch/test_pytorch_examples.py, -k, test_generation or test_run_clm_config_overrides]
timeout: {test: 10m, job: 1h}
min_tests: 2
shards: 1
