extends: pytorch
pytest: [test/test_complex.py]
min_tests: 10
shards: 1
