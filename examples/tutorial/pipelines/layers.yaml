source: {path: tests}
install: [numpy]
env: {TEST_DEVICE: "{{ device }}"}
pytest: [test_layers.py]
min_device_tests: 2
baseline: baselines/layers.yaml
