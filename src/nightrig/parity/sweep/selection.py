"""Which checks the NIGHTRIG_PARITY_* variables select."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch

from nightrig.parity import modes, settings
from nightrig.parity.rule import dtype_name
from nightrig.parity.sweep.operators import Operator, all_operators

CHECKS = ("forward", "backward", "noncontiguous", "differences")
_USUAL_DTYPES = ("float32", "float16", "bfloat16", "int64", "int32", "bool")
_OTHER_DTYPES = ("float64", "complex64", "complex128", "int16", "int8", "uint8")
_COMPILED_DTYPES = ("float32",)
_DIFFERENCED_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass(frozen=True)
class Cell:
    """One test, and one cell of a support table."""

    operator: Operator
    dtype: torch.dtype
    check: str
    mode: str

    def __str__(self) -> str:
        return f"{self.operator.name}-{dtype_name(self.dtype)}-{self.check}-{self.mode}"


class Selection:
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
        return [pattern for pattern in self.patterns if not any(fnmatchcase(name, pattern) for name in names)]

    def cells(self) -> Iterator[Cell]:
        """Those of one operator and dtype come together, since they share samples."""
        names = dict.fromkeys(name for mode in self.modes for name in self.dtypes(mode))
        for operator in all_operators().values():
            if self.includes(operator.name):
                for name in names:
                    yield from self._cells_of(operator, getattr(torch, name))

    def _cells_of(self, operator: Operator, dtype: torch.dtype) -> Iterator[Cell]:
        applies = {
            "backward": dtype in operator.gradient_dtypes,
            "differences": dtype in operator.gradient_dtypes and dtype in _DIFFERENCED_DTYPES,
        }
        for check in self.checks:
            for mode in self.modes:
                if applies.get(check, dtype in operator.dtypes) and dtype_name(dtype) in self.dtypes(mode):
                    yield Cell(operator, dtype, check, mode)
