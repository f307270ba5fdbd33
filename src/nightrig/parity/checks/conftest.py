"""Applies the selection to the module tests, and provides the `device` fixture."""

from pathlib import Path

import pytest
import torch

from nightrig.parity import fallbacks, settings
from nightrig.parity.calls import Call
from nightrig.parity.checking import check_call
from nightrig.parity.checks.operators import all_operators
from nightrig.parity.checks.sweep import SweepSelection
from nightrig.parity.findings import ParityStatus

_MODULES = Path(__file__).with_name("test_modules.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    selection = SweepSelection()
    ours = [item for item in items if isinstance(item, pytest.Function) and item.path == _MODULES]
    names = {item: f"module.{item.originalname.removeprefix('test_')}" for item in ours}
    if ours and (unmatched := selection.unmatched([*all_operators(), *names.values()])):
        raise pytest.UsageError(f"NIGHTRIG_PARITY_OPS: no operator is called {', '.join(unmatched)}")

    def is_selected(item: pytest.Function) -> bool:
        dtype, check, mode = item.callspec.id.split("-", 2)
        return (
            selection.includes(names[item]) and check in selection.checks and dtype in selection.dtypes(mode)
        )

    unwanted = {item for item in ours if not is_selected(item)}
    items[:] = [item for item in items if item not in unwanted]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    if names := fallbacks.noted():
        terminalreporter.section("CPU fallbacks")
        terminalreporter.line(f"The backend ran all or part of these on the CPU: {', '.join(names)}")


@pytest.fixture(scope="session")
def device() -> str:
    """Returns the device under test, and fails if it cannot do basic arithmetic.

    Unsupported operators are skipped, so without this a device that supports nothing would pass.
    """
    try:
        name = settings.device()
    except settings.SettingError as error:
        problem = str(error)
    else:
        square = torch.ones(2, 2)
        basics = [
            check_call(Call("basic", each, (square, square)), name)
            for each in (torch.add, torch.mul, torch.mm)
        ]
        if any(finding.status in (ParityStatus.PASSED, ParityStatus.WRONG) for finding in basics):
            return name
        problem = f"{name} can neither add nor multiply: {basics[0].message}"
    pytest.fail(problem, pytrace=False)
