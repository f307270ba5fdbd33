# What to test. Under each device every key is an axis, and `nightrig plan` lists the jobs.
matrix:
  cpu:
    torch: 2.13.0           # nightly, nightly-YYYYMMDD, a version, or none
    suite: [example]        # pipelines/example.yaml
  sim:                      # a simulated accelerator: nightrig run --device sim
    torch: 2.13.0
    suite: [example]
  # npu:
  #   torch: [nightly, 2.12.0]
  #   cann: 9.1.0
  #   driver: ">=25.2"
  #   suite: [example, timm-smoke, parity-smoke]    # the last two are built in
