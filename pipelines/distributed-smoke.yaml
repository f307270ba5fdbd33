description: Collectives checked by value on every rank, and a DDP step against one process.
install: [numpy]
pytest: [--pyargs, nightrig.parity.distributed.test_collectives]
devices: 2
uses_collectives: true
timeout: {test: 3m, job: 30m}
min_tests: 12
