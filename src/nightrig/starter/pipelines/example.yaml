# A suite: where its tests come from, what they need, and how they learn of the device.
source: {path: suites/example}    # or {git: URL, ref: main}, or {pypi: NAME}
install: [numpy]
env:
  TEST_DEVICE: "{{ device }}"
pytest: [.]
timeout: {test: 5m, job: 30m}
min_tests: 2                      # fewer executed tests fail the job
baseline: baselines/example.yaml  # known failures, written by `nightrig baseline update`
