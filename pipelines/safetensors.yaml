description: safetensors' torch tests, from its source archive, against its wheel.
source: {pypi: safetensors==0.8.0}
install: [safetensors==0.8.0, numpy, packaging]
cwd: bindings/python
pytest: [tests/test_pt_comparison.py, tests/test_pt_model.py, tests/test_simple.py]
timeout: {test: 5m, job: 30m}
min_tests: 45
