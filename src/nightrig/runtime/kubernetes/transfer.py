"""Talks to a pod's sidecar: it sends the input, and keeps a copy of the output up to date."""

import io
import json
import os
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from nightrig.errors import InfrastructureError
from nightrig.runtime.kubernetes import sidecar
from nightrig.runtime.kubernetes.api import ApiError, ExecStream

_SOURCE = Path(sidecar.__file__).read_bytes()
_LONGEST_HEADER = 1 << 16


def command(python: str, inbox: str, outbox: str) -> list[str]:
    """Returns the command that reads the sidecar's program from standard input, and runs it."""
    load = f"import sys; exec(sys.stdin.buffer.read({len(_SOURCE)}))"
    return [python, "-I", "-S", "-c", load, inbox, outbox]


def pack(inbox: Path, files: Mapping[str, bytes]) -> bytes:
    """Returns a .tar.gz of `inbox` and of `files`, whose names start with in/ or out/."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        archive.add(inbox, "in")
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), time.time()
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


class OutputCopy:
    """Writes the files that the sidecar sends. It checks each message, since tests can change the pod."""

    def __init__(self, outbox: Path) -> None:
        self._outbox = outbox
        self._pending = bytearray()

    def sizes(self) -> dict[str, int]:
        files = {str(path.relative_to(self._outbox)): path for path in self._outbox.rglob("*")}
        return {name: path.stat().st_size for name, path in files.items() if path.is_file()}

    def feed(self, data: bytes) -> Iterator[str]:
        """Applies each message that `data` completes, and yields its kind."""
        self._pending += data
        try:
            while message := self._next():
                yield self._apply(*message)
        except (ValueError, TypeError) as error:
            raise InfrastructureError(f"the pod sent something that is not its output: {error}") from None

    def _next(self) -> tuple[Any, bytes] | None:
        start = self._pending.find(b"\n", 0, _LONGEST_HEADER) + 1
        if not start:
            if len(self._pending) >= _LONGEST_HEADER:
                raise ValueError("a line that is too long")
            return None
        match words := json.loads(self._pending[:start]):
            case ["data", str(), int(), int(size)] if 0 <= size <= sidecar.CHUNK:
                end = start + size
            case ["gone", str()] | ["input" | "idle" | "done"]:
                end = start
            case _:
                raise ValueError(repr(words)[:100])
        if len(self._pending) < end:
            return None
        data = bytes(self._pending[start:end])
        del self._pending[:end]
        return words, data

    def _apply(self, words: Any, data: bytes) -> str:
        if words[0] == "gone":
            self._path(words[1]).unlink(missing_ok=True)
        elif words[0] == "data":
            path, offset = self._path(words[1]), words[2]
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                if not 0 <= offset <= file.tell():
                    raise ValueError(f"a gap in {words[1]!r}")
                os.ftruncate(file.fileno(), offset)
                file.write(data)
        return str(words[0])

    def _path(self, name: str) -> Path:
        top, *rest = PurePosixPath(name).parts
        if ".." in rest or top not in (sidecar.FOLDERS if rest else sidecar.LOGS):
            raise ValueError(f"the path {name!r}")
        return self._outbox / name


class SidecarConnection:
    """One connection to the sidecar. If it breaks, the next one continues at the same byte."""

    def __init__(self, outbox: Path, pack_input: Callable[[], bytes] | None, heartbeat: float) -> None:
        self._copy, self._pack_input, self._heartbeat = OutputCopy(outbox), pack_input, heartbeat
        self.established = False

    def open(self, stream: ExecStream) -> None:
        self._stream, self._last_received = stream, time.monotonic()
        self._last_sent = ("here", self._last_received)
        self._stream.send(_SOURCE + _line(self._copy.sizes()))

    def advance(self, ended: bool) -> bool:
        """Receives what arrives within a moment. Returns True once all output of an ended job is here."""
        data, now = self._stream.receive(), time.monotonic()
        self._last_received = now if data else self._last_received
        if data is None or now - self._last_received > sidecar.SILENCE_SECONDS:
            raise ApiError(f"the connection to the pod broke. {self._stream.errors}".strip())
        for word in self._copy.feed(data):
            if word == "done":
                return True
            if word == "input":
                self._send_input()
            else:
                self.established = True
        wanted = "finish" if ended else "here"
        if self.established and (wanted != self._last_sent[0] or now - self._last_sent[1] > self._heartbeat):
            self._stream.send(_line(wanted))
            self._last_sent = (wanted, now)
        return False

    def _send_input(self) -> None:
        if not self._pack_input:
            raise InfrastructureError("nightrig was stopped before the job's pod got its input")
        pack_input = self._pack_input()
        self._stream.send(_line(len(pack_input)) + pack_input)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
