"""Makes one test for each selected operator, dtype, check and mode."""

import sys

import pytest
import torch

from nightrig.agent import contract
from nightrig.parity import settings
from nightrig.parity.checks.sweep import SupportTables, SweepCell, SweepSelection, run_cell
from nightrig.parity.fallbacks import note_fallbacks
from nightrig.parity.findings import ParityStatus
from nightrig.parity.reproducer import CheckedCall

_SELECTION = SweepSelection()
_TABLES = SupportTables(_SELECTION)
_CELLS = list(_SELECTION.cells())
_UNSUPPORTED_FAILS = "fail" in settings.words("NIGHTRIG_PARITY_UNSUPPORTED", ("skip", "fail"))

__test__ = bool(_CELLS)


@pytest.mark.parametrize("cell", _CELLS, ids=str)
def test_operator(cell: SweepCell, device: str, capfd: pytest.CaptureFixture[str]) -> None:
    _TABLES.set(cell, "crashed")  # This stays in the table if the process dies during the test.
    results = run_cell(cell, device)
    messages = capfd.readouterr().err  # torch_npu reports a fallback here, not as a Python warning.
    sys.stderr.write(messages)
    fallbacks = {
        *contract.current().fallbacks_in(messages),
        *(text for each in results for text in each.finding.fallbacks),
    }
    note_fallbacks(cell.operator.name, fallbacks)
    if not results:
        _TABLES.set(cell, ParityStatus.INCOMPARABLE.value)
        pytest.skip("not comparable: OpInfo has no sample")
    worst = max(results, key=lambda each: each.finding.status.severity)
    summary = _summary(worst, results)
    _TABLES.set(cell, f"{summary} (CPU fallback)" if fallbacks else summary)
    if worst.finding.failed or (worst.finding.status is ParityStatus.UNSUPPORTED and _is_required(cell)):
        pytest.fail(worst.explain(cell.label), pytrace=False)
    if worst.finding.status is not ParityStatus.PASSED:
        pytest.skip(f"{summary}: {worst.finding.message}")


def _summary(worst: CheckedCall, results: list[CheckedCall]) -> str:
    statuses = {each.finding.status for each in results}
    partly = worst.finding.status is ParityStatus.UNSUPPORTED and ParityStatus.PASSED in statuses
    return "partly unsupported" if partly else worst.finding.status.value


def _is_required(cell: SweepCell) -> bool:
    """Returns True if an unsupported call fails this test. Every model needs the large float32 cases."""
    return _UNSUPPORTED_FAILS or (cell.operator.name.startswith("large.") and cell.dtype == torch.float32)
