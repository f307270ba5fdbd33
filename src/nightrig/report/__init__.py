"""Judged results as files, and on the terminal. The writers load late, so that progress starts at once."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from nightrig.values.base import encode, replacing
from nightrig.values.result import JobResult, RunResult

_INDENTED_TESTS = 10_000
_SLICE = 10_000


def write_reports(run: RunResult, folder: Path) -> None:
    """`run.json` comes last: a folder that has it has the other reports too."""
    from nightrig.report import findings, junit, markdown, page

    located = msgspec.structs.replace(run, location=run.location or str(folder))
    jobs = findings.views(run)
    _write(folder / "junit.xml", junit.of_run(run))
    _write(folder / "summary.md", [markdown.summary(located, jobs).encode()])
    _write(folder / "report.html", page.render(located, jobs))
    _write(folder / "run.json", _json(run))


def write_job_junit(job: JobResult, path: Path) -> None:
    from nightrig.report import junit

    _write(path, junit.of_job(job))


def run_json(run: RunResult) -> bytes:
    return b"".join(_json(run))


def _json(run: RunResult) -> Iterator[bytes]:
    small = sum(len(job.tests) for job in run.jobs) <= _INDENTED_TESTS
    for chunk in [encode(run)] if small else _compact(run):
        # `--json` prints this, and GitHub's runner obeys "##[" anywhere in a line.
        yield chunk.replace(b"##[", rb"#\u0023[")


def _compact(run: RunResult) -> Iterator[bytes]:
    yield _up_to(run, "jobs")
    for number, job in enumerate(run.jobs):
        yield b"," * bool(number) + _up_to(job, "tests")
        for start in range(0, len(job.tests), _SLICE):
            yield b"," * bool(start) + msgspec.json.encode(job.tests[start : start + _SLICE])[1:-1]
        yield b"]}"
    yield b"]}\n"


def _up_to(value: msgspec.Struct, field: str) -> bytes:
    """The value's JSON with `field` last, and its list left open."""
    fields = msgspec.structs.asdict(value)
    del fields[field]
    return msgspec.json.encode({**fields, field: []}).removesuffix(b"]}")


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    with replacing(path) as file:
        file.writelines(chunks)
