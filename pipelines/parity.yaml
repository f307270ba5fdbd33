description: Every operator and the common modules against the CPU, forward and backward, eager and compiled.
install: [expecttest, hypothesis, numpy]
pytest: [--pyargs, nightrig.parity.checks]
timeout: {test: 10m, job: 6h}
min_tests: 5000
shards: auto
