description: einops' own tests, which ship in its wheel. They have no device switch.
install: [einops==0.8.2, numpy]
env:
  EINOPS_TEST_BACKENDS: torch,numpy
pytest: [--pyargs, einops.tests, -k, not compile]  # torch.compile needs a C++ compiler
timeout: {test: 5m, job: 30m}
min_tests: 50
