"""Calls whose values torch leaves undefined, so that only their shape and dtype can be checked."""

import re

import torch
from torch import Tensor

from nightrig.parity.calls import Call
from nightrig.parity.forms import operator_of
from nightrig.parity.rule import is_inexact

_UNINITIALISED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?")
_CASTS = re.compile(r"byte|char|short|int|long|to|to_copy|type|type_as")
_SHIFTS = re.compile(r"bitwise_(left|right)_shift|[ir]?[lr]shift")
_UNPOOLING = re.compile(r"max_unpool(\d)d")


def why_undefined(call: Call, output: Tensor | None) -> str:
    """Empty if the values are defined. `output` is the CPU's."""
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
