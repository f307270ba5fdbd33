"""The commands that reports offer beside a failure, quoted for a shell."""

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
    """Empty for a job with no lock. A check, or an id that no command line can carry, reruns the job."""
    if not job.reproducible:
        return ""
    command = f"nightrig repro {_location(run)} {quote(job.id)}"
    return f"{command} {test_option(test)}".rstrip()


def test_option(test: str) -> str:
    if not test or test.startswith(CHECK_PREFIX) or "\0" in test or len(test) > _LONGEST_ID:
        return ""
    return f"--test{'=' if test.startswith('-') else ' '}{quote(test)}"


def debug(run: RunResult, job: JobResult, crash: Crash) -> str:
    """Empty where no core was kept."""
    if not crash.core:
        return ""
    shared = any(other.name == crash.name for each in run.jobs if each is not job for other in each.crashes)
    return f"nightrig debug {_location(run)} {quote(crash.name)}" + (
        f" --job {quote(job.id)}" if shared else ""
    )


def _location(run: RunResult) -> str:
    location = run.location or "."
    return quote(f"./{location}" if location.startswith("-") else location)


def quote(word: str) -> str:
    """One printable line that `text.plain` leaves as it is."""
    if word.isprintable():
        return shlex.quote(word).replace("##[", "#''#[")
    return "$'" + "".join(map(_escaped, word)) + "'"


def _escaped(character: str) -> str:
    if character.isprintable() and character not in "'\\#!":
        return character
    return "".join(f"\\{byte:03o}" for byte in character.encode(errors="surrogateescape"))
