"""Knows the operators that have no single right result.

Some have several valid results, such as an SVD or a sort with ties. For these, an invariant is a value that
is the same for every valid result. Others leave their values undefined, such as `empty`.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nightrig.parity.calls import Call, Tensors
from nightrig.parity.rule import is_inexact, widest

Invariants = Callable[..., Sequence[Tensor]]
"""Takes a call and its outputs, in float64 on the CPU, and returns the invariants."""


def operator_of(name: str) -> str:
    """Returns an operator's base name: `linalg_svd` for `aten._linalg_svd.default` and `linalg.svd`."""
    name = re.sub(r"^((torch|ops|aten|tensor|nn|functional)(\.|::))+", "", name, flags=re.IGNORECASE)
    return name.replace("linalg.", "linalg_").partition(".")[0].strip("_")


def invariants_of(call: Call) -> Invariants | None:
    """Returns the function that computes the call's invariants, or None if its result is unique."""
    return None if call.kwargs.get("stable") else _INVARIANTS.get(operator_of(call.name))


def _argument(call: Call, position: int, name: str, default: Any) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs.get(name, default)


def _input(call: Call) -> Tensor:
    first = next(iter(call.tensors().values())).detach()
    return first.to(widest(first.dtype))


def _svd(call: Call, u: Tensor, s: Tensor, vh: Tensor) -> Sequence[Tensor]:
    rank = s.shape[-1]
    return s, (u[..., :rank] * s.unsqueeze(-2)) @ vh[..., :rank, :], u.mH @ u, vh @ vh.mH


def _eigh(call: Call, values: Tensor, vectors: Tensor) -> Sequence[Tensor]:
    return values, (vectors * values.unsqueeze(-2)) @ vectors.mH, vectors.mH @ vectors


def _eigvals(call: Call, values: Tensor) -> Sequence[Tensor]:
    return (torch.complex(values.real.sort().values, values.imag.sort().values),)


def _eig(call: Call, values: Tensor, vectors: Tensor) -> Sequence[Tensor]:
    matrix = _input(call).to(vectors.dtype)
    residual = matrix @ vectors - vectors * values.unsqueeze(-2)
    # Adding the largest element makes the rule judge the residual on the matrix's scale.
    return *_eigvals(call, values), matrix.abs().amax() + residual, vectors.abs().square().sum(-2)


def _qr(call: Call, q: Tensor, r: Tensor) -> Sequence[Tensor]:
    return (q @ r, r.tril(-1), q.mH @ q) if q.numel() else (r.mH @ r, r.tril(-1))


def _plu(call: Call, p: Tensor, lower: Tensor, upper: Tensor) -> Sequence[Tensor]:
    product = lower @ upper
    return p @ product if p.numel() else product, lower.triu(), upper.tril(-1)


def _lu_factor(call: Call, factors: Tensor, pivots: Tensor, *info: Tensor) -> Sequence[Tensor]:
    return *_plu(call, *torch.lu_unpack(factors, pivots)), *info


def _ldl_factor(call: Call, factors: Tensor, pivots: Tensor, *info: Tensor) -> Sequence[Tensor]:
    hermitian = call.kwargs.get("hermitian", False)
    if not ((pivots != 0) & (pivots.abs() <= factors.shape[-1])).all():
        raise ValueError("a pivot is out of range")
    return torch.linalg.ldl_solve(factors, pivots, _input(call), hermitian=hermitian), *info


def _lstsq(call: Call, solution: Tensor, *by_driver: Tensor) -> Sequence[Tensor]:
    matrix = _input(call)
    return (matrix @ (solution if solution.ndim == matrix.ndim else solution.unsqueeze(-1)),)


def _along(call: Call, position: int, *outputs: Tensor) -> tuple[Tensor, ...]:
    """Returns the input and the outputs, each with the operator's dimension moved last."""
    source, dim = _input(call), _argument(call, position, "dim", -1)
    source = source.reshape(source.shape or (1,))
    kept = (each if each.ndim == source.ndim else each.unsqueeze(dim) for each in outputs)
    return tuple(each.movedim(dim, -1) for each in (source, *kept))


def _selection(position: int, call: Call, *outputs: Tensor) -> Sequence[Tensor]:
    if len(outputs) == 1:
        return outputs
    source, values, indices = _along(call, position, *outputs)
    return values, source.gather(-1, indices)


def _running(call: Call, *outputs: Tensor) -> Sequence[Tensor]:
    indices = _along(call, 1, outputs[1])[1]
    return *_selection(1, call, *outputs), indices <= torch.arange(indices.shape[-1])


def _mode(call: Call, *outputs: Tensor) -> Sequence[Tensor]:
    source, values, indices = _along(call, 1, *outputs)
    return (source == values).sum(-1), source.gather(-1, indices) == values


def _ordering(position: int, call: Call, *outputs: Tensor) -> Sequence[Tensor]:
    source, *values, indices = _along(call, position, *outputs)
    return *values, source.gather(-1, indices), indices.sort().values.diff() > 0


def _topk(call: Call, *outputs: Tensor) -> Sequence[Tensor]:
    values, selected, distinct = _ordering(2, call, *outputs)
    if _argument(call, 4, "sorted", True):
        return values, selected, distinct
    values, order = values.sort()
    return values, selected.gather(-1, order), distinct


def _pooling(dimensions: int, call: Call, *outputs: Tensor) -> Sequence[Tensor]:
    if len(outputs) == 1:
        return outputs
    values, indices = outputs
    return values, _input(call).flatten(-dimensions).gather(-1, indices.flatten(-dimensions))


_INVARIANTS: dict[str, Invariants] = {
    "linalg_svd": _svd,
    "svd": lambda call, u, s, v: _svd(call, u, s, v.mH),
    "linalg_eigh": _eigh,
    "linalg_eig": _eig,
    "linalg_eigvals": _eigvals,
    "linalg_lstsq": _lstsq,
    **dict.fromkeys(("qr", "linalg_qr"), _qr),
    **dict.fromkeys(("linalg_lu", "lu_unpack"), _plu),
    **dict.fromkeys(("lu", "lu_with_info", "linalg_lu_factor", "linalg_lu_factor_ex"), _lu_factor),
    **dict.fromkeys(("linalg_ldl_factor", "linalg_ldl_factor_ex"), _ldl_factor),
    **dict.fromkeys(("max", "min", "median", "nanmedian"), partial(_selection, 1)),
    **dict.fromkeys(("cummax", "cummin"), _running),
    **dict.fromkeys(("sort", "argsort"), partial(_ordering, 1)),
    "kthvalue": partial(_selection, 2),
    "mode": _mode,
    "topk": _topk,
    **{
        f"{kind}max_pool{dimensions}d{suffix}": partial(_pooling, dimensions)
        for kind in ("", "adaptive_")
        for dimensions in (1, 2, 3)
        for suffix in ("", "_with_indices")
    },
}


_SAVES_STATISTICS = re.compile(
    r"(native|fused)_(layer|group|batch|rms)_norm(_legit\w*)?|batch_norm_(with|no)_update"
)


def in_cpu_form(call: Call, outputs: Tensors, cpu: Tensors) -> Tensors:
    """Returns the outputs, with a normalisation's saved statistics in the form that the CPU gives them.

    As CUDA does, a device may keep them in float32 for half-precision inputs, and may fill those that the
    CPU's batch norm leaves empty. Only its own backward pass reads them.
    """
    if not _SAVES_STATISTICS.fullmatch(operator_of(call.name)):
        return outputs
    converted = dict(outputs)
    for name in {"output[1]", "output[2]", "output[3]"} & outputs.keys() & cpu.keys():
        if "batch_norm" in call.name and not cpu[name].numel():
            converted[name] = cpu[name]
        elif outputs[name].dtype == torch.float32 and cpu[name].dtype in (torch.float16, torch.bfloat16):
            converted[name] = outputs[name].to(cpu[name].dtype)
    return converted


_UNINITIALISED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?")
_CASTS = re.compile(r"byte|char|short|int|long|to|to_copy|type|type_as")
_SHIFTS = re.compile(r"bitwise_(left|right)_shift|[ir]?[lr]shift")
_UNPOOLING = re.compile(r"max_unpool(\d)d")


def why_undefined(call: Call, output: Tensor | None) -> str:
    """Says why torch leaves the call's values undefined, or returns "". `output` is the CPU's."""
    operator = operator_of(call.name)
    if _UNINITIALISED.fullmatch(operator):
        return "the values are uninitialised"
    if _CASTS.fullmatch(operator) and output is not None and _overflows(call.args[0], output.dtype):
        return "a float is out of the integer's range"
    if _SHIFTS.fullmatch(operator) and output is not None and len(call.args) > 1:
        places = torch.as_tensor(call.args[1])
        if ((places < 0) | (places >= 8 * output.element_size())).any():
            return "a shift is negative or longer than the integer"
    if (unpooling := _UNPOOLING.fullmatch(operator)) and len(call.args) > 1:
        indices = call.args[1].flatten(-int(unpooling[1]))
        if (indices.sort().values.diff() == 0).any():
            return "an index is repeated"
    return ""


def _overflows(source: object, target: torch.dtype) -> bool:
    if not (isinstance(source, Tensor) and is_inexact(source)):
        return False
    if target.is_floating_point or target.is_complex or target == torch.bool:
        return False
    whole, limits = source.real.double().trunc(), torch.iinfo(target)
    return not ((whole >= limits.min) & (whole <= limits.max)).all()
