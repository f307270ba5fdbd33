"""Packs, checks and unpacks archives. Equal files pack to equal bytes; none unpacks outside its folder."""

import gzip
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from nightrig.errors import ConfigError

MAX_PACKED_BYTES = 256 << 20
MAX_UNPACKED_BYTES = 8 << 30
MAX_FILES = 500_000
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, NotImplementedError)


def inside(name: str) -> str:
    """Returns a path within a source in its normal form, and refuses one that leaves the source."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ConfigError(f"{name[:200]!r} leaves the source: write a path inside it, without `..`")
    return str(path)


def covers(entry: str, name: str) -> bool:
    """Returns whether `name` is the file or folder `entry`, or lies under it."""
    return entry in (".", name) or name.startswith(f"{entry}/")


def select(names: Iterable[str], only: Sequence[str]) -> list[str]:
    """Returns the names that `only` covers. An entry that covers none is an error."""
    names = list(names)
    chosen: dict[str, None] = {}
    for entry in map(inside, only or ["."]):
        covered = [name for name in names if covers(entry, name)]
        if only and not covered:
            raise ConfigError(f"`source.only` names {entry}, which the source does not have")
        chosen.update(dict.fromkeys(covered))
    return list(chosen)


def pack(folder: Path, found: Mapping[str, os.stat_result], archive: Path) -> None:
    """Writes the files in `found` to a .tar.gz. Links are stored as links, and never followed."""
    size = sum(status.st_size for status in found.values())
    if size > MAX_PACKED_BYTES or len(found) > MAX_FILES:
        largest = max(found, key=lambda name: found[name].st_size)
        raise ConfigError(
            f"{folder} holds {size >> 20} MiB in {len(found)} files (the largest is {largest}). "
            f"The limits are {MAX_PACKED_BYTES >> 20} MiB and {MAX_FILES} files: "
            "narrow it with `source.only` or a .gitignore"
        )
    with (
        archive.open("wb") as raw,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as tar,
    ):
        for name, status in found.items():
            member = tarfile.TarInfo(f"source/{name}")
            member.mtime = 946684800  # The year 2000: a wheel cannot hold files dated before 1980.
            member.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(folder / name)
                tar.addfile(member)
            elif stat.S_ISREG(status.st_mode):
                member.size = status.st_size
                with (folder / name).open("rb") as file:
                    tar.addfile(member, file)


def unpack(archive: Path, destination: Path) -> None:
    """Unpacks a tar or zip file without its one top folder. Links are made last, so none is followed."""
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        extract = _unzip if is_zip else _untar
        extract(archive, destination)
    except (*_DAMAGE, KeyError, FileExistsError) as error:
        raise ConfigError(f"the source archive {archive.name} is damaged: {error}") from None


def _places(sizes: dict[str, int]) -> dict[str, str]:
    """Returns the path in the destination of each member to unpack."""
    if sum(sizes.values()) > MAX_UNPACKED_BYTES or len(sizes) > MAX_FILES:
        raise ConfigError(f"a source archive may hold {MAX_UNPACKED_BYTES >> 30} GiB in {MAX_FILES} files")
    parts = {name: PurePosixPath(inside(name)).parts for name in sizes}
    wrapped = len({p[:1] for p in parts.values()}) == 1 and all(len(p) > 1 for p in parts.values())
    start = 1 if wrapped else 0
    return {name: "/".join(p[start:]) for name, p in parts.items() if ".git" not in p}


def _write(path: Path, chunks: Iterable[bytes], mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(chunks)
    path.chmod(0o755 if mode & stat.S_IXUSR else 0o644)


def _untar(archive: Path, destination: Path) -> None:
    with tarfile.open(archive) as tar:
        members = {m.name: m for m in tar if m.isfile() or m.issym() or m.islnk()}
        places = _places({name: member.size for name, member in members.items()})
        for name, place in places.items():
            if not members[name].issym() and (file := tar.extractfile(members[name])):
                _write(destination / place, file, members[name].mode)
        links = {destination / places[name]: members[name] for name in places if members[name].issym()}
        for path in links:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, member in links.items():
            path.symlink_to(member.linkname)


def _unzip(archive: Path, destination: Path) -> None:
    with zipfile.ZipFile(archive) as zipped:
        sizes = {member.filename: member.file_size for member in zipped.infolist() if not member.is_dir()}
        for name, place in _places(sizes).items():
            with zipped.open(name) as file:
                _write(destination / place, file, zipped.getinfo(name).external_attr >> 16)


def damage(path: Path, *, thorough: bool = True) -> str:
    """Returns why the file is not a whole wheel or source archive, or "" if it is one.

    Unless `thorough` is set, this only checks that the file is an archive at all.
    """
    is_wheel = path.name.endswith(".whl")
    is_zip = is_wheel or path.name.endswith(".zip")
    try:
        if not (zipfile.is_zipfile(path) if is_zip else tarfile.is_tarfile(path)):
            return "it is not an archive, or it is cut short"
        if thorough and is_zip:
            with zipfile.ZipFile(path) as zipped:
                if member := zipped.testzip():
                    return f"the checksum of {member} is wrong"
                if is_wheel and not any(n.endswith(".dist-info/METADATA") for n in zipped.namelist()):
                    return "it has no METADATA file"
        elif thorough:
            with tarfile.open(path) as tar:
                tar.getmembers()
                # The checksum of a compressed archive comes after its last member.
                while tar.fileobj and tar.fileobj.read(1 << 20):
                    pass
    except _DAMAGE as error:
        return str(error)
    return ""


def walk(folder: Path) -> list[str]:
    """Returns every file and link under `folder`."""
    return [
        os.path.relpath(Path(parent, name), folder)
        for parent, folders, files in os.walk(folder)
        for name in (*files, *(name for name in folders if Path(parent, name).is_symlink()))
    ]
