"""Compares random results by their distributions.

Each run is one observation, since the elements of a run may depend on each other, as in channel dropout.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from nightrig.parity.findings import Comparison
from nightrig.parity.rule import ROUNDINGS, dtype_name, is_inexact, rounding_unit
from nightrig.parity.runs import Tensors

_ROUNDS = ((8, 3.0), (64, 6.0))
"""Runs a side, and standard errors allowed. The second round, on new draws, confirms a doubt of the first."""
_QUANTILES = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
_MOST_ELEMENTS = 1 << 17


def compare_draws(on_device: Callable[[], Tensors], on_cpu: Callable[[], Tensors]) -> list[Comparison]:
    for runs, limit in _ROUNDS:
        actual, cpu = ([_thinned(draw()) for _ in range(runs)] for draw in (on_device, on_cpu))
        comparisons = [
            _compare(
                Comparison(name, dtype_name(first.dtype), tuple(first.shape)),
                torch.stack([each[name] for each in actual]),
                torch.stack([each[name] for each in cpu]),
                limit,
            )
            for name, first in on_cpu().items()
        ]
        if not any(each.problem for each in comparisons):
            break
    return comparisons


def _thinned(tensors: Tensors) -> Tensors:
    """Flat, real and of bounded size. An odd step does not fall in with power-of-two tiles."""
    real = {name: torch.view_as_real(each) if each.is_complex() else each for name, each in tensors.items()}
    return {
        name: each.flatten()[:: each.numel() // _MOST_ELEMENTS | 1].clone() for name, each in real.items()
    }


def _compare(right: Comparison, actual: Tensor, cpu: Tensor, limit: float) -> Comparison:
    if not cpu.numel():
        return right
    rounding = ROUNDINGS * rounding_unit(cpu.dtype) if is_inexact(cpu) else 0.0
    actual, cpu = actual.double(), cpu.double()
    if cpu.isfinite().all() and (broken := int(actual.isnan().any(1).sum())):
        problem = f"NaN in {broken} of {len(actual)} random draws, and in none on the CPU"
        return replace(right, problem=problem, ratio=torch.inf)
    ordered = cpu[:8].flatten().nan_to_num().sort().values
    marks = [float(ordered[int(share * len(ordered))]) for share in _QUANTILES]
    blur = rounding * max(abs(marks[0]), abs(marks[-1])) / ROUNDINGS
    worst, problem = 0.0, ""
    for mark in dict.fromkeys(marks):
        # A value that both sides give often may be rounded differently: the CPU's side gets the doubt.
        margin = rounding * abs(mark) + blur
        for word, ours, theirs in (
            ("below", actual < mark - margin, cpu < mark),
            ("up to", actual <= mark + margin, cpu <= mark),
        ):
            shares, cpu_shares = ours.double().mean(1), theirs.double().mean(1)
            excess = float(shares.mean() - cpu_shares.mean()) * (1 if word == "below" else -1)
            variance = max(float(shares.var() + cpu_shares.var()), 0.1 / cpu.shape[1])
            ratio = excess / (limit * (variance / len(cpu)) ** 0.5)
            if ratio > worst:
                worst = ratio
                problem = (
                    f"over {len(cpu)} random draws, {shares.mean():.2%} of the values are {word} "
                    f"{mark:.6g}, and {cpu_shares.mean():.2%} on the CPU"
                )
    return replace(right, problem=problem if worst > 1 else "", ratio=worst)
