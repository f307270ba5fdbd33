"""Takes secrets out of what a job wrote, before it is shown or kept."""

import json
from collections.abc import Iterable
from typing import IO, Any

import msgspec

from nightrig.values.events import Event, event_line, parse_events

_CHUNK = 1 << 20
_OWN_WORDS = ("event", "outcome", "purpose", "attempt", "crash", "core", "digest")
"""Keys of an event whose values are ours: a short secret must not change their meaning."""


class Mask:
    def __init__(self, secrets: Iterable[str]) -> None:
        # Each secret has its own mask, so that two tests named after two secrets stay two tests.
        masks = {
            form: "***" + "*" * number
            for number, secret in enumerate(sorted(set(filter(None, secrets))))
            for form in _forms(secret)
        }
        self._masks = sorted(masks.items(), key=lambda pair: -len(pair[0]))
        self._bytes = [(form.encode(errors="surrogateescape"), mask.encode()) for form, mask in self._masks]

    def __bool__(self) -> bool:
        return bool(self._masks)

    def text(self, text: str) -> str:
        for form, mask in self._masks:
            text = text.replace(form, mask)
        return text

    def event(self, event: Event) -> Event:
        if not self._masks:
            return event
        fields = msgspec.to_builtins(event)
        own = {key: fields[key] for key in _OWN_WORDS if key in fields}
        return next(parse_events([msgspec.json.encode(self._within(fields) | own)]))

    def copy_events(self, source: IO[bytes], target: IO[bytes]) -> None:
        """A torn last line is left behind, since more events will follow in `target`."""
        lines = (line for line in source if line.endswith(b"\n"))
        target.writelines(map(event_line, map(self.event, parse_events(lines))) if self._masks else lines)

    def copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        """In bounded memory, also catching a secret that lies across two reads."""
        held = b""
        while chunk := source.read(_CHUNK):
            data = held + chunk
            cut = self._safe_cut(data)
            target.write(self._masked(data[:cut]))
            held = data[cut:]
        target.write(self._masked(held))

    def _safe_cut(self, data: bytes) -> int:
        cut = max(0, len(data) - max((len(form) for form, _ in self._bytes), default=0))
        while across := [
            start
            for form, _ in self._bytes
            if 0 <= (start := data.find(form, max(0, cut - len(form) + 1), cut + len(form) - 1)) < cut
        ]:
            cut = min(across)
        return cut

    def _masked(self, data: bytes) -> bytes:
        for form, mask in self._bytes:
            data = data.replace(form, mask)
        return data

    def _within(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._within(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            return [self._within(item) for item in data]
        return self.text(data) if isinstance(data, str) else data


def _forms(secret: str) -> set[str]:
    """As it is, as Python and JSON print it, and line by line, since tracebacks indent each line."""
    lines = {line.strip() for line in secret.splitlines() if len(line.strip()) >= 8}
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *lines}
