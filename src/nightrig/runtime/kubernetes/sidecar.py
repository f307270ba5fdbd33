"""Runs in the pod, on the job's Python. It receives the input, and sends the output as that grows.

One `exec` stream carries both, because a ConfigMap cannot hold a large input, and a pod's log loses lines
when it is rotated.

The orchestrator sends this file's text first, so both ends have the same version. Lines of JSON follow:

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
"""After this long without a message, either end treats the connection as broken."""

_TICK_SECONDS = 0.2
_IDLE_SECONDS = 10


class OutputSender:
    def __init__(self, outbox: Path, sent_sizes: dict[str, int]) -> None:
        self._outbox = outbox
        self._sent_sizes = sent_sizes
        self._last_sent = time.monotonic()

    def send(self, *words: object, data: bytes = b"") -> None:
        sys.stdout.buffer.write(json.dumps(words).encode() + b"\n" + data)
        sys.stdout.buffer.flush()
        self._last_sent = time.monotonic()

    def follow(self, finish: threading.Event) -> None:
        """Sends output until `finish` is set. A crash's files go before its event, in case of eviction."""
        while not finish.wait(_TICK_SECONDS):
            self._send_folder("crashes")
            self._send_logs()
            if time.monotonic() - self._last_sent > _IDLE_SECONDS:
                self.send("idle")
        for name in FOLDERS:
            _make_readable(self._outbox / name)
            self._send_folder(name)
        self._send_logs()
        self.send("done")

    def _send_logs(self) -> None:
        for name in LOGS:
            self._send_file(name)

    def _send_folder(self, name: str) -> None:
        present = set(self._files_in(name))
        for path in [
            path for path in self._sent_sizes if path.startswith(f"{name}/") and path not in present
        ]:
            del self._sent_sizes[path]
            self.send("gone", path)
        for path in sorted(present):
            self._send_file(path)

    def _files_in(self, name: str) -> Iterator[str]:
        if not (self._outbox / name).is_symlink():
            for folder, _, files in os.walk(self._outbox / name):
                # A file named .partial is a core that is still being compressed.
                finished = (file for file in files if file != ".partial")
                yield from (os.path.relpath(os.path.join(folder, file), self._outbox) for file in finished)

    def _send_file(self, path: str) -> None:
        """Sends the new part of a plain file, or all of it if it has shrunk."""
        try:
            status = os.lstat(self._outbox / path)
            if not stat.S_ISREG(status.st_mode) or status.st_size == self._sent_sizes.get(path):
                return
            descriptor = os.open(self._outbox / path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return
        start = self._sent_sizes.get(path, 0) if self._sent_sizes.get(path, 0) < status.st_size else 0
        with open(descriptor, "rb") as file:
            file.seek(start)
            while True:
                data = file.read(min(CHUNK, status.st_size - start))
                self.send("data", path, start, len(data), data=data)
                start = self._sent_sizes[path] = start + len(data)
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


def _write_line(pipe: Path) -> None:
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
                os.utime(target, (member.mtime, member.mtime))  # This keeps the bytecode valid.
    (inbox / "started").touch()
    _write_line(inbox / "lifeline")


def _listen(contact: Path, finish: threading.Event) -> None:
    try:
        for line in sys.stdin.buffer:
            signal.alarm(SILENCE_SECONDS)
            _write_line(contact)
            if json.loads(line) == "finish":
                finish.set()
    finally:
        os._exit(1)


def main(inbox: Path, outbox: Path) -> None:
    signal.alarm(SILENCE_SECONDS)
    while not (inbox / "lifeline").exists():
        time.sleep(_TICK_SECONDS)
    sender = OutputSender(outbox, json.loads(sys.stdin.buffer.readline()))
    if not (inbox / "started").exists():
        sender.send("input")
        _take_input(inbox, outbox)
    _write_line(inbox / "contact")
    finish = threading.Event()
    threading.Thread(target=_listen, args=(inbox / "contact", finish), daemon=True).start()
    sender.send("idle")
    sender.follow(finish)
    signal.pause()  # Closing first could reset the connection before the last bytes have arrived.


if __name__ == "__main__":
    main(Path(sys.argv[-2]), Path(sys.argv[-1]))
