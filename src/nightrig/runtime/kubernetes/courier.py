"""Runs in the pod, on the job's Python: takes the input in, and sends the output out as it grows.

The orchestrator sends this file's text first, so both ends are always of one version. Then, as lines of JSON:

    in    {path: size}                  what it already has of the output
    out   ["input"]                     only if the job has not started; answered by a size and a .tar.gz
    out   ["data", path, offset, size]  and that many bytes; the file ends with them
    out   ["gone", path]
    out   ["idle"]
    in    "here" or "finish"            a sign of life; or that the job has ended
    out   ["done"]
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import stat
import sys
import tarfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

LOGS = ("events.jsonl", "output.log", "launch.log")
FOLDERS = ("crashes", "artifacts")
CHUNK = 1 << 18
SILENCE_SECONDS = 120
"""After this, either end takes the connection for dead."""

_TICK_SECONDS = 0.2
_IDLE_SECONDS = 10


class Sender:
    def __init__(self, outbox: Path, have: dict[str, int]) -> None:
        self._outbox = outbox
        self._have = have
        self._spoke = time.monotonic()

    def say(self, *words: object, data: bytes = b"") -> None:
        sys.stdout.buffer.write(json.dumps(words).encode() + b"\n" + data)
        sys.stdout.buffer.flush()
        self._spoke = time.monotonic()

    def follow(self, finish: threading.Event) -> None:
        """A crash's files go before its event, so that an eviction leaves no event without its evidence."""
        while not finish.wait(_TICK_SECONDS):
            self._folder("crashes")
            self._logs()
            if time.monotonic() - self._spoke > _IDLE_SECONDS:
                self.say("idle")
        for name in FOLDERS:
            _make_readable(self._outbox / name)
            self._folder(name)
        self._logs()
        self.say("done")

    def _logs(self) -> None:
        for name in LOGS:
            self._file(name)

    def _folder(self, name: str) -> None:
        present = set(self._within(name))
        for path in [path for path in self._have if path.startswith(f"{name}/") and path not in present]:
            del self._have[path]
            self.say("gone", path)
        for path in sorted(present):
            self._file(path)

    def _within(self, name: str) -> Iterator[str]:
        if not (self._outbox / name).is_symlink():
            for folder, _, files in os.walk(self._outbox / name):
                whole = (file for file in files if file != ".partial")  # A core that is being compressed.
                yield from (os.path.relpath(os.path.join(folder, file), self._outbox) for file in whole)

    def _file(self, path: str) -> None:
        """A plain file is taken to grow only at its end, unless it has shrunk."""
        try:
            status = os.lstat(self._outbox / path)
            if not stat.S_ISREG(status.st_mode) or status.st_size == self._have.get(path):
                return
            descriptor = os.open(self._outbox / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return
        start = self._have.get(path, 0) if self._have.get(path, 0) < status.st_size else 0
        with open(descriptor, "rb") as file:
            file.seek(start)
            while True:
                data = file.read(min(CHUNK, status.st_size - start))
                self.say("data", path, start, len(data), data=data)
                start = self._have[path] = start + len(data)
                if not data or start == status.st_size:
                    return


def _make_readable(top: Path) -> None:
    """Gives back the permissions that a test took from its files. An image's user may not be root."""
    pending = [top]
    while pending:
        path = pending.pop()
        with contextlib.suppress(OSError):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode | stat.S_IRWXU)
                pending += path.iterdir() if path.is_dir() else []


def _signal(pipe: Path) -> None:
    with contextlib.suppress(BlockingIOError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:
        file.write(b"\n")


def _take_input(inbox: Path, outbox: Path) -> None:
    data = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        for member in archive:
            top, _, rest = member.name.partition("/")
            target = (inbox if top == "in" else outbox) / rest
            target.parent.mkdir(parents=True, exist_ok=True)
            if source := archive.extractfile(member):
                target.write_bytes(source.read())
                os.utime(
                    target, (member.mtime, member.mtime)
                )  # Bytecode is valid for one time of its source.
    (inbox / "started").touch()
    _signal(inbox / "lifeline")


def _listen(contact: Path, finish: threading.Event) -> None:
    try:
        for line in sys.stdin.buffer:
            signal.alarm(SILENCE_SECONDS)
            _signal(contact)
            if json.loads(line) == "finish":
                finish.set()
    finally:
        os._exit(1)


def main(inbox: Path, outbox: Path) -> None:
    signal.alarm(SILENCE_SECONDS)
    while not (inbox / "lifeline").exists():
        time.sleep(_TICK_SECONDS)
    sender = Sender(outbox, json.loads(sys.stdin.buffer.readline()))
    if not (inbox / "started").exists():
        sender.say("input")
        _take_input(inbox, outbox)
    _signal(inbox / "contact")
    finish = threading.Event()
    threading.Thread(target=_listen, args=(inbox / "contact", finish), daemon=True).start()
    sender.say("idle")
    sender.follow(finish)
    signal.pause()  # Hanging up first could reset the connection while the last bytes are on their way.


if __name__ == "__main__":
    main(Path(sys.argv[-2]), Path(sys.argv[-1]))
