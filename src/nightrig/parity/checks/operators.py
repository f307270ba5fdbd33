"""Lists the operators to sweep and makes their samples.

They come from PyTorch's OpInfo database and from LARGE_CASES, which have the sizes that models use. OpInfo's
median sample has 15 elements, too few to fill a tile. Several large sizes are odd on purpose, so that a
kernel gets a partial last tile.
"""

import random
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from nightrig.parity import backend
from nightrig.parity.calls import Call, OnCpu


@dataclass(frozen=True)
class RandomIndices:
    """Describes an input of random integers from 0 to `below - 1`."""

    shape: tuple[int, ...]
    below: int


@dataclass(frozen=True)
class LargeCase:
    """One call with large inputs. A plain tuple in `inputs` is the shape of a random float tensor."""

    operator: str
    function: Callable[..., Any]
    inputs: Sequence[tuple[int, ...] | RandomIndices]
    has_gradient: bool = True

    def calls(self, dtype: torch.dtype) -> Iterator[Call]:
        args = [
            torch.randint(each.below, each.shape)
            if isinstance(each, RandomIndices)
            else torch.randn(each).to(dtype).requires_grad_(self.has_gradient)
            for each in self.inputs
        ]
        yield Call(self.operator, self.function, args)


def _batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    return F.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


LARGE_CASES = {
    "add": LargeCase("add", torch.add, [(8, 129, 768), (768,)]),
    "mul": LargeCase("mul", torch.mul, [(8, 129, 768), (8, 129, 1)]),
    "gelu": LargeCase("gelu", F.gelu, [(257, 1024)]),
    "silu": LargeCase("silu", F.silu, [(257, 1024)]),
    "linear": LargeCase("linear", F.linear, [(65, 2048), (256, 2048), (256,)]),
    "matmul": LargeCase("matmul", torch.matmul, [(4, 65, 512), (4, 512, 67)]),
    "conv2d": LargeCase("conv2d", lambda x, w: F.conv2d(x, w, padding=1), [(2, 64, 14, 14), (64, 64, 3, 3)]),
    "conv2d_strided": LargeCase(
        "conv2d", lambda x, w: F.conv2d(x, w, None, 2, 3), [(2, 3, 65, 65), (32, 3, 7, 7)]
    ),
    "conv2d_depthwise": LargeCase(
        "conv2d", lambda x, w: F.conv2d(x, w, padding=1, groups=96), [(2, 96, 28, 28), (96, 1, 3, 3)]
    ),
    "max_pool2d": LargeCase(
        "max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [(2, 32, 56, 56)]
    ),
    "adaptive_avg_pool2d": LargeCase(
        "adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, 1), [(4, 512, 7, 7)]
    ),
    "sum": LargeCase("sum", torch.sum, [(1_000_003,)]),
    "mean": LargeCase("mean", lambda x: x.mean(0), [(4097, 64)]),
    "var": LargeCase("var", lambda x: x.var(1), [(16, 16385)]),
    "cumsum": LargeCase("cumsum", lambda x: x.cumsum(1), [(8, 4099)]),
    "softmax": LargeCase("softmax", lambda x: (4 * x).softmax(-1), [(8, 32003)]),
    "layer_norm": LargeCase(
        "layer_norm", lambda x, w, b: F.layer_norm(x, (768,), w, b), [(257, 768), (768,), (768,)]
    ),
    "rms_norm": LargeCase("rms_norm", lambda x, w: F.rms_norm(x, (4096,), w, 1e-6), [(33, 4096), (4096,)]),
    "batch_norm": LargeCase("batch_norm", _batch_norm, [(16, 16, 28, 28), (16,), (16,)]),
    "group_norm": LargeCase(
        "group_norm", lambda x, w, b: F.group_norm(x, 4, w, b), [(4, 32, 32, 32), (32,), (32,)]
    ),
    "attention": LargeCase(
        "scaled_dot_product_attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(1, 4, 257, 64)] * 3,
    ),
    "cross_entropy": LargeCase("cross_entropy", F.cross_entropy, [(32, 8003), RandomIndices((32,), 8003)]),
    "embedding": LargeCase("embedding", F.embedding, [RandomIndices((8, 512), 50), (50, 64)]),
    "dropout": LargeCase("dropout", lambda x: F.dropout(x, 0.1), [(129, 768)]),
    "topk": LargeCase("topk", lambda x: x.topk(50), [(4, 32003)]),
    "sort": LargeCase("sort", torch.sort, [(2, 32003)]),
    "argmax": LargeCase("argmax", lambda x: x.argmax(-1), [(8, 32003)], has_gradient=False),
}


@dataclass(frozen=True, eq=False)
class SweepOperator:
    """An operator with the dtypes that the CPU supports for it, and a function that makes its samples."""

    name: str
    dtypes: Collection[torch.dtype]
    gradient_dtypes: Collection[torch.dtype]
    make_calls: Callable[[torch.dtype], Iterable[Call]]


@cache
@backend.cpu_side()
def all_operators() -> dict[str, SweepOperator]:
    """Returns every operator that can be swept, by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

    # OpInfo runs random operators under a fixed seed, which would hide that they are random.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing._internal.") and "wrapper_set_seed" in vars(module):
            vars(module)["wrapper_set_seed"] = _unseeded
    floats = (torch.float32, torch.float16, torch.bfloat16)
    operators = [
        SweepOperator(f"large.{name}", floats, floats if case.has_gradient else (), case.calls)
        for name, case in LARGE_CASES.items()
    ]
    # The jiterator entries compile CUDA source, and cannot run on the CPU.
    operators += [_from_opinfo(info) for info in op_db if not info.name.startswith("jiterator")]
    return {operator.name: operator for operator in operators}


def is_corner(call: Call) -> bool:
    """Returns True if the call has an empty tensor, or if its first argument is a 0-d tensor."""
    first = call.args[0]
    is_scalar = isinstance(first, torch.Tensor) and first.ndim == 0
    return is_scalar or any(tensor.numel() == 0 for tensor in call.tensors().values())


@cache
def has_corner_test(operator: SweepOperator) -> bool:
    """Returns True if the operator has both corner and ordinary samples, which then get separate tests.

    It looks at one dtype and one seed, so that every shard and every run collects the same tests.
    """
    if operator.name.startswith("large.") or not operator.dtypes:
        return False
    dtype = torch.float32 if torch.float32 in operator.dtypes else min(operator.dtypes, key=str)
    return {is_corner(call) for call in _seeded_calls(operator, dtype, 0)} == {True, False}


@backend.cpu_side()
def _seeded_calls(operator: SweepOperator, dtype: torch.dtype, seed: int) -> list[Call]:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(operator.make_calls(dtype))


@lru_cache(maxsize=1)
def samples(operator: SweepOperator, dtype: torch.dtype, seed: int) -> list[Call]:
    """Returns the operator's samples: the largest first, then the others in a seeded random order."""
    calls = _seeded_calls(operator, dtype, seed)
    random.Random(seed).shuffle(calls)
    if calls:
        calls.insert(0, calls.pop(max(range(len(calls)), key=lambda index: _size(calls[index]))))
    return calls


def _size(call: Call) -> int:
    first = call.args[0]
    return first.numel() if isinstance(first, torch.Tensor) else 0


def _unseeded(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _from_opinfo(info: Any) -> SweepOperator:
    backward = info.supported_backward_dtypes("cpu") if info.supports_autograd else ()
    inexact = {dtype for dtype in backward if dtype.is_floating_point or dtype.is_complex}
    return SweepOperator(
        info.full_name, info.supported_dtypes("cpu"), inexact, partial(_calls, info, inexact)
    )


def _calls(info: Any, gradient_dtypes: Collection[torch.dtype], dtype: torch.dtype) -> Iterable[Call]:
    # Samples are always made for the CPU, because OpInfo's samples differ between devices. `sample_inputs` is
    # avoided: it sets its own seed, and is slow because it reads the call stack.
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
