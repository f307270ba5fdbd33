# What to test: one job for each combination of the values under a device.
matrix:
  jax:
    torch: 2.13.0
    suite: layers
