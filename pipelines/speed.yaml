# Times models and operators beside a reference. docs/speed.md lists the variables.
description: Speed of models and operators, forward and backward, beside the last run's
install: [numpy]
pytest: [--pyargs, nightrig.parity.speed.test_speed]
env:
  NIGHTRIG_SPEED_AGAINST: last
timeout: {test: 10m, job: 1h}
min_tests: 2
