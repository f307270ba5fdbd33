"""Applies NIGHTRIG_SIM_ULPS: results differ from the CPU's in the last bits, as on a healthy device."""

import math
import os
import re
from collections.abc import Iterable

import torch
from torch import Tensor

MOST_ULPS = 1000

# All hardware agrees on these operators: they move, select or round values, or IEEE 754 fixes the result.
_EXACT = re.compile(
    r"""_*(foreach_|unsafe_)?(
        add|sub|rsub|mul|neg|abs|sign|sgn|copysign|conj_physical|complex|nextafter|frexp|ldexp|heaviside
        |ceil|floor|round|trunc|frac|fmod|remainder|floor_divide|nan_to_num|fake_quantize.*
        |.*copy.*|clone|cat|chunk_cat|stack|repeat.*|flip|roll|rot90|tri[lu]|block_diag|diag_embed|.*_pad.*
        |.*shuffle|im2col|resize.*|set|fill|zero|lazy_clone|embedding|.*nearest.d|.*nearest_exact.d
        |index|index_select|index_fill|index_put.*|masked_.*|gather|take|put|where|.*scatter|scatter.*
        |(select|slice|diagonal|unfold)_backward|lu_unpack
        |a?(min|max)|aminmax|f(min|max)|minimum|maximum|cumm(in|ax).*|(nan)?median|mode|kthvalue|sort|topk
        |index_reduce|segment_reduce|unique.*|.*max_(un)?pool.*|clamp.*|relu|(threshold|hardtanh|hardshrink)(_backward)?
        |softshrink_backward
    )_?""",
    re.VERBOSE,
)

# For each dtype, this gives the integer type of the same size and the number of mantissa bits.
_LAYOUTS = {
    torch.float64: (torch.int64, 52),
    torch.float32: (torch.int32, 23),
    torch.float16: (torch.int16, 10),
    torch.bfloat16: (torch.int16, 7),
}


def _configured() -> int:
    text = os.environ.get("NIGHTRIG_SIM_ULPS", "").strip() or "0"
    if not text.isdecimal() or int(text) > MOST_ULPS:
        raise ValueError(f"NIGHTRIG_SIM_ULPS is {text!r}: give a whole number from 0 to {MOST_ULPS}")
    return int(text)


ULPS = _configured()


def is_inexact(operator: str) -> bool:
    return not _EXACT.fullmatch(operator)


def is_infinity_norm(arguments: Iterable[object]) -> bool:
    """Returns whether this is a norm of infinite order. Its backward pass needs the exact largest value."""
    return any(isinstance(each, float) and math.isinf(each) for each in arguments)


def perturb(result: Tensor) -> None:
    """Moves each value by a step that depends only on the value, so that reruns and ties still agree."""
    if result.is_conj() or result.is_neg():
        return
    values = torch.view_as_real(result) if result.is_complex() else result
    if values.dtype not in _LAYOUTS:
        return
    integer, mantissa = _LAYOUTS[values.dtype]
    # Real kernels compute half precision in float32, so only their last rounding can differ.
    most = ULPS if values.element_size() > 2 else 1
    bits = values.view(integer)
    moved = bits + ((bits ^ (bits >> 5)) % (2 * most + 1) - most)
    # Round numbers, such as a sum of ones, come out exactly everywhere. Infinity and NaN fail this test too.
    inexact = (values * 16).frac().abs() > 0
    # The exponent must not change, so that a sine stays at most 1 and nothing overflows.
    same_exponent = (moved >> mantissa) == (bits >> mantissa)
    bits.copy_(torch.where(inexact & same_exponent, moved, bits))
