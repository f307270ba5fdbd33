"""Every selected operator, dtype, check and mode, as one test each."""

import sys

import pytest
import torch

from nightrig.parity import backend, settings
from nightrig.parity.failures import Checked
from nightrig.parity.findings import Status
from nightrig.parity.sweep.cells import run_cell
from nightrig.parity.sweep.selection import Cell, Selection
from nightrig.parity.sweep.support import SupportTables

_SELECTION = Selection()
_TABLES = SupportTables(_SELECTION)
_CELLS = list(_SELECTION.cells())
_UNSUPPORTED_FAILS = "fail" in settings.words("NIGHTRIG_PARITY_UNSUPPORTED", ("skip", "fail"))

__test__ = bool(_CELLS)


@pytest.mark.parametrize("cell", _CELLS, ids=str)
def test_operator(cell: Cell, device: str, capfd: pytest.CaptureFixture[str]) -> None:
    _TABLES.set(cell, "crashed")  # stands if this process does not get to replace it
    results = []
    for checked in run_cell(cell, device):
        results.append(checked)
        if checked.finding.failed:
            break
    said = capfd.readouterr().err  # torch_npu tells of a fallback here, not in a Python warning
    sys.stderr.write(said)
    fallbacks = {*backend.fallbacks_in(said), *(text for each in results for text in each.finding.fallbacks)}
    if fallbacks:
        _TABLES.note_fallbacks(cell, sorted(fallbacks))
    if not results:
        _TABLES.set(cell, Status.INCOMPARABLE.value)
        pytest.skip("not comparable: OpInfo has no sample")
    worst = max(results, key=lambda each: each.finding.status.concern)
    _TABLES.set(cell, _summary(worst, results) + " (CPU fallback)" * bool(fallbacks))
    if worst.finding.failed or (worst.finding.status is Status.UNSUPPORTED and _is_required(cell)):
        pytest.fail(worst.explain(str(cell)), pytrace=False)
    if worst.finding.status is not Status.PASSED:
        pytest.skip(f"{_summary(worst, results)}: {worst.finding.message}")


def _summary(worst: Checked, results: list[Checked]) -> str:
    statuses = {each.finding.status for each in results}
    partly = worst.finding.status is Status.UNSUPPORTED and Status.PASSED in statuses
    return "partly unsupported" if partly else worst.finding.status.value


def _is_required(cell: Cell) -> bool:
    """No model runs without the large cases in float32."""
    return _UNSUPPORTED_FAILS or (cell.operator.name.startswith("large.") and cell.dtype == torch.float32)
