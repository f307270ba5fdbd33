"""Packs a folder so that equal contents give equal bytes, and unpacks archives inside their folder."""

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


def inside(name: str) -> str:
    """A path within a source, in its plain form."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ConfigError(f"{name[:200]!r} leaves the source: write a path inside it, without `..`")
    return str(path)


def select(names: Iterable[str], only: Sequence[str]) -> list[str]:
    """The names that `only` covers. Each of its entries must cover one."""
    names = list(names)
    chosen: dict[str, None] = {}
    for entry in map(inside, only or ["."]):
        covered = [name for name in names if entry in (".", name) or name.startswith(f"{entry}/")]
        if only and not covered:
            raise ConfigError(f"`source.only` names {entry}, which the source does not have")
        chosen.update(dict.fromkeys(covered))
    return list(chosen)


def pack(folder: Path, found: Mapping[str, os.stat_result], archive: Path) -> None:
    """Links are stored as links, and never followed."""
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
            member.mtime = (
                946684800  # A wheel, being a zip file, cannot be built from files dated before 1980.
            )
            member.mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(folder / name)
                tar.addfile(member)
            elif stat.S_ISREG(status.st_mode):
                member.size = status.st_size
                with (folder / name).open("rb") as file:
                    tar.addfile(member, file)


def unpack(archive: Path, destination: Path, only: Sequence[str] = ()) -> None:
    """Unpack without the one folder that holds everything. Links are made last, so none is followed."""
    destination.mkdir(parents=True, exist_ok=True)
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        (_unzip if is_zip else _untar)(archive, destination, only)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, KeyError, FileExistsError) as error:
        raise ConfigError(f"the source archive {archive.name} is damaged: {error}") from None


def _places(sizes: dict[str, int], only: Sequence[str]) -> dict[str, str]:
    """For each member to unpack, its path in the destination."""
    if sum(sizes.values()) > MAX_UNPACKED_BYTES or len(sizes) > MAX_FILES:
        raise ConfigError(f"a source archive may hold {MAX_UNPACKED_BYTES >> 30} GiB in {MAX_FILES} files")
    parts = {name: PurePosixPath(inside(name)).parts for name in sizes}
    wrapped = len({p[:1] for p in parts.values()}) == 1 and all(len(p) > 1 for p in parts.values())
    places = {"/".join(p[wrapped:]): name for name, p in parts.items() if ".git" not in p}
    return {places[place]: place for place in select(places, only)}


def _write(path: Path, chunks: Iterable[bytes], mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.writelines(chunks)
    path.chmod(0o755 if mode & stat.S_IXUSR else 0o644)


def _untar(archive: Path, destination: Path, only: Sequence[str]) -> None:
    with tarfile.open(archive) as tar:
        members = {m.name: m for m in tar if m.isfile() or m.issym() or m.islnk()}
        places = _places({name: member.size for name, member in members.items()}, only)
        for name, place in places.items():
            if not members[name].issym() and (file := tar.extractfile(members[name])):
                _write(destination / place, file, members[name].mode)
        links = {
            destination / place: members[name] for name, place in places.items() if members[name].issym()
        }
        for path in links:
            path.parent.mkdir(parents=True, exist_ok=True)
        for path, member in links.items():
            path.symlink_to(member.linkname)


def _unzip(archive: Path, destination: Path, only: Sequence[str]) -> None:
    with zipfile.ZipFile(archive) as zipped:
        sizes = {member.filename: member.file_size for member in zipped.infolist() if not member.is_dir()}
        for name, place in _places(sizes, only).items():
            with zipped.open(name) as file:
                _write(destination / place, file, zipped.getinfo(name).external_attr >> 16)


def walk(folder: Path) -> list[str]:
    """Every file and link under `folder`."""
    return [
        os.path.relpath(Path(parent, name), folder)
        for parent, folders, files in os.walk(folder)
        for name in (*files, *(name for name in folders if Path(parent, name).is_symlink()))
    ]


def outward_links(folder: Path, names: Iterable[str]) -> set[str]:
    """The links that lead out of `folder`, or would once it is moved."""
    root = os.path.realpath(folder)
    targets = {name: os.readlink(folder / name) for name in names if (folder / name).is_symlink()}
    return {
        name
        for name, target in targets.items()
        if os.path.normpath(os.path.join(os.path.dirname(name), target)).split("/")[0] in ("", "..")
        or not Path(os.path.realpath(folder / name)).is_relative_to(root)
    }
