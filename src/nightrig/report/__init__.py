"""Writes judged results as report files, and shows them on the terminal."""

import importlib
from collections.abc import Iterable
from pathlib import Path

from nightrig.values.base import replacing
from nightrig.values.result import JobResult, RunResult

REPORT_FILES = {
    "junit.xml": "junit",
    "summary.md": "markdown",
    "issues.md": "issue_text",
    "report.html": "page",
    "run.json": "json_output",
}
"""Maps each report of a run to the module of this package whose `render(run, folder)` yields its bytes.

They are written and uploaded in this order, so a folder that has `run.json` has the other reports too. The
modules are imported late, so that a run shows progress at once.
"""


def write_reports(run: RunResult, folder: Path) -> None:
    """Writes every report of the run into its folder."""
    for name, module in REPORT_FILES.items():
        _write(folder / name, importlib.import_module(f"nightrig.report.{module}").render(run, folder))


def write_job_junit(job: JobResult, path: Path) -> None:
    """Writes the JUnit file of one job."""
    from nightrig.report import junit

    _write(path, junit.of_job(job))


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    with replacing(path) as file:
        file.writelines(chunks)
