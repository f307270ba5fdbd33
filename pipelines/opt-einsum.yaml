description: opt_einsum's tests of its torch backend, which ship in its wheel. They have no device switch.
install: [opt_einsum==3.4.0, numpy]
pytest: [--pyargs, opt_einsum.tests.test_backends, opt_einsum.tests.test_sharing, -k, torch]
timeout: {test: 5m, job: 30m}
min_tests: 40
