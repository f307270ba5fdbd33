"""Builds the commands that reports offer beside a failure, quoted for a shell."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from nightrig.values.events import Crash
from nightrig.values.result import CHECK_PREFIX, JobResult, RunResult

_LONGEST_ID = 8192


def located(run: RunResult, folder: Path) -> RunResult:
    """Returns the run with the location that commands name: its place in the store, or else its folder."""
    return replace(run, location=run.location or str(folder))


def repro(run: RunResult, job: JobResult, test: str = "") -> str:
    """Returns the command that runs the job or test again, or nothing for a job without a lock."""
    if not job.reproducible:
        return ""
    command = f"nightrig repro {_location(run)} {quote(job.id)}"
    return f"{command} {test_option(test)}".rstrip()


def test_option(test: str) -> str:
    """Returns `--test ID`, or nothing for a set-up check or an id that no command line can hold."""
    if not test or test.startswith(CHECK_PREFIX) or "\0" in test or len(test) > _LONGEST_ID:
        return ""
    separator = "=" if test.startswith("-") else " "
    return f"--test{separator}{quote(test)}"


def debug(run: RunResult, job: JobResult, crash: Crash) -> str:
    """Returns the command that opens the crash's core, or nothing if no core was kept."""
    if not crash.core:
        return ""
    command = f"nightrig debug {_location(run)} {quote(crash.name)}"
    other_names = {other.name for each in run.jobs if each is not job for other in each.crashes}
    return f"{command} --job {quote(job.id)}" if crash.name in other_names else command


def _location(run: RunResult) -> str:
    location = run.location or "."
    return quote(f"./{location}" if location.startswith("-") else location)


def quote(word: str) -> str:
    """Quotes a word for a shell, as one printable line that `text.plain` does not change."""
    if word.isprintable():
        return shlex.quote(word).replace("##[", "#''#[")
    return "$'" + "".join(map(_escaped, word)) + "'"


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "'\\#!":
        return character
    return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))
