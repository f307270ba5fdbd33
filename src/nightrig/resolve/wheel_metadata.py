"""Reads a wheel's requirements, hash and commit, without running any of its code."""

import contextlib
import hashlib
import re
import zipfile
import zlib
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from nightrig.cache.downloads import DamagedWheel
from nightrig.cache.network import MAX_PAGE_BYTES, OutOfReach
from nightrig.cache.storage import mark_used
from nightrig.cache.urls import is_web, local_path, portable
from nightrig.cache.uv import FileLink
from nightrig.resolve.memo import Answer, Memo
from nightrig.resolve.target import Target
from nightrig.values.base import Value, digest, write_atomically
from nightrig.values.lock import Layer, Wheel

_METADATA = r"[^/]+\.dist-info/METADATA"


class WheelMetadata(Value, frozen=True):
    """A wheel with its `Requires-Dist` lines."""

    link: FileLink
    requires: tuple[str, ...] = ()

    @property
    def version(self) -> Version:
        return Version(self.link.version)

    def requirements(self, target: Target) -> dict[str, Requirement]:
        """Returns the requirements that apply to the target, by package name."""
        parsed = filter(target.applies, map(Requirement, self.requires))
        return {canonicalize_name(requirement.name): requirement for requirement in parsed}

    def variant(self, target: Target) -> str:
        """Returns a torch's variant, such as `cu130`: its local tag, or else its CUDA runtime."""
        if self.version.local:
            return re.sub(r"^(cpu|cu\d+|xpu)\..*", r"\1", self.version.local)
        requirements = self.requirements(target)
        for name, requirement in requirements.items():
            cuda = re.search(r"(\d+)\.(\d+)", str(requirement.specifier))
            if cuda and name.startswith(("nvidia-cuda-runtime", "cuda-toolkit")):
                return f"cu{cuda[1]}{cuda[2]}"
        return "cuda" if any(name.startswith("nvidia-") for name in requirements) else "cpu"


def read_metadata(memo: Memo, link: FileLink) -> WheelMetadata:
    """Reads the index's metadata file (PEP 658) if there is a valid one, and otherwise the wheel."""

    def read() -> WheelMetadata:
        if not is_web(link.url):
            return _parse(link, _read_member(local_path(link.url), _METADATA))
        path = memo.cache.files.section("metadata") / digest(link)
        if mark_used(path) and not memo.refresh:
            with contextlib.suppress(DamagedWheel):
                return _parse(link, path.read_bytes())
        data = _metadata_from_index(memo, link)
        try:
            metadata = _parse(link, data)
        except DamagedWheel:
            data = _read_member(memo.cache.wheel(lock_file(memo, link, "torch")), _METADATA)
            metadata = _parse(link, data)
        write_atomically(path, data)
        return metadata

    return memo.once(link, read)


def lock_file(memo: Memo, link: FileLink, layer: Layer, index: str = "") -> Wheel:
    """Returns the lock's entry for a file. `index` is where other hosts may find one that is local here."""
    url = portable(link.url)
    sha256 = memo.once(("sha256", link), lambda: memo.cache.wheels.sha256(link, memo.say, memo.refresh))
    return Wheel(
        link.name, link.version, link.filename, sha256, layer, url, index="" if url else portable(index)
    )


def built_from(memo: Memo, wheel: Wheel, module: str = "torch") -> str:
    """Returns the commit that a wheel names in its module's version.py, as torch does, or ""."""

    def look_up(_: bool) -> Answer[str]:
        memo.say(f"Reading the commit of {wheel.filename}")
        member = re.escape(f"{module.partition('.')[0]}/version.py")
        text = _read_member(memo.cache.wheel(wheel), member).decode(errors="replace")
        commit = re.search(r"""^git_version\b[^=\n]*=\s*['"]([0-9a-f]{40})['"]""", text, re.MULTILINE)
        return Answer(commit[1] if commit else "")

    return memo.stored(["git_version", wheel.sha256, module], str, look_up, [])


def _parse(link: FileLink, data: bytes) -> WheelMetadata:
    """Raises DamagedWheel unless `data` is the metadata of exactly that package and version."""
    headers = BytesHeaderParser().parsebytes(data)
    try:
        name, version = canonicalize_name(str(headers["Name"])), Version(str(headers["Version"]))
        if name != canonicalize_name(link.name) or version.public != Version(link.version).public:
            raise ValueError(f"it describes {name} {version}")
        lines = (" ".join(str(line).split()) for line in headers.get_all("Requires-Dist", []))
        return WheelMetadata(link, tuple(str(Requirement(line)) for line in lines))
    except ValueError as error:
        raise DamagedWheel(f"the metadata of {link.filename} is damaged: {error}") from None


def _metadata_from_index(memo: Memo, link: FileLink) -> bytes:
    try:
        page = memo.cache.network.page(f"{link.url}.metadata") if link.has_metadata else None
    except OutOfReach as error:
        if error.transient:
            raise
        return b""  # An S3 bucket answers 403 for a file that it does not have.
    return page[1] if page and link.metadata_sha256 in ("", hashlib.sha256(page[1]).hexdigest()) else b""


def _read_member(wheel: Path, pattern: str) -> bytes:
    """Returns the first file in the wheel whose name matches, or nothing."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            for name in filter(re.compile(pattern).fullmatch, archive.namelist()):
                with archive.open(name) as file:
                    return file.read(MAX_PAGE_BYTES)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise DamagedWheel(f"{wheel} is damaged ({error}): replace or remove it") from None
    return b""
