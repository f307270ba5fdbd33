"""Judged results as files, and on the terminal. The writers load late, so that progress starts at once."""

import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from nightrig.values.result import JobResult, RunResult

_INDENTED_TESTS = 10_000


def write_reports(run: RunResult, folder: Path) -> None:
    """`run.json` comes last: a folder that has it has the other reports too."""
    from nightrig.report import junit, markdown, page

    located = msgspec.structs.replace(run, location=run.location or str(folder))
    _write(folder / "junit.xml", junit.of_run(run))
    _write(folder / "summary.md", [markdown.summary(located).encode()])
    _write(folder / "report.html", page.render(located))
    _write(folder / "run.json", _json(run))


def write_job_junit(job: JobResult, path: Path) -> None:
    from nightrig.report import junit

    _write(path, junit.of_job(job))


def run_json(run: RunResult) -> bytes:
    return b"".join(_json(run))


def _json(run: RunResult) -> Iterator[bytes]:
    data = msgspec.json.encode(run)
    if sum(len(job.tests) for job in run.jobs) <= _INDENTED_TESTS:
        data = msgspec.json.format(data, indent=1)
    # `--json` prints this, and GitHub's runner obeys "##[" anywhere in a line.
    yield data.replace(b"##[", rb"#\u0023[")
    yield b"\n"


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    """Atomic, and never holds the whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(chunks)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
