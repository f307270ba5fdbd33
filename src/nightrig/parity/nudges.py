"""Measures what rounding does to a result, by running it in float64 with tiny random errors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_TINY = 2.0**-32
"""Far below any tested rounding, so that it seldom crosses a step of `floor`; far above float64's own."""
_STEEP = 2.0**10
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Nudges(TorchDispatchMode):
    """Nudges the tensors it is called on and, as a context, the result of every operator."""

    def __init__(self, seed: int, size: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._size = size
        self._random = torch.Generator().manual_seed(seed)

    def __call__(self, values: Tensor) -> Tensor:
        # Either way, but never near zero: a result may hang on a single number, such as a mean.
        draws = torch.rand(values.shape, dtype=torch.float64, generator=self._random) - 0.5
        return values * (1 + self._size * (draws + 0.75 * draws.sign()))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.namespace == "aten":
            result = func(*args, **(kwargs or {}))
        else:  # a custom operator may be made of steps that round
            with self:
                result = func.redispatch(_CPU, *args, **(kwargs or {}))
        if _may_round(func, args):
            for each in result if isinstance(result, (list, tuple)) else (result,):
                if _is_wide(each):
                    each.data.copy_(self(each))  # through `data`, so that autograd sees no write
        return result


def movement(nudged: Callable[[float], Tensor], precise: Tensor, rounding: float) -> Tensor:
    """How far each element moves per unit of relative error. `nudged` runs one trial at a size of error."""

    def slope(size: float) -> Tensor:
        return (nudged(size) - precise).abs().nan_to_num(0, 0, 0) / size

    largest = float(precise.abs().nan_to_num(0, 0, 0).max())
    if largest < _TINY:  # what cancels to zero may move with the square of an error: use a full one
        return slope(rounding)
    slopes = slope(_TINY)
    gentle = slopes < _STEEP * largest
    if gentle.all():
        return slopes
    # A step, which excuses no error, is as high for a larger nudge. A steep slope is as steep.
    return torch.where(gentle | (slope(16 * _TINY) > slopes / 2), slopes, 0)


def _may_round(operator: Any, args: Sequence[Any]) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    # The backward of a norm of infinite order looks for the element whose magnitude equals it.
    selects = any(isinstance(each, float) and math.isinf(each) for each in args)
    return not (
        is_view or selects or operator in (torch.ops.aten._unsafe_view.default, torch.ops.aten.abs.default)
    )


def _is_wide(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype in (torch.float64, torch.complex128)
        and value.layout == torch.strided
        and not value._is_zerotensor()
        and 0 not in value.stride()
    )
