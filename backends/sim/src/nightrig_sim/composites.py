"""Kernels that a device must supply and the CPU does not have: recurrent cells and autocast."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nightrig_sim import operators

_C: Any = torch._C
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)

LOW_PRECISION = (
    *("addbmm", "addmm", "addmv", "baddbmm", "bmm", "linear", "matmul", "mm", "mv"),
    *("conv1d", "conv2d", "conv3d", "convolution", "scaled_dot_product_attention"),
    *("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input"),
)
FULL_PRECISION = (
    *("group_norm", "layer_norm", "log_softmax.int", "softmax.int"),
    *("binary_cross_entropy_with_logits", "cross_entropy_loss", "kl_div", "l1_loss", "mse_loss", "nll_loss"),
)


def autocast(name: str) -> Callable[..., Any]:
    """Returns a kernel that casts the operator's arguments as autocast would, and then runs it."""

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype("sim") if name in LOW_PRECISION else torch.float32
        with _C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return operators.overload(name)(*(_cast(value, dtype) for value in args), **kwargs)

    return kernel


def _cast(value: Any, dtype: torch.dtype) -> Any:
    eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    return value.to(dtype) if eligible else value


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def lstm_cell(
    inputs: Tensor,
    hidden: Tensor,
    cell: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(inputs, bias) + _biased(hidden, hidden_bias)
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, 1)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell, gates


def gru_cell(
    inputs: Tensor,
    hidden: Tensor,
    state: Tensor,
    bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    reset, update, new = _biased(inputs, bias).chunk(3, 1)
    hidden_reset, hidden_update, hidden_new = _biased(hidden, hidden_bias).chunk(3, 1)
    candidate = (new + (reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return candidate + (update + hidden_update).sigmoid() * (state - candidate), candidate
