"""A replay's settings and results, and the journal that saves each result so that a replay can resume."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from nightrig.parity.exits import UsageError
from nightrig.parity.findings import ParityStatus
from nightrig.parity.recording.recorded_calls import Recording

PASSED = ParityStatus.PASSED.value
INCOMPARABLE = ParityStatus.INCOMPARABLE.value
CRASHED = "crashed"
TIMEOUT = "timeout"
SKIPPED = "skipped"
NOT_RUN = "not run"
FAILURES = (
    ParityStatus.WRONG.value,
    ParityStatus.ERROR.value,
    ParityStatus.UNSUPPORTED.value,
    CRASHED,
    TIMEOUT,
)
STATUSES = (PASSED, *FAILURES, INCOMPARABLE, SKIPPED, NOT_RUN)


@dataclass(frozen=True)
class ReplaySettings:
    device: str
    out: Path
    timeout: float = 600.0
    tolerance: tuple[float, float] | None = None
    """The rtol and atol that replace the comparison rule."""
    mixed: bool = False
    """The recording's `mixed`: whether arguments that were on the CPU stay there."""


@dataclass(frozen=True)
class ReplayResult:
    status: str
    message: str = ""
    chip: str = ""
    details: tuple[tuple[str, ...], ...] = ()
    """One row of details.csv for each compared tensor."""
    fallbacks: tuple[str, ...] = ()


FORMAT = 1
NAME = "journal.jsonl"


class ReplayJournal:
    """The results so far, by the call's index. Each new one is written to the file at once."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.results: dict[int, ReplayResult] = {}

    def add(self, index: int, result: ReplayResult) -> None:
        self.append({"call": index, **asdict(result)})
        self.results[index] = result

    def append(self, entry: dict[str, Any]) -> None:
        self.file.write(json.dumps(entry).encode() + b"\n")
        self.file.flush()


@contextmanager
def open_journal(recording: Recording, settings: ReplaySettings, *, resume: bool) -> Iterator[ReplayJournal]:
    """Opens and locks the journal. With `resume`, it loads the results of the same earlier replay."""
    path = settings.out / NAME
    if resume and not path.is_file():
        raise UsageError(f"{settings.out} holds no replay to resume; start one with --out")
    if not resume and settings.out.exists() and (settings.out.is_file() or any(settings.out.iterdir())):
        raise UsageError(
            f"{settings.out} is not an empty folder; choose another, or continue it with --resume"
        )
    header = {
        "format": FORMAT,
        "recording": recording.digest,
        "device": settings.device,
        "tolerance": settings.tolerance and list(settings.tolerance),
    }
    settings.out.mkdir(parents=True, exist_ok=True)
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another replay is still writing to {settings.out}") from None
        file.seek(0)
        *lines, incomplete = file.read().split(b"\n")
        journal = ReplayJournal(file)
        for number, line in enumerate(lines, 1):
            try:
                if number == 1:
                    _check_header(json.loads(line), header, settings)
                else:
                    journal.results.update([_parse(json.loads(line), len(recording.calls))])
            except (ValueError, TypeError, KeyError, AttributeError):
                raise UsageError(f"{path}:{number} is damaged; start again with --out") from None
        file.truncate(file.tell() - len(incomplete))
        if not lines:
            journal.append(header)
        yield journal


def _check_header(found: dict[str, Any], header: dict[str, Any], settings: ReplaySettings) -> None:
    for key, value in header.items():
        if found.get(key) != value:
            raise UsageError(f"the replay in {settings.out} had another {key}; start a new one with --out")


def _parse(entry: dict[str, Any], calls: int) -> tuple[int, ReplayResult]:
    if entry["call"] not in range(calls) or entry["status"] not in STATUSES:
        raise ValueError
    details = tuple(tuple(map(str, row)) for row in entry["details"])
    fallbacks = tuple(map(str, entry["fallbacks"]))
    return entry["call"], ReplayResult(
        entry["status"], str(entry["message"]), str(entry["chip"]), details, fallbacks
    )
