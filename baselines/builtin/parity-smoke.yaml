format: 1
known:
- reason: torchax drops the autograd graph.
  when:
    device: jax
  fails_with:
  - 'Failed: wrong result on jax in linear: results: the device gives [], but the CPU gives [''gradient of linear.weight'', ''gradient of linear.bias'', ''gradient of x'']'
  - 'Failed: wrong result on jax in linear: results: the device gives [], but the CPU gives [''gradient of args[0]'', ''gradient of args[1]'', ''gradient of args[2]'']'
  exact: true
  tests:
  - nightrig/parity/checks/test_modules.py::test_linear[float32-backward-eager]
  - nightrig/parity/checks/test_modules.py::test_linear[float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.linear-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.linear-float32-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.linear-float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.linear-float16-noncontiguous-eager]
- reason: torchax lacks this operator.
  when:
    device: jax
  fails_with:
  - 'Failed: unsupported call on jax in conv2d: OperatorNotFound: Operator with name aten::convolution_backward has no lowering'
  exact: true
  tests:
  - nightrig/parity/checks/test_modules.py::test_conv2d[float32-backward-eager]
  - nightrig/parity/checks/test_modules.py::test_conv2d[float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.conv2d-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.conv2d-float32-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.conv2d_strided-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.conv2d_strided-float32-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.conv2d_depthwise-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.conv2d_depthwise-float32-noncontiguous-eager]
- reason: Batch norm does not update its running statistics.
  when:
    device: jax
  fails_with:
  - 'Failed: wrong result on jax in batch_norm: norm.running_mean after the call [...]'
  - 'Failed: wrong result on jax in batch_norm: output[1] [...]'
  exact: true
  tests:
  - nightrig/parity/checks/test_modules.py::test_batch_norm[float32-forward-eager]
  - nightrig/parity/checks/test_modules.py::test_batch_norm[float16-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float32-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float32-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float16-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float16-noncontiguous-eager]
- reason: The gradient of max pooling is wrong.
  when:
    device: jax
  fails_with:
  - 'Failed: wrong result on jax in max_pool2d: gradient of args[0] [...]'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[large.max_pool2d-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.max_pool2d-float32-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.max_pool2d-float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.max_pool2d-float16-noncontiguous-eager]
- reason: Layer norm's backward raises.
  when:
    device: jax
  fails_with:
  - 'Failed: error on jax in layer_norm: TypeError: _aten_native_layer_norm_backward() takes from 5 to 6 positional arguments but 8 were given'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[large.layer_norm-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.layer_norm-float32-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.layer_norm-float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.layer_norm-float16-noncontiguous-eager]
- reason: The backward of gather rejects an empty index of another rank.
  when:
    device: jax
  fails_with:
  - 'Failed: error on jax in gather: IndexError: Too many indices: array is 1-dimensional, but 2 were indexed'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float32-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float32-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float16-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float16-noncontiguous-eager][corner]
- reason: Batch norm updates running_var with the biased variance.
  when:
    device: xla
  fails_with:
  - 'Failed: wrong result on xla in batch_norm: norm.running_var after the call [...]'
  - 'Failed: wrong result on xla in batch_norm: output[2] [...]'
  exact: true
  tests:
  - nightrig/parity/checks/test_modules.py::test_batch_norm[float32-forward-eager]
  - nightrig/parity/checks/test_modules.py::test_batch_norm[float16-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float32-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float32-noncontiguous-eager]
- reason: The backward of batch norm in eval mode raises.
  when:
    device: xla
  fails_with:
  - 'Failed: error on xla in batch_norm: RuntimeError: The size of mean should be compatible with feature count, but the size of offset factor is 0 and the feature count is 1.'
  exact: true
  tests:
  - nightrig/parity/checks/test_modules.py::test_batch_norm[float32-backward-eager]
  - nightrig/parity/checks/test_modules.py::test_batch_norm[float16-backward-eager]
- reason: gelu is computed in float16, and is 0 too early.
  when:
    device: xla
  fails_with:
  - 'Failed: wrong result on xla in gelu: output [...]'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[large.gelu-float16-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.gelu-float16-noncontiguous-eager]
- reason: Normalisations lose digits, or overflow, in their sums.
  when:
    device: xla
  fails_with:
  - 'Failed: wrong result on xla in batch_norm: gradient of args[1] [...]'
  - 'Failed: wrong result on xla in batch_norm: output[0] [...]'
  - 'Failed: wrong result on xla in group_norm: gradient of args[0]: 7 of 131072 elements are wrong; the worst, at [0, 29, 3, 7], is -inf (CPU -8.3671875, reference -8.36354469115): off by inf where 0.113 is allowed; the CPU''s largest error is 0.00454'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float16-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.batch_norm-float16-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.group_norm-float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.group_norm-float16-noncontiguous-eager]
- reason: Dropout keeps too many float16 elements.
  when:
    device: xla
  fails_with:
  - 'Failed: wrong result on xla in dropout: output: over 64 random draws, 45.35% of the values are below -0, and 45.09% on the CPU'
  - 'Failed: wrong result on xla in dropout: gradient of args[0]: over 64 random draws, 45.23% of the values are below -0, and 44.98% on the CPU'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[large.dropout-float16-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.dropout-float16-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[large.dropout-float16-noncontiguous-eager]
- reason: Many operators reject dim on a 0-d tensor.
  when:
    device: xla
  fails_with:
  - 'Failed: error on xla in gather: RuntimeError: Value out of range (expected to be in range of [0, -1], but got 0)'
  - 'Failed: error on xla in index_select: RuntimeError: Value out of range (expected to be in range of [0, -1], but got 0)'
  - 'Failed: error on xla in log_softmax: RuntimeError: Value out of range (expected to be in range of [0, -1], but got 0)'
  - 'Failed: error on xla in amax: RuntimeError: Value out of range (expected to be in range of [0, -1], but got 0)'
  - 'Failed: error on xla in mean: RuntimeError: Value out of range (expected to be in range of [0, -1], but got -1)'
  - 'Failed: error on xla in sum: RuntimeError: Value out of range (expected to be in range of [0, -1], but got -1)'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float32-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float32-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float32-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float16-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float16-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-float16-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-float32-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-float32-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-float32-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-float16-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-float16-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-float16-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-int64-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[index_select-int64-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[log_softmax-float32-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[log_softmax-float32-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[log_softmax-float32-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[log_softmax-float16-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[log_softmax-float16-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[log_softmax-float16-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float32-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float32-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float32-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float16-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float16-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float16-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-int64-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-int64-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[mean-float16-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[mean-float16-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[mean-float16-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-float32-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-float32-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-float32-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-float16-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-float16-backward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-float16-noncontiguous-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-int64-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[sum-int64-noncontiguous-eager][corner]
- reason: gather rejects an empty index of another rank.
  when:
    device: xla
  fails_with:
  - 'Failed: error on xla in gather: RuntimeError: gather(): expected rank of input (1) and index (2) tensors to be the same.'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[gather-int64-forward-eager][corner]
  - nightrig/parity/checks/test_operators.py::test_operator[gather-int64-noncontiguous-eager][corner]
- reason: amax() with no dim does not reduce.
  when:
    device: xla
  fails_with:
  - 'Failed: wrong result on xla in amax: output: the shape is [2], but [] on the CPU'
  - 'Failed: error on xla in amax: RuntimeError: Mismatch in shape: grad_output[0] has a shape of torch.Size([]) and output[0] has a shape of torch.Size([2]).'
  exact: true
  tests:
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float32-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float32-backward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-float32-noncontiguous-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-int64-forward-eager]
  - nightrig/parity/checks/test_operators.py::test_operator[amax-int64-noncontiguous-eager]
