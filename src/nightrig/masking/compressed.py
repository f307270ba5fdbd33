"""Masks secrets inside compressed files and archives: gzip, bzip2, xz, zstd, zip and tar."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

import zstandard

if TYPE_CHECKING:
    from nightrig.masking import Mask

MAX_UNPACKED_BYTES = 4 << 30
MAX_DEPTH = 5

_COMPRESSORS: dict[bytes, Callable[[Any, str], Any]] = {
    b"\x1f\x8b\x08": lambda file, mode: gzip.GzipFile("", mode, fileobj=file),
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file, mode: zstandard.open(file, mode, closefd=False),
}
"""The function that opens each format, by the first bytes of a file."""

_UNREADABLE = (
    EOFError,
    OSError,
    RuntimeError,  # An encrypted zip, or one with an unknown compression method.
    ValueError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
)


class _CannotCheck(Exception):
    """An archive is beyond the limits. The message completes the sentence "It ..."."""


class ArchiveMasker:
    """Copies one file without secrets. A file that holds no secret is copied byte for byte."""

    def __init__(self, mask: "Mask") -> None:
        self._mask = mask
        self._unpacked = 0

    def copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        """Writes the masked file, or a short text in its place if it cannot be made safe."""
        try:
            self._copy(source, target, 0)
        except _CannotCheck as error:
            target.seek(0)
            target.truncate()
            target.write(f"nightrig left this file out, because it may hold a secret. It {error}.\n".encode())

    def _copy(self, source: IO[bytes], target: IO[bytes], depth: int) -> None:
        unpacked_before = self._unpacked
        has_secret = self._has_secret(source, depth)
        self._unpacked = unpacked_before
        kind = _kind(source)
        if not has_secret:
            shutil.copyfileobj(source, target)
        elif kind is None:
            is_binary = b"\0" in source.read(8192)
            source.seek(0)
            self._mask.copy(source, target, keep_length=is_binary)
        else:
            try:
                self._repack(kind, source, target, depth)
            except _UNREADABLE as error:
                raise _CannotCheck(f"could not be packed again: {self._mask.text(str(error))}") from None

    def _has_secret(self, file: IO[bytes], depth: int) -> bool:
        kind = _kind(file)
        if self._mask.occurs_in(file):
            return True
        if kind is None:
            return False
        if depth == MAX_DEPTH:
            raise _CannotCheck(f"has archives nested more than {MAX_DEPTH} deep")
        for _, content in self._members(kind, file, strict=False):
            if self._has_secret(content, depth + 1):
                return True
        return False

    def _repack(self, kind: bytes, source: IO[bytes], target: IO[bytes], depth: int) -> None:
        members = self._masked_members(kind, source, depth)
        if kind == b"zip":
            with zipfile.ZipFile(target, "w") as zipped:
                for old, content, size in members:
                    new = zipfile.ZipInfo(self._mask.file_name(old.filename), old.date_time)
                    new.compress_type, new.external_attr = old.compress_type, old.external_attr
                    new.file_size = size
                    with zipped.open(new, "w") as member:
                        shutil.copyfileobj(content, member)
        elif kind == b"tar":
            with tarfile.open(fileobj=target, mode="w") as tarred:
                for info, content, size in members:
                    info.name, info.linkname = map(self._mask.file_name, (info.name, info.linkname))
                    info.size, info.pax_headers = size, {}
                    tarred.addfile(info, content)
        else:
            with _COMPRESSORS[kind](target, "wb") as compressed:
                for _, content, _ in members:
                    shutil.copyfileobj(content, compressed)

    def _masked_members(
        self, kind: bytes, file: IO[bytes], depth: int
    ) -> Iterator[tuple[Any, IO[bytes], int]]:
        """Yields each member's header, its masked content, and the size of that."""
        for header, content in self._members(kind, file, strict=kind not in _COMPRESSORS):
            with tempfile.TemporaryFile() as masked:
                self._copy(content, masked, depth + 1)
                size = masked.tell()
                masked.seek(0)
                yield header, masked, size

    def _members(self, kind: bytes, file: IO[bytes], strict: bool) -> Iterator[tuple[Any, IO[bytes]]]:
        """Yields each member's header and content.

        Unless `strict`, a damaged file gives what can be read of it, since a crash often cuts a file short.
        """
        tolerated = () if strict else _UNREADABLE
        for header, open_member in _list_members(kind, file, tolerated):
            with tempfile.TemporaryFile() as content:
                for chunk in _read(open_member, tolerated):
                    self._unpacked += len(chunk)
                    if self._unpacked > MAX_UNPACKED_BYTES:
                        raise _CannotCheck(f"unpacks to more than {MAX_UNPACKED_BYTES >> 30} GiB")
                    content.write(chunk)
                yield header, content


def _kind(file: IO[bytes]) -> bytes | None:
    """Returns `zip`, `tar`, a key of `_COMPRESSORS`, or None for any other file. Rewinds the file."""
    file.seek(0)
    head = file.read(262)
    file.seek(0)
    if head.startswith(b"PK\3\4"):
        return b"zip"
    if head[257:] == b"ustar":
        return b"tar"
    return next(filter(head.startswith, _COMPRESSORS), None)


def _list_members(
    kind: bytes, file: IO[bytes], tolerated: tuple[type[Exception], ...]
) -> Iterator[tuple[Any, Callable[[], Any]]]:
    """Yields each member's header, and a function that opens its content."""
    file.seek(0)
    with contextlib.suppress(*tolerated):
        if kind == b"zip":
            with zipfile.ZipFile(file) as zipped:
                for entry in zipped.infolist():
                    yield entry, functools.partial(zipped.open, entry)
        elif kind == b"tar":
            with tarfile.open(fileobj=file, mode="r:") as tarred:
                for info in tarred:
                    yield info, functools.partial(tarred.extractfile, info) if info.isfile() else io.BytesIO
        else:
            yield None, functools.partial(_COMPRESSORS[kind], file, "rb")


def _read(open_member: Callable[[], Any], tolerated: tuple[type[Exception], ...]) -> Iterator[bytes]:
    # `read1` hands over the bytes before a damaged place; `read` would drop them with its error.
    with contextlib.suppress(*tolerated), open_member() as member:
        while chunk := member.read1(1 << 20):
            yield chunk
