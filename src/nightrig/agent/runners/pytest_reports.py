"""Folds pytest's reports on one try of a test into one outcome."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from nightrig.agent.runners.channel import Outcome
from nightrig.agent.text import last_line

_TIMEOUT = re.compile(r"Failed: Timeout \(?>")
"""From pytest-timeout's signal method."""


def fold(reports: Sequence[Any], raised: Sequence[str]) -> Outcome:
    """`raised` sums up each exception that the test raised, whatever a mark or a plugin made of it."""
    failures = [report for report in reports if report.outcome in ("failed", "rerun")]
    detail = "\n\n".join(_label(report) + report.longreprtext for report in failures)
    log = _log(reports[-1]) if failures else ""
    timeout = next(filter(_TIMEOUT.match, raised), None)
    if timeout:
        return Outcome("timeout", timeout, detail, log)
    if failures:
        outcome = "failed" if any(report.when == "call" for report in failures) else "error"
        return Outcome(
            outcome, "\n".join(_label(report) + message(report) for report in failures), detail, log
        )
    return _unfailed(reports)


def _unfailed(reports: Sequence[Any]) -> Outcome:
    for report in reports:
        if report.skipped and hasattr(report, "wasxfail"):
            return Outcome("xfailed", str(report.wasxfail))
    own = [report for report in reports if not _label(report)]
    for report in own:
        if report.skipped:
            return Outcome("skipped", message(report))
        if report.when == "call" and report.passed:
            return (
                Outcome("xpassed", str(report.wasxfail)) if hasattr(report, "wasxfail") else Outcome("passed")
            )
    if any(report.when == "call" and report.skipped for report in reports):
        return Outcome("skipped", "its subtests were skipped")
    return Outcome("error", "pytest did not run the test's body")


def message(report: Any) -> str:
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash is not None:
        return str(crash.message)
    errors = re.findall(r"^E +(.*)", report.longreprtext, re.MULTILINE)
    named = [line for line in errors if re.match(r"[\w.]+: ", line)]
    return str((named[-1:] or errors or [last_line(report.longreprtext)])[0])


def _label(report: Any) -> str:
    """Of a subtest; empty for the test's own report."""
    context = getattr(report, "context", None)
    if not hasattr(context, "kwargs"):
        return ""
    assert context is not None
    parts = [context.msg, *(f"{name}={value}" for name, value in context.kwargs.items())]
    return f"[{', '.join(map(str, filter(None, parts))) or 'subtest'}] "


def _log(report: Any) -> str:
    """What pytest caught from `logging`. All other output reaches the supervisor directly."""
    return "".join(f"\n--- {title}\n{text}\n" for title, text in report.sections)
