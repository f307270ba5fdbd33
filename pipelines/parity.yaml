description: Every operator and the common modules against the CPU, forward and backward, eager and compiled.
# OpInfo imports setuptools, which torch 2.9 and 2.10 require only on Python 3.12 or later.
install: [expecttest, hypothesis, numpy, setuptools]
pytest: [--pyargs, nightrig.parity.checks]
timeout: {test: 10m, job: 6h}
min_tests: 5000
shards: auto
