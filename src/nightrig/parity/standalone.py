"""`parity check`: the parity suite under plain pytest, with nightrig's exit codes."""

import pytest

from nightrig.parity.exits import ExitCode, say

CHECKS = "nightrig.parity.checks"


class Witness:
    """pytest exits 0 when every test is skipped, and 2 both for Ctrl-C and for a collection error."""

    passed = skipped = cancelled = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed |= report.when == "call" and report.passed
        self.skipped |= report.skipped

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.cancelled = excinfo.type is KeyboardInterrupt


def run_checks(arguments: list[str]) -> ExitCode:
    witness = Witness()
    code = pytest.main(["-q", "-p", "no:cacheprovider", "--pyargs", CHECKS, *arguments], plugins=[witness])
    if witness.cancelled:
        return ExitCode.CANCELLED
    if code == pytest.ExitCode.OK and witness.skipped and not witness.passed:
        say("every check was skipped, so nothing is known about the device")
        return ExitCode.INFRASTRUCTURE
    codes: dict[int, ExitCode] = {
        pytest.ExitCode.OK: ExitCode.PASS,
        pytest.ExitCode.TESTS_FAILED: ExitCode.FAILED,
        pytest.ExitCode.INTERNAL_ERROR: ExitCode.INFRASTRUCTURE,
    }
    return codes.get(code, ExitCode.USAGE)
