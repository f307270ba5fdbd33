"""The parity suite: `pytest --pyargs nightrig.parity.checks`."""
