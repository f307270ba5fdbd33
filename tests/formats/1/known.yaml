format: 1
known:
  - tests: test_sample.py::test_known
    reason: no kernel yet
