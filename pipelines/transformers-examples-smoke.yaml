extends: transformers-examples
description: Two transformers examples that download only models. One of them trains BERT for 20 steps.
system: [libgl, libsndfile]
install: [., -r examples/pytorch/_tests_requirements.txt]  # these two decode no audio
setup: mkdir -p ~/nltk_data/tokenizers/punkt  # otherwise importing the test file downloads it from GitHub
pytest: [examples/pytorch/test_pytorch_examples.py, -k, test_run_swag or test_run_clm_config_overrides]
timeout: {test: 10m, job: 1h}
min_tests: 2
shards: 1
