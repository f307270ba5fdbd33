"""Removes secrets from a job's output before it is shown or stored."""

import base64
import hashlib
import io
import itertools
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, TypeVar
from urllib.parse import quote

import msgspec

from nightrig.values.events import Event, event_line, parse_events

T = TypeVar("T")

PIECE = 8
"""Any run of this many bytes of a secret is masked. A shorter secret is masked only where it is whole."""

_CHUNK = 1 << 16
_SPACE = b" \t\n\r\x0b\x0c"
_IS_VISIBLE = bytes(byte not in _SPACE for byte in range(256))
_LONGEST_GAP = 4096
"""A piece may be missed if more white space than this lies inside it."""

_UNMASKED_KEYS = ("event", "outcome", "purpose", "attempt", "digest", "matched", "reason", "stopped")
"""The verdict depends on these values of an event. They are nightrig's own words, or come from the lock."""
_ID_KEYS = ("id", "test", "tests", "unmatched", "running")
_FILE_KEYS = ("crash", "core")


class Mask:
    """Replaces secrets, and pieces of them, with `***`.

    Pieces matter because pytest shortens long values, and logs are cut. White space is ignored in the search,
    so a secret is also found where a line was wrapped or indented.
    """

    def __init__(self, secrets: Mapping[str, str] | None = None) -> None:
        """`secrets` maps the name of each variable to its value."""
        secrets = secrets or {}
        forms = {form.translate(None, _SPACE) for secret in secrets.values() for form in _forms(secret)}
        self._short_secrets = [form for form in forms if 0 < len(form) < PIECE]
        self._pieces_by_word: dict[int, set[bytes]] = defaultdict(set)
        for piece in itertools.chain.from_iterable(map(_pieces, forms)):
            for offset in range(4):
                self._pieces_by_word[_words(piece[offset:])[0]].add(piece)
        self._known_words = frozenset(self._pieces_by_word)
        self._labels = _labels(secrets)

    def __bool__(self) -> bool:
        return bool(self._short_secrets or self._known_words)

    def text(self, text: str) -> str:
        """Returns the text without secrets."""
        data = text.encode(errors="replace")
        if not self._pieces_in(data):
            return text
        masked = io.BytesIO()
        self.copy(io.BytesIO(data), masked)
        return masked.getvalue().decode(errors="ignore")

    def test_id(self, test: str) -> str:
        """Returns the id with each whole token replaced by its name, as in `test_login[***HF_TOKEN***]`.

        Nothing else in an id is masked. So different tests keep different ids, an id stays the same when a
        token is renewed, and `unmask_ids` can restore it.
        """
        for token, label in self._labels.items():
            test = test.replace(token, label)
        return test

    def unmask_ids(self, value: T) -> T:
        """Returns a copy of a stored value, such as a `Selection`, with test ids as the runner knows them."""
        if not self._labels:
            return value
        data = msgspec.json.encode(value)
        for token, label in self._labels.items():
            data = data.replace(label.encode(), msgspec.json.encode(token)[1:-1])
        return msgspec.json.decode(data, type=type(value))

    def file_name(self, path: str) -> str:
        """Returns a relative path without secrets. A changed name gets a short hash, to keep it unique."""
        names = []
        for name in path.split("/"):
            masked = self.text(name)
            if masked != name:
                masked = f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}-{masked}"
            names.append(masked)
        return "/".join(names)

    def event(self, event: Event) -> Event:
        """Returns the event without secrets. Its outcome and its `expect` matches stay as they are."""
        if not self:
            return event
        fields = msgspec.to_builtins(event)
        for key, value in fields.items():
            if key in _ID_KEYS:
                fields[key] = _map_strings(self.test_id, value)
            elif key == "parameters":
                fields[key] = {self.test_id(test): digest for test, digest in value.items()}
            elif key in _FILE_KEYS or (key == "name" and fields["event"] == "crash"):
                fields[key] = self.file_name(value)
            elif key not in (*_UNMASKED_KEYS, "name"):
                fields[key] = _map_strings(self.text, value)
        return next(parse_events([msgspec.json.encode(fields) + b"\n"]))

    def copy_events(self, source: IO[bytes], target: IO[bytes]) -> None:
        """Copies the lines of an event file. An unfinished last line is dropped, since more will follow."""
        for line in source:
            if not line.endswith(b"\n"):
                continue
            # JSON's escapes could hide a secret from the search, so such a line is always decoded.
            if self and (b"\\" in line or self._pieces_in(line)):
                target.writelines(event_line(self.event(event)) for event in parse_events([line]))
            else:
                target.write(line)

    def copy_file(self, source: IO[bytes], target: IO[bytes]) -> None:
        """Copies a file without secrets. It also looks inside compressed files and archives."""
        from nightrig.masking.compressed import ArchiveMasker

        if self:
            ArchiveMasker(self).copy(source, target)
        else:
            shutil.copyfileobj(source, target)

    def copy(self, source: IO[bytes], target: IO[bytes], keep_length: bool = False) -> None:
        """Copies a stream without secrets, in bounded memory.

        With `keep_length`, each masked byte becomes one `*`, so that offsets in a binary file stay valid.
        """
        ended_in_secret = False
        for data, is_secret in self._split(source):
            if not is_secret:
                target.write(data)
            elif keep_length:
                target.write(b"*" * len(data))
            else:
                masked = re.sub(rb"\S+", b"***", data)
                target.write(masked.removeprefix(b"***") if ended_in_secret else masked)
            ended_in_secret = is_secret and not data[-1:].isspace()

    def occurs_in(self, source: IO[bytes]) -> bool:
        """Returns True if the stream holds a secret, or a piece of one."""
        return any(is_secret for _, is_secret in self._split(source))

    def _split(self, source: IO[bytes]) -> Iterator[tuple[bytes, bool]]:
        """Yields the stream in parts that are not empty, each with True if it belongs to a secret."""
        data, marks, at_end = b"", bytearray(), False
        while not at_end:
            chunk = source.read(_CHUNK)
            at_end = not chunk
            data += chunk
            marks += bytes(len(chunk))
            self._mark(data, marks)
            # The last bytes wait for the next chunk, since a piece may begin in them.
            cut = len(data) if at_end else _start_of_tail(data)
            start = 0
            while start < cut:
                end = marks.find(1 - marks[start], start, cut)
                end = cut if end < 0 else end
                yield data[start:end], bool(marks[start])
                start = end
            data, marks = data[cut:], marks[cut:]

    def _mark(self, data: bytes, marks: bytearray) -> None:
        """Sets `marks` to 1 at each byte of `data` that belongs to a secret."""
        pieces = self._pieces_in(data)
        if not pieces:
            return
        visible = data.translate(None, _SPACE)
        found = bytearray(len(visible))
        for piece in pieces:
            start = -1
            while (start := visible.find(piece, start + 1)) >= 0:
                found[start : start + len(piece)] = b"\1" * len(piece)
        offsets = list(itertools.compress(range(len(data)), data.translate(_IS_VISIBLE)))
        for run in re.finditer(b"\1+", found):
            start, end = offsets[run.start()], offsets[run.end() - 1] + 1
            marks[start:end] = b"\1" * (end - start)

    def _pieces_in(self, data: bytes) -> list[bytes]:
        """Returns the pieces and short secrets that occur in `data`, with white space ignored.

        A piece always covers one aligned 4-byte word of the text. So one pass over those words rules out
        nearly all pieces, however long the secrets are.
        """
        if not self:
            return []
        visible = data.translate(None, _SPACE)
        candidates = set(self._short_secrets)
        for word in self._known_words.intersection(_words(visible)):
            candidates |= self._pieces_by_word[word]
        return [piece for piece in candidates if piece in visible]


def _forms(secret: str) -> set[bytes]:
    """Returns the secret as it is, and as Python, JSON, a URL and base64 write it."""
    raw = os.fsencode(secret)
    escaped = (repr(secret)[1:-1], ascii(secret)[1:-1], repr(raw)[2:-1], json.dumps(secret)[1:-1])
    forms = {raw, quote(raw, safe="").encode(), *(text.encode() for text in escaped)}
    if len(raw) >= PIECE:
        # base64 works on groups of three bytes, and the secret can start anywhere in a group.
        forms |= {base64.b64encode(raw[shift:]) for shift in range(3)}
    return forms


def _pieces(form: bytes) -> Iterator[bytes]:
    """Yields each run of PIECE bytes, except a repeated symbol, such as the dashes around a PEM key."""
    for start in range(len(form) - PIECE + 1):
        piece = form[start : start + PIECE]
        if piece.strip(b"-=_*#.") or not form.strip(b"-=_*#."):
            yield piece


def _labels(secrets: Mapping[str, str]) -> dict[str, str]:
    """Returns the label that replaces each token in a test id, longest token first.

    A secret that could be an ordinary word, such as `postgres`, gets none: the tests that happen to have it
    in their names must keep their ids.
    """
    labels: dict[str, str] = {}
    for name, secret in sorted(secrets.items()):
        if len(secret) >= 16 or (len(secret) >= PIECE and re.search(r"\d", secret)):
            # pytest escapes a parameter in this way.
            labels.setdefault(secret.encode("unicode_escape").decode(), f"***{name}***")
            if secret.isprintable():
                labels.setdefault(secret, f"***{name}.raw***")
    return dict(sorted(labels.items(), key=lambda pair: -len(pair[0])))


def _words(data: bytes) -> memoryview:
    """Returns the data as 4-byte integers, without the bytes that are left over."""
    return memoryview(data)[: len(data) // 4 * 4].cast("I")


def _start_of_tail(data: bytes) -> int:
    """Returns the offset of the last bytes, which are too few to hold a whole piece."""
    start, limit = len(data), max(0, len(data) - _LONGEST_GAP)
    is_visible = data[limit:].translate(_IS_VISIBLE)
    for _ in range(PIECE - 1):
        start = limit + max(0, is_visible.rfind(1, 0, start - limit))
    return start


def _map_strings(change: Callable[[str], str], data: Any) -> Any:
    """Applies `change` to each string in JSON data. The keys of a mapping stay as they are."""
    if isinstance(data, dict):
        return {key: _map_strings(change, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_map_strings(change, item) for item in data]
    return change(data) if isinstance(data, str) else data
