"""Provides what all values share: immutability, documented fields and a versioned JSON form."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Annotated, TypeVar

import msgspec

from nightrig.errors import ConfigError

T = TypeVar("T")

FORMAT = 1
"""The version of every stored format: locks, plans, events, results, history and baselines."""

Say = Callable[[str], None]
"""Tells the user which long step has begun."""

Seconds = Annotated[float, msgspec.Meta(gt=0, extra={"unit": "seconds"})]
"""Written as `90`, `5s`, `5m` or `2h`."""

Bytes = Annotated[int, msgspec.Meta(ge=0, extra={"unit": "bytes"})]
"""Written as `1048576`, `512m` or `2g`."""


class Value(msgspec.Struct, frozen=True):
    pass


def doc(description: str) -> msgspec.Meta:
    """Describes a field of a YAML file, for its JSON Schema."""
    return msgspec.Meta(description=description)


def digest(value: object) -> str:
    """Returns a content hash that does not depend on the order of a mapping's keys."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Opens a file that replaces `path` atomically, so a reader never sees a half-written file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def encode(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n"


class _Versioned(msgspec.Struct):
    format: int


def decode(data: bytes, kind: type[T], origin: object) -> T:
    """Reads a stored value. `origin` names the file in error messages."""
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if version > FORMAT:
            raise ConfigError(f"{origin} has format {version}, and this nightrig reads {FORMAT}: upgrade it")
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ConfigError(f"{origin} is damaged, or was not written by nightrig: {error}") from None
