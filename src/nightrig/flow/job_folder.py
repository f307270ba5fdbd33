"""Manages `jobs/<job id>/`, where attempts write their output and finished ones join the job's files.

An attempt stays in `attempts/<name>/` until it is sealed. Sealing masks its events and its log, appends them
to `events.jsonl` and `output.log`, and moves its crashes and artifacts up. It first notes the lengths of
those two files, so that it can be interrupted and done again.
"""

import contextlib
import itertools
import os
import stat
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from nightrig.concurrency import try_flock
from nightrig.masking import Mask
from nightrig.paths import make_accessible, remove_tree
from nightrig.store.base import file_mode
from nightrig.values.base import Value, digest, encode, replacing, write_atomically
from nightrig.values.events import Begin, Event, Exit, event_line, parse_events
from nightrig.values.lock import Lock

ORPHAN_SECONDS = 10
"""How long an agent whose orchestrator died may take to stop."""

MAX_NAME_BYTES = 255
MAX_PATH_BYTES = 500
"""An S3 key has at most 1,024 bytes, and needs the rest for the prefix, the run and the job."""


class _Seal(Value, frozen=True):
    """`seal.json`: the lengths of the job's files before an attempt is appended, and how it ended."""

    events: int
    log: int
    exit: Exit


class JobFolder:
    """Writes the files of one job. Its shards may use it from several threads."""

    def __init__(self, path: Path, mask: Mask | None = None) -> None:
        self.path = path
        self.events_file = path / "events.jsonl"
        self.log_file = path / "output.log"
        self.mask = mask or Mask()
        self._attempts = path / "attempts"
        self._sealing = threading.RLock()

    def write_lock(self, lock: Lock) -> None:
        write_atomically(self.path / "lock.json", encode(lock))

    def events(self, offset: int = 0) -> Iterator[Event]:
        """Yields the events of the sealed attempts, from this byte of the file on."""
        with untrusted(self.events_file) as file:
            if file:
                file.seek(offset)
                yield from parse_events(file)

    def sealed_events(self, offset: int = 0) -> list[Event]:
        """Returns the same events. It is safe to call while another shard is being sealed."""
        with self._sealing:
            return list(self.events(offset))

    def events_size(self) -> int:
        return self.events_file.stat().st_size if self.events_file.exists() else 0

    def core_bytes(self) -> int:
        return sum(core.stat().st_size for core in self.path.glob("crashes/*/*.zst"))

    def begin(self, begin: Begin) -> Path:
        """Records the start of an attempt, and returns the folder for its output."""
        folder = self._attempts / begin.attempt
        with self._sealing:  # Sealing another shard removes `attempts/` if it is empty.
            (folder / "out").mkdir(parents=True, exist_ok=True)
        folder.chmod(0o700)  # The output is not masked yet.
        write_atomically(folder / "begin.json", event_line(self.mask.event(begin)))
        return folder / "out"

    def abandoned(self) -> dict[str, Path]:
        """Returns the output folder of each attempt that was running when its orchestrator was killed."""
        folders = (file.parent for file in self._attempts.glob("*/begin.json"))
        return {folder.name: folder / "out" for folder in folders if not (folder / "seal.json").exists()}

    def record(self, begin: Begin, event: Event, log: str = "") -> None:
        """Records an attempt that never reached a runtime, such as a failed build."""
        out = self.begin(begin)
        (out / "events.jsonl").write_bytes(event_line(event))
        (out / "output.log").write_text(log, "utf-8", "backslashreplace")
        self.seal(begin.attempt, Exit(time.time()))

    def recover(self, patience: float = ORPHAN_SECONDS) -> None:
        """Seals the attempts that a killed orchestrator left, after waiting for their agents to stop."""
        with self._sealing:
            self._finish_seals()
            for name, outbox in self.abandoned().items():
                events = outbox / "events.jsonl"
                _wait_for_writer(events, patience)
                last_written = events if events.exists() else outbox.with_name("begin.json")
                self.seal(name, Exit(last_written.lstat().st_mtime))
            remove_tree(self._attempts)

    def seal(self, name: str, exit: Exit) -> None:
        """Adds an attempt to the job's files, unless that was already done."""
        folder = self._attempts / name
        with self._sealing:
            if not (folder / "begin.json").exists():
                return
            self._finish_seals()
            if folder.exists():
                with self.events_file.open("ab") as events, self.log_file.open("ab") as log:
                    write_atomically(folder / "seal.json", encode(_Seal(events.tell(), log.tell(), exit)))
                self._finish_seals()

    def _finish_seals(self) -> None:
        for file in self._attempts.glob("*/seal.json"):
            folder = file.parent
            if (folder / "begin.json").exists():
                make_accessible(folder / "out")
                self._append(folder, msgspec.json.decode(file.read_bytes(), type=_Seal))
                for name in ("crashes", "artifacts"):
                    self._move(folder / "out" / name, self.path / name, folder.name)
                (folder / "begin.json").unlink()
            remove_tree(folder)
            with contextlib.suppress(OSError):
                self._attempts.rmdir()

    def _append(self, folder: Path, seal: _Seal) -> None:
        with self.events_file.open("ab") as target, untrusted(folder / "out" / "events.jsonl") as source:
            target.truncate(seal.events)
            target.write((folder / "begin.json").read_bytes())
            if source:
                self.mask.copy_events(source, target)
            target.write(event_line(self.mask.event(seal.exit)))
        with self.log_file.open("ab") as target, untrusted(folder / "out" / "output.log") as source:
            target.truncate(seal.log)
            if seal.log:
                target.write(f"\n===== attempt {folder.name} =====\n".encode())
            if source:
                self.mask.copy(source, target)

    def _move(self, source: Path, target: Path, attempt: str) -> None:
        """Moves an attempt's plain files up into the job's folder. Links and special files stay behind."""
        if source.is_symlink():
            return
        for path in [Path(top, name) for top, _, names in os.walk(source) for name in names]:
            with untrusted(path) as file:
                if file is None:
                    continue
                name = self.mask.file_name(os.fsencode(path.relative_to(source)).decode(errors="replace"))
                destination = free_path(target, _shortened(name), f"attempt-{attempt}")
                if source.name == "crashes" and path.suffix == ".zst":
                    # A core is too large to copy, and masking would break it.
                    os.fchmod(file.fileno(), file_mode(path.name))
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    path.replace(destination)
                else:
                    with replacing(destination) as copy:
                        self.mask.copy_file(file, copy)
                    path.unlink()


def free_path(folder: Path, name: str, subfolder: str) -> Path:
    """Returns `folder/name`, or the same name under `subfolder` if another attempt's file is in the way."""
    others = itertools.chain([subfolder], (f"{subfolder}-{number}" for number in itertools.count(2)))
    path = Path(name)
    while (folder / path).exists() or any((folder / parent).is_file() for parent in path.parents[:-1]):
        path = Path(next(others), name)
    return folder / path


def _shortened(name: str) -> str:
    """Returns a relative path that disks and stores accept. A long one keeps its end, after a hash."""
    data = name.encode()
    if len(data) <= MAX_PATH_BYTES and all(len(part) <= MAX_NAME_BYTES for part in data.split(b"/")):
        return name
    end = data.rpartition(b"/")[2][-100:].decode(errors="ignore")
    return f"long-names/{digest(name)[:12]}-{end}"


@contextlib.contextmanager
def untrusted(path: Path) -> Iterator[IO[bytes] | None]:
    """Opens a file that a job wrote. Yields None if it is missing, unreadable, a link or a special file."""
    with contextlib.ExitStack() as opened:
        file = None
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            opened.callback(os.close, descriptor)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                file = opened.enter_context(open(descriptor, "rb", closefd=False))
        yield file


def _wait_for_writer(events: Path, patience: float) -> None:
    """Waits for the agent to end. It holds a lock on its event file for as long as it runs."""
    deadline = time.monotonic() + patience
    with untrusted(events) as file:
        while file and time.monotonic() < deadline and not try_flock(file.fileno(), shared=True):
            time.sleep(0.05)
