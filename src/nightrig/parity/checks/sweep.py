"""The operator sweep: selects its tests, runs the samples of each, and keeps the support tables."""

import os
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate, islice
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nightrig.parity import backend, crashes, modes, settings
from nightrig.parity.calls import Call
from nightrig.parity.checking import check_call
from nightrig.parity.checks.operators import SweepOperator, all_operators, has_corner_test, is_corner, samples
from nightrig.parity.exits import say
from nightrig.parity.finite_differences import check_gradients
from nightrig.parity.reproducer import CheckedCall, describe_call
from nightrig.parity.rule import dtype_name, is_inexact
from nightrig.parity.settings import write_table

CHECKS = ("forward", "backward", "noncontiguous", "differences")
_USUAL_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "bool")
_OTHER_DTYPES = ("float64", "complex64", "complex128", "int16", "int8", "uint8")
_COMPILED_DTYPES = ("float32",)
_DIFFERENCED_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass(frozen=True)
class SweepCell:
    """One test of the sweep, which fills one cell of a support table."""

    operator: SweepOperator
    dtype: torch.dtype
    check: str
    mode: str
    corner: bool = False
    """Whether it checks the 0-d and empty samples. Their failures must not hide those of ordinary samples."""

    def __str__(self) -> str:
        """Returns what pytest puts between the id's brackets. A corner test's id ends in `[corner]`."""
        name = f"{self.operator.name}-{dtype_name(self.dtype)}-{self.check}-{self.mode}"
        return f"{name}][corner" if self.corner else name

    @property
    def label(self) -> str:
        """The test's name in file names and messages."""
        return str(self).replace("][", "-")


class SweepSelection:
    """The operators, dtypes, checks and modes that the NIGHTRIG_PARITY_* variables select."""

    def __init__(self) -> None:
        self.patterns = settings.words("NIGHTRIG_PARITY_OPS")
        self.checks = settings.words("NIGHTRIG_PARITY_CHECKS", CHECKS) or CHECKS
        self.modes = modes.selected()
        self._dtypes = settings.words("NIGHTRIG_PARITY_DTYPES", _USUAL_DTYPES + _OTHER_DTYPES)

    def dtypes(self, mode: str) -> tuple[str, ...]:
        return self._dtypes or (_USUAL_DTYPES if mode == modes.EAGER else _COMPILED_DTYPES)

    def includes(self, name: str) -> bool:
        return not self.patterns or any(fnmatchcase(name, pattern) for pattern in self.patterns)

    def unmatched(self, names: Collection[str]) -> list[str]:
        """Returns the patterns that match none of `names`."""
        return [pattern for pattern in self.patterns if not any(fnmatchcase(name, pattern) for name in names)]

    def cells(self) -> Iterator[SweepCell]:
        """Yields the selected tests, grouped by operator and dtype, because a group shares its samples."""
        names = dict.fromkeys(name for mode in self.modes for name in self.dtypes(mode))
        for operator in all_operators().values():
            if self.includes(operator.name):
                for name in names:
                    yield from self._cells_of(operator, getattr(torch, name))

    def _cells_of(self, operator: SweepOperator, dtype: torch.dtype) -> Iterator[SweepCell]:
        applies = {
            "backward": dtype in operator.gradient_dtypes,
            "differences": dtype in operator.gradient_dtypes and dtype in _DIFFERENCED_DTYPES,
        }
        for check in self.checks:
            for mode in self.modes:
                if applies.get(check, dtype in operator.dtypes) and dtype_name(dtype) in self.dtypes(mode):
                    yield SweepCell(operator, dtype, check, mode)
                    if has_corner_test(operator):
                        yield SweepCell(operator, dtype, check, mode, corner=True)


_SAMPLES = 20
_ELEMENTS_PER_SAMPLE = 10_000
"""An operator with larger samples on average gets fewer, or grid_sampler_3d would take minutes."""
_CORNER_SHARE = 2
"""A corner test takes one sample for this many ordinary ones."""
_COMPILED_SHARE = 10
"""A compiled check takes one sample for this many eager ones, because each is compiled again."""


def calls_of(cell: SweepCell) -> list[Call]:
    """Returns the samples that a test checks."""
    count = settings.number("NIGHTRIG_PARITY_SAMPLES", _SAMPLES)
    if cell.mode != modes.EAGER:
        count = max(1, count // _COMPILED_SHARE)
    calls = samples(cell.operator, cell.dtype, settings.seed(f"{cell.operator.name} {cell.dtype}"))
    if has_corner_test(cell.operator):
        calls = [call for call in calls if is_corner(call) == cell.corner]
    if cell.corner:
        count = max(1, count // _CORNER_SHARE)
    calls = calls[:count]
    totals = accumulate(sum(tensor.numel() for tensor in call.tensors().values()) for call in calls)
    return calls[: max(1, sum(total <= count * _ELEMENTS_PER_SAMPLE for total in totals))]


@backend.cpu_side()
def run_cell(cell: SweepCell, device: str) -> list[CheckedCall]:
    """Checks the test's samples up to the first failure, and returns the results."""
    calls = calls_of(cell)
    # torch formats the call stack for each accelerator that it seeds, which is slow under pytest.
    with mock.patch.object(sys, "tracebacklimit", 0, create=True):
        torch.manual_seed(settings.seed(str(cell)))
    results = []
    test = [cell.operator.name, dtype_name(cell.dtype), cell.check, cell.mode, cell.corner]
    with crashes.crash_note(cell.label) as note:
        for step, (call, backward) in enumerate(_steps(cell, calls)):
            note(call, {"test": test, "step": step, "device": device, "variables": _variables()})
            if cell.check == "differences":
                finding = check_gradients(call, device, mode=cell.mode, formula=False)
            else:
                finding = check_call(call, device, backward=backward, mode=cell.mode)
            results.append(CheckedCall(call, finding, device, backward, cell.mode))
            if finding.failed:
                break
    return results


def _variables() -> dict[str, str]:
    """Returns the variables that decide which samples a test gets."""
    return {name: os.environ.get(name, "") for name in ("NIGHTRIG_SEED", "NIGHTRIG_PARITY_SAMPLES")}


@backend.cpu_side()
def write_crash_scripts() -> None:
    """Makes each sample again that a dead process noted in the artifacts folder, and saves its script."""
    for sample in crashes.noted_samples():
        name, dtype, check, mode, corner = sample["test"]
        os.environ.update(sample["variables"])
        cell = SweepCell(all_operators()[name], getattr(torch, dtype), check, mode, corner)
        call, backward = next(islice(_steps(cell, calls_of(cell)), sample["step"], None))
        command = crashes.save_script(cell.label, call, sample["device"], backward, mode)
        say(f"{cell.label} crashed or hung in {describe_call(call)}")
        say(f"reproduce: {command}" if command else "no script can be made for this call")


def _steps(cell: SweepCell, calls: list[Call]) -> Iterator[tuple[Call, bool]]:
    """Yields each call to check, with whether its backward pass is checked."""
    for index, call in enumerate(calls):
        if cell.check != "noncontiguous":
            yield call, cell.check != "forward"
            continue
        scattered = _noncontiguous(call, reverse=index % 2 == 1)
        yield scattered, False
        if cell.dtype in cell.operator.gradient_dtypes:
            yield scattered, True


def _noncontiguous(call: Call, reverse: bool) -> Call:
    """Returns the call with the same values, stored with reversed dimensions or with an offset and gaps."""

    def scatter(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor
        if reverse and sum(size > 1 for size in tensor.shape) > 1:
            order = list(reversed(range(tensor.ndim)))
            spread = tensor.detach().permute(order).contiguous().permute(order)
        else:
            # A kernel that reads a gap should get a wrong result, but not an index out of range.
            gap = torch.nan if is_inexact(tensor) else 0
            spread = torch.full((*tensor.shape, 2), gap, dtype=tensor.dtype)[..., 1].copy_(tensor.detach())
        return spread.detach().requires_grad_(tensor.requires_grad)

    def inside(value: Any) -> Any:
        return value if isinstance(value, torch.Size) else tree_map_only(Tensor, scatter, value)

    return replace(
        call, args=[*map(inside, call.args)], kwargs={key: inside(each) for key, each in call.kwargs.items()}
    )


_ROWS_PER_FILE = 100


class SupportTables:
    """Writes which operators and dtypes the device supports, in one table for each check and mode.

    A cell belongs to one test, so the report can merge the files of shards and restarts. A file is written
    twice for every test, so each holds only a few rows.
    """

    def __init__(self, selection: SweepSelection) -> None:
        self._selection = selection
        self._pages: dict[tuple[str, str], tuple[str, dict[str, list[str]]]] = {}
        """The name and the rows of the file that is being filled, for each check and mode."""

    def set(self, cell: SweepCell, text: str) -> None:
        name = f"{cell.operator.name} (corner)" if cell.corner else cell.operator.name
        dtypes = self._selection.dtypes(cell.mode)
        page, rows = self._pages.get((cell.check, cell.mode), ("", {}))
        if not page or (name not in rows and len(rows) == _ROWS_PER_FILE):
            page, rows = self._pages[cell.check, cell.mode] = f"{time.time_ns()}-{os.getpid()}", {}
        row = rows.setdefault(name, [name] + [""] * len(dtypes))
        row[1 + dtypes.index(dtype_name(cell.dtype))] = text
        write_table(
            f"parity-{cell.check}-{cell.mode.replace(':', '-')}-{page}",
            f"Operator support: {cell.check}, {cell.mode}",
            ["operator", *dtypes],
            rows.values(),
        )
