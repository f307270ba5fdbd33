"""Measures what rounding does to a result, by running it in float64 with tiny random errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_NUDGE = 2.0**-32
"""Far below any tested rounding, so that it seldom crosses a step of `floor`; far above float64's own."""
_JUMP = 2.0**-10
"""A result that moves by this share of its largest value has crossed a step, which excuses no error."""


class Nudges(TorchDispatchMode):
    """Nudges the tensors it is called on and, as a context, the result of every operator."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random = torch.Generator().manual_seed(seed)

    def __call__(self, values: Tensor) -> Tensor:
        return values * (1 + _NUDGE * torch.randn(values.shape, dtype=values.dtype, generator=self._random))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (
            func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default
        ):
            for each in result if isinstance(result, (list, tuple)) else (result,):
                if _is_wide(each):
                    each.data.copy_(self(each))  # through `data`, so that autograd sees no write
        return result


def movement(nudged: Tensor, precise: Tensor) -> Tensor:
    """How far each element moved, per unit of relative error."""
    largest = float(precise.abs().nan_to_num(0, 0, 0).max())
    jump = _JUMP * largest if largest > _NUDGE else torch.inf  # all of a result may cancel
    moved = (nudged - precise).abs()
    return torch.where(moved < jump, moved / _NUDGE, 0)


def _is_wide(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype in (torch.float64, torch.complex128)
        and value.layout == torch.strided
        and not value._is_zerotensor()
        and 0 not in value.stride()
    )
