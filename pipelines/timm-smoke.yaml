extends: timm
description: timm's tiny test models, forward and backward.
pytest:
  - tests/test_models.py::test_model_forward
  - tests/test_models.py::test_model_backward
  - -k=-test_  # the models whose names start with test_
timeout: {job: 30m}
min_tests: 30
shards: 1
