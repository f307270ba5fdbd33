"""The operators to sweep: PyTorch's OpInfo database, and cases of the sizes that models use."""

import random
import sys
import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

from nightrig.parity.calls import Call, OnCpu
from nightrig.parity.sweep import large


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    dtypes: Collection[torch.dtype]
    gradient_dtypes: Collection[torch.dtype]
    make_calls: Callable[[torch.dtype], Iterable[Call]]


@cache
def all_operators() -> dict[str, Operator]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    # OpInfo runs a random operator under a fixed seed, and then hides that it drew from the generator.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal.") and "wrapper_set_seed" in vars(module):
            vars(module)["wrapper_set_seed"] = _unseeded
    floats = (torch.float32, torch.float16, torch.bfloat16)
    operators = [
        Operator(f"large.{name}", floats, floats if case.has_gradient else (), case.calls)
        for name, case in large.CASES.items()
    ]
    # The jiterator entries compile CUDA source, and have no CPU side.
    operators += [_from_opinfo(info) for info in op_db if not info.name.startswith("jiterator")]
    return {operator.name: operator for operator in operators}


@lru_cache(maxsize=1)
def samples(operator: Operator, dtype: torch.dtype, seed: int) -> list[Call]:
    """In a seeded order, so that the first few are a fair choice, but with a largest one in front."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        calls = list(operator.make_calls(dtype))
    random.Random(seed).shuffle(calls)
    if calls:
        calls.insert(0, calls.pop(max(range(len(calls)), key=lambda index: _size(calls[index]))))
    return calls


def _size(call: Call) -> int:
    first = call.args[0]
    return first.numel() if isinstance(first, torch.Tensor) else 0


def _unseeded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _from_opinfo(info: Any) -> Operator:
    backward = info.supported_backward_dtypes("cpu") if info.supports_autograd else ()
    inexact = {dtype for dtype in backward if dtype.is_floating_point or dtype.is_complex}
    return Operator(info.full_name, info.supported_dtypes("cpu"), inexact, partial(_calls, info, inexact))


def _calls(info: Any, gradient_dtypes: Collection[torch.dtype], dtype: torch.dtype) -> Iterable[Call]:
    # Made on the CPU for every device, since OpInfo's samples differ from one device to another.
    # `sample_inputs` would set its own seed, and spend most of the sweep's time reading the call stack.
    for sample in info.sample_inputs_func(info, "cpu", dtype, dtype in gradient_dtypes):
        args = (sample.input, *sample.args)
        if info.name == "tensor_split" and len(args) > 1:
            args = (args[0], OnCpu(args[1]), *args[2:])
        kwargs = dict(sample.kwargs)
        if not isinstance(sample.input, (torch.Tensor, list, tuple)) and info.is_factory_function:
            kwargs["device"] = "cpu"
        select = sample.output_process_fn_grad
        yield Call(info.name, info.op, args, kwargs, select=None if _is_identity(select) else select)


def _is_identity(function: Any) -> bool:
    return bool(getattr(function, "__qualname__", "").startswith("SampleInput."))
