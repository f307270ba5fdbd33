"""What a wheel says about itself. Nothing in it is ever run."""

import contextlib
import hashlib
import re
import zipfile
import zlib
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from nightrig.cache.files import used
from nightrig.cache.network import MAX_PAGE_BYTES, OutOfReach
from nightrig.cache.urls import is_web, local_path, portable
from nightrig.cache.uv import Link
from nightrig.cache.wheels import DamagedWheel
from nightrig.resolve.memo import Answer, Memo
from nightrig.resolve.target import Target
from nightrig.values.base import Value, digest, write_atomically
from nightrig.values.lock import Layer, Wheel


class Build(Value, frozen=True):
    link: Link
    requires: tuple[str, ...] = ()

    @property
    def version(self) -> Version:
        return Version(self.link.version)

    def requirements(self, target: Target) -> dict[str, Requirement]:
        parsed = filter(target.applies, map(Requirement, self.requires))
        return {canonicalize_name(requirement.name): requirement for requirement in parsed}

    def variant(self, target: Target) -> str:
        """As PyTorch's index would name this torch. An untagged wheel is known by its CUDA runtime."""
        if self.version.local:
            return re.sub(r"^(cpu|cu\d+|xpu)\..*", r"\1", self.version.local)
        requirements = self.requirements(target)
        for name, requirement in requirements.items():
            cuda = re.search(r"(\d+)\.(\d+)", str(requirement.specifier))
            if cuda and name.startswith(("nvidia-cuda-runtime", "cuda-toolkit")):
                return f"cu{cuda[1]}{cuda[2]}"
        return "cuda" if any(name.startswith("nvidia-") for name in requirements) else "cpu"


def read_build(lookups: Memo, link: Link) -> Build:
    """From the index's metadata file (PEP 658) if there is one; else from the wheel."""

    def from_wheel(path: Path) -> tuple[bytes, Build]:
        data = _member(path, r"[^/]+\.dist-info/METADATA")
        return data, _parse_metadata(link, data)

    def read() -> Build:
        if not is_web(link.url):
            return from_wheel(local_path(link.url))[1]
        path = lookups.cache.files.shelf("metadata") / digest(link)
        if used(path) and not lookups.refresh:
            with contextlib.suppress(DamagedWheel):
                return _parse_metadata(link, path.read_bytes())
        try:
            data = _served_metadata(lookups, link)
            build = _parse_metadata(link, data)
        except DamagedWheel:
            data, build = from_wheel(_file(lookups, link))
        write_atomically(path, data)
        return build

    return lookups.once(link, read)


def _parse_metadata(link: Link, data: bytes) -> Build:
    """Raises DamagedWheel unless `data` is the metadata of that very package and version."""
    headers = BytesHeaderParser().parsebytes(data)
    try:
        name, version = canonicalize_name(str(headers["Name"])), Version(str(headers["Version"]))
        lines = [str(Requirement(" ".join(str(x).split()))) for x in headers.get_all("Requires-Dist", [])]
    except (InvalidRequirement, InvalidVersion) as error:
        raise DamagedWheel(f"the metadata of {link.filename} is damaged: {error}") from None
    if name != canonicalize_name(link.name) or version.public != Version(link.version).public:
        raise DamagedWheel(f"the metadata of {link.filename} is damaged: it describes {name} {version}")
    return Build(link, tuple(lines))


def locked(lookups: Memo, link: Link, layer: Layer, index: str = "") -> Wheel:
    """`index` is where another host may find a file that this one has locally."""
    url = portable(link.url)
    sha256 = lookups.once(
        ("sha256", link), lambda: lookups.cache.wheels.sha256(link, lookups.say, lookups.refresh)
    )
    return Wheel(
        link.name,
        link.version,
        link.filename,
        sha256,
        layer,
        url,
        index="" if url else portable(index),
    )


def git_version(lookups: Memo, torch: Wheel) -> str:
    """The commit that a torch wheel was built from; empty if it does not say."""

    def ask(_: bool) -> Answer[str]:
        lookups.say(f"Reading the commit of {torch.filename}")
        text = _member(lookups.cache.wheel(torch), r"torch/version\.py").decode(errors="replace")
        commit = re.search(r"""^git_version\b[^=\n]*=\s*['"]([0-9a-f]{40})['"]""", text, re.MULTILINE)
        return Answer(commit[1] if commit else "")

    return lookups.remembered(["git_version", torch.sha256], str, ask)


def _file(lookups: Memo, link: Link) -> Path:
    return lookups.cache.wheel(locked(lookups, link, "torch"))


def _served_metadata(lookups: Memo, link: Link) -> bytes:
    try:
        page = lookups.cache.network.page(f"{link.url}.metadata") if link.has_metadata else None
    except OutOfReach as error:
        if error.transient:
            raise
        return b""  # A bucket answers 403 for a file that it lacks.
    return page[1] if page and link.metadata_sha256 in ("", hashlib.sha256(page[1]).hexdigest()) else b""


def _member(wheel: Path, pattern: str) -> bytes:
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name in filter(re.compile(pattern).fullmatch, archive.namelist()):
                with archive.open(name) as file:
                    return file.read(MAX_PAGE_BYTES)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise DamagedWheel(f"{wheel} is damaged ({error}): replace or remove it") from None
    return b""
