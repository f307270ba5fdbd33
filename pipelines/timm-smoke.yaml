extends: timm
pytest: [tests/test_models.py::test_model_forward, tests/test_models.py::test_model_backward, -k=-test_]
min_tests: 30
shards: 1
