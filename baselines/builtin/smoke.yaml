format: 1
known:
  - reason: torchax's F.linear drops the autograd graph, so a plain training loop cannot run.
    when: {device: jax}
    fails_with: "exit 1: RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"
    tests: training
