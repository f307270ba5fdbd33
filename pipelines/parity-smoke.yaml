extends: parity
description: A few hundred parity checks of the operators that most models use.
env:
  NIGHTRIG_PARITY_OPS: >-
    large.* add sub mul div.no_rounding_mode exp log rsqrt pow tanh sigmoid clamp where eq sum mean amax
    cat gather index_select masked_fill bmm addmm log_softmax nn.functional.relu nn.functional.mse_loss
    module.linear module.conv2d module.batch_norm
  NIGHTRIG_PARITY_DTYPES: float32 float16 int64
  NIGHTRIG_PARITY_CHECKS: forward backward noncontiguous
  NIGHTRIG_PARITY_MODES: eager
  NIGHTRIG_PARITY_SAMPLES: 4
timeout: {test: 2m, job: 15m}
min_tests: 200
shards: 1
baseline: baselines/builtin/parity-smoke.yaml
