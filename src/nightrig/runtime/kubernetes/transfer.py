"""The orchestrator's end of the courier: packs the input, and keeps a copy of the output up to date."""

import io
import json
import os
import tarfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from nightrig.errors import InfrastructureError
from nightrig.runtime.kubernetes import courier
from nightrig.runtime.kubernetes.api import Channel, Refused

_SOURCE = Path(courier.__file__).read_bytes()
_LONGEST_HEADER = 1 << 16


def command(python: str, inbox: str, outbox: str) -> list[str]:
    load = f"import sys; exec(sys.stdin.buffer.read({len(_SOURCE)}))"
    return [python, "-I", "-S", "-c", load, inbox, outbox]


def pack(inbox: Path, more: Mapping[str, bytes]) -> bytes:
    """`more` has names that start with in/ or out/."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        archive.add(inbox, "in")
        for name, data in more.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), time.time()
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


class Mirror:
    """Writes what the courier sends. The pod is the suite's, so nothing in it is believed."""

    def __init__(self, outbox: Path) -> None:
        self._outbox = outbox
        self._pending = bytearray()

    def sizes(self) -> dict[str, int]:
        files = {str(path.relative_to(self._outbox)): path for path in self._outbox.rglob("*")}
        return {name: path.stat().st_size for name, path in files.items() if path.is_file()}

    def feed(self, data: bytes) -> Iterator[str]:
        """The word of each message that is now whole."""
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
                raise ValueError("a line without end")
            return None
        match words := json.loads(self._pending[:start]):
            case ["data", str(), int(), int(size)] if 0 <= size <= courier.CHUNK:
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
        if ".." in rest or top not in (courier.FOLDERS if rest else courier.LOGS):
            raise ValueError(f"the path {name!r}")
        return self._outbox / name


class Conversation:
    """One connection to the courier. The next one goes on at the byte where this one broke."""

    def __init__(self, outbox: Path, parcel: Callable[[], bytes] | None, pulse: float) -> None:
        """`parcel` gives the input, and `pulse` is the time between our signs of life."""
        self._mirror, self._parcel, self._pulse = Mirror(outbox), parcel, pulse
        self.established = False

    def open(self, channel: Channel) -> None:
        self._channel, self._heard = channel, time.monotonic()
        self._said = ("here", self._heard)
        self._channel.send(_SOURCE + _line(self._mirror.sizes()))

    def advance(self, ended: bool) -> bool:
        """Takes in what comes within a moment. True once all the output of an ended job is here."""
        data, now = self._channel.receive(), time.monotonic()
        self._heard = now if data else self._heard
        if data is None or now - self._heard > courier.SILENCE_SECONDS:
            raise Refused(f"the connection to the pod broke. {self._channel.complaints}".strip())
        for word in self._mirror.feed(data):
            if word == "done":
                return True
            if word == "input":
                self._deliver()
            else:
                self.established = True
        wanted = "finish" if ended else "here"
        if self.established and (wanted != self._said[0] or now - self._said[1] > self._pulse):
            self._channel.send(_line(wanted))
            self._said = (wanted, now)
        return False

    def _deliver(self) -> None:
        if not self._parcel:
            raise InfrastructureError("nightrig was stopped before the job's pod got its input")
        parcel = self._parcel()
        self._channel.send(_line(len(parcel)) + parcel)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
