"""Calls of the sizes that models make. OpInfo's median sample has 15 elements, too few to fill a tile.

Several sizes are odd on purpose, to leave a kernel a partial last tile.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from nightrig.parity.calls import Call


@dataclass(frozen=True)
class Indices:
    shape: tuple[int, ...]
    below: int


@dataclass(frozen=True)
class Case:
    operator: str
    function: Callable[..., Any]
    inputs: Sequence[tuple[int, ...] | Indices]
    has_gradient: bool = True

    def calls(self, dtype: torch.dtype) -> Iterator[Call]:
        args = [
            torch.randint(each.below, each.shape)
            if isinstance(each, Indices)
            else torch.randn(each).to(dtype).requires_grad_(self.has_gradient)
            for each in self.inputs
        ]
        yield Call(self.operator, self.function, args)


def _batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> Any:
    mean, variance = torch.zeros_like(weight), torch.ones_like(weight)
    return F.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


CASES = {
    "add": Case("add", torch.add, [(8, 129, 768), (768,)]),
    "mul": Case("mul", torch.mul, [(8, 129, 768), (8, 129, 1)]),
    "gelu": Case("gelu", F.gelu, [(257, 1024)]),
    "silu": Case("silu", F.silu, [(257, 1024)]),
    "linear": Case("linear", F.linear, [(65, 2048), (256, 2048), (256,)]),
    "matmul": Case("matmul", torch.matmul, [(4, 65, 512), (4, 512, 67)]),
    "conv2d": Case("conv2d", lambda x, w: F.conv2d(x, w, padding=1), [(2, 64, 14, 14), (64, 64, 3, 3)]),
    "conv2d_strided": Case(
        "conv2d", lambda x, w: F.conv2d(x, w, None, 2, 3), [(2, 3, 65, 65), (32, 3, 7, 7)]
    ),
    "conv2d_depthwise": Case(
        "conv2d", lambda x, w: F.conv2d(x, w, padding=1, groups=96), [(2, 96, 28, 28), (96, 1, 3, 3)]
    ),
    "max_pool2d": Case(
        "max_pool2d", lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [(2, 32, 56, 56)]
    ),
    "adaptive_avg_pool2d": Case(
        "adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, 1), [(4, 512, 7, 7)]
    ),
    "sum": Case("sum", torch.sum, [(1_000_003,)]),
    "mean": Case("mean", lambda x: x.mean(0), [(4097, 64)]),
    "var": Case("var", lambda x: x.var(1), [(16, 16385)]),
    "cumsum": Case("cumsum", lambda x: x.cumsum(1), [(8, 4099)]),
    "softmax": Case("softmax", lambda x: (4 * x).softmax(-1), [(8, 32003)]),
    "layer_norm": Case(
        "layer_norm", lambda x, w, b: F.layer_norm(x, (768,), w, b), [(257, 768), (768,), (768,)]
    ),
    "rms_norm": Case("rms_norm", lambda x, w: F.rms_norm(x, (4096,), w, 1e-6), [(33, 4096), (4096,)]),
    "batch_norm": Case("batch_norm", _batch_norm, [(16, 16, 28, 28), (16,), (16,)]),
    "group_norm": Case(
        "group_norm", lambda x, w, b: F.group_norm(x, 4, w, b), [(4, 32, 32, 32), (32,), (32,)]
    ),
    "attention": Case(
        "scaled_dot_product_attention",
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(1, 4, 257, 64)] * 3,
    ),
    "cross_entropy": Case("cross_entropy", F.cross_entropy, [(32, 8003), Indices((32,), 8003)]),
    "embedding": Case("embedding", F.embedding, [Indices((8, 512), 50), (50, 64)]),
    "dropout": Case("dropout", lambda x: F.dropout(x, 0.1), [(129, 768)]),
    "topk": Case("topk", lambda x: x.topk(50), [(4, 32003)]),
    "sort": Case("sort", torch.sort, [(2, 32003)]),
    "argmax": Case("argmax", lambda x: x.argmax(-1), [(8, 32003)], has_gradient=False),
}
