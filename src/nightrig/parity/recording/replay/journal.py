"""Each result, appended as it arrives, so that a replay can be killed at any moment and resumed."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, BinaryIO

from nightrig.parity.exits import UsageError
from nightrig.parity.recording.calls import Recording
from nightrig.parity.recording.replay.results import STATUSES, Result, Settings

FORMAT = 1
NAME = "journal.jsonl"


class Journal:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.results: dict[int, Result] = {}

    def add(self, index: int, result: Result) -> None:
        self.append({"call": index, **asdict(result)})
        self.results[index] = result

    def append(self, entry: dict[str, Any]) -> None:
        self.file.write(json.dumps(entry).encode() + b"\n")
        self.file.flush()


@contextmanager
def open_journal(recording: Recording, settings: Settings, *, resume: bool) -> Iterator[Journal]:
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
        *lines, torn = file.read().split(b"\n")
        journal = Journal(file)
        for number, line in enumerate(lines, 1):
            try:
                if number == 1:
                    _check_header(json.loads(line), header, settings)
                else:
                    journal.results.update([_parse(json.loads(line), len(recording.calls))])
            except (ValueError, TypeError, KeyError, AttributeError):
                raise UsageError(f"{path}:{number} is damaged; start again with --out") from None
        file.truncate(file.tell() - len(torn))
        if not lines:
            journal.append(header)
        yield journal


def _check_header(found: dict[str, Any], header: dict[str, Any], settings: Settings) -> None:
    for key, value in header.items():
        if found.get(key) != value:
            raise UsageError(f"the replay in {settings.out} had another {key}; start a new one with --out")


def _parse(entry: dict[str, Any], calls: int) -> tuple[int, Result]:
    if entry["call"] not in range(calls) or entry["status"] not in STATUSES:
        raise ValueError
    details = tuple(tuple(map(str, row)) for row in entry["details"])
    fallbacks = tuple(map(str, entry["fallbacks"]))
    return entry["call"], Result(
        entry["status"], str(entry["message"]), str(entry["chip"]), details, fallbacks
    )
