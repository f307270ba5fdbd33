"""Combines pytest's reports on one try of a test into one outcome."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from typing import Any

import pytest

from nightrig.agent.runners.outcomes import Outcome, error_summary, joined_failures, unittest_step
from nightrig.agent.text import last_line

_TIMEOUT = re.compile(r"Failed: Timeout \(?>")
"""The message of pytest-timeout's signal method."""


class PytestTry:
    """Gathers what happens in one try of a test."""

    def __init__(self) -> None:
        self.reports: list[Any] = []
        self.errors: list[str] = []
        """Each exception that the test raised, whatever a mark or a plugin made of it."""
        self.ran = False
        self._teardown_errors: list[str] = []
        self._shared_teardown = False

    def add_error(self, error: BaseException, when: str) -> None:
        self.errors.append(error_summary(error))
        step = unittest_step(error) or when
        if isinstance(error, pytest.xfail.Exception):
            # Like a skip, `pytest.xfail()` ends a test without trying it.
            self.ran = self.ran and step == "teardown"
        elif step == "setup":
            self.ran = False
        elif step == "teardown":
            self._teardown_errors.append(self.errors[-1])
            self._shared_teardown |= _from_shared_fixture(error)

    def outcome(self) -> Outcome:
        """Returns one outcome for all the reports."""
        failures = [report for report in self.reports if report.outcome in ("failed", "rerun")]
        detail = "\n\n".join(_label(report) + report.longreprtext for report in failures)
        log = _log(self.reports[-1]) if failures else ""
        # A plugin may also fail the teardown without an exception, by changing its report.
        failed_teardowns = [message(report) for report in failures if report.when == "teardown"]
        teardown = "\n".join(self._teardown_errors or failed_teardowns)
        if timeout := next(filter(_TIMEOUT.match, self.errors), None):
            outcome = Outcome("timeout", timeout, detail, log)
        elif failures:
            name = "failed" if any(report.when == "call" for report in failures) else "error"
            outcome = Outcome(
                name, joined_failures([_label(each) + message(each) for each in failures]), detail, log
            )
        elif teardown:  # pytest takes this for the expected failure of a test that is marked xfail.
            outcome = Outcome("error", teardown, self.reports[-1].longreprtext if self.reports else "")
        else:
            outcome = _outcome_without_failure(self.reports)
        return outcome._replace(ran=self.ran, teardown=teardown, shared_teardown=self._shared_teardown)


def _from_shared_fixture(error: BaseException) -> bool:
    """Returns whether the error comes from the teardown of a fixture that is wider than one test."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        fixture = frame.f_locals.get("self") if frame.f_code.co_name == "finish" else None
        if getattr(fixture, "scope", "function") != "function":
            return True
    return "ExceptionGroup" in type(error).__name__ and any(
        map(_from_shared_fixture, getattr(error, "exceptions", ()))
    )


def _outcome_without_failure(reports: Sequence[Any]) -> Outcome:
    for report in reports:
        if report.skipped and hasattr(report, "wasxfail"):
            return Outcome("xfailed", str(report.wasxfail))
    own = [report for report in reports if not _label(report)]
    subtests = [report for report in reports if _label(report)]
    # pytest passes such a test, and unittest skips it. Before pytest 9, a passed subtest may have no report.
    if subtests and all(report.skipped for report in subtests) and pytest.version_tuple >= (9,):
        return Outcome("skipped", "its subtests were skipped")
    for report in own:
        if report.skipped:
            return Outcome("skipped", message(report))
        if report.when == "call" and report.passed:
            if hasattr(report, "wasxfail"):
                return Outcome("xpassed", str(report.wasxfail))
            return Outcome("passed")
    if any(report.when == "call" and report.skipped for report in reports):
        return Outcome("skipped", "its subtests were skipped")
    return Outcome("error", "pytest did not run the test's body")


def message(report: Any) -> str:
    """Returns the reason for a skip, or the exception's own words."""
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        return str(crash.message)
    errors = re.findall(r"^E +(.*)", report.longreprtext, re.MULTILINE)
    named = [line for line in errors if re.match(r"[\w.]+: ", line)]
    if named:
        return str(named[-1])
    return str(errors[0]) if errors else last_line(report.longreprtext)


def _label(report: Any) -> str:
    """Returns the label of a subtest, or nothing for the test's own report."""
    context: Any = getattr(report, "context", None)
    if not hasattr(context, "kwargs"):
        return ""
    parts = [context.msg, *(f"{name}={value}" for name, value in context.kwargs.items())]
    return f"[{', '.join(map(str, filter(None, parts))) or 'subtest'}] "


def _log(report: Any) -> str:
    """Returns what pytest caught from `logging`. All other output reaches the supervisor directly."""
    return "".join(f"\n--- {title}\n{text}\n" for title, text in report.sections)
