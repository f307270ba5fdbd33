"""Finds wheels and sdists in the cache, the wheelhouses, the store or an index, and checks them."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging.utils import parse_sdist_filename, parse_wheel_filename

from nightrig.cache import archives, urls
from nightrig.cache.network import Network, OutOfReach, with_retries
from nightrig.cache.storage import CacheFolder, checked_filename, checked_hash, mark_used
from nightrig.cache.uv import FileLink, SearchPlaces, Unsolvable, Uv
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.base import Say, digest, write_atomically
from nightrig.values.lock import Wheel

FetchBlob = Callable[[str, Path], bool]
"""Writes the blob with that hash to the path. Returns False if it does not have the blob."""


class DamagedWheel(InfrastructureError):
    """A wheel or an sdist is not a whole archive, or its metadata cannot be read."""


class WheelFinder:
    """Gets the files that locks name, and the hashes of those that are about to be locked."""

    def __init__(self, files: CacheFolder, network: Network, uv: Uv, fetch_blob: FetchBlob) -> None:
        self._files = files
        self._network = network
        self._uv = uv
        self._fetch_blob = fetch_blob

    def wheelhouses(self) -> list[Path]:
        folders = (urls.local_path(place) for place in self._uv.sources().links if not urls.is_web(place))
        return [folder for folder in folders if folder.is_dir()]

    def wheelhouse_files(self) -> list[FileLink]:
        """Returns the wheels and sdists of all wheelhouses, in the order in which they are searched."""
        for name in self._network.host.wheelhouses:
            if not urls.is_web(name) and not urls.local_path(name).is_dir():
                raise ConfigError(
                    f"the wheelhouse {name} is not a folder: fix `wheelhouses` in nightrig.yaml"
                )
        found = []
        for path in (path for folder in self.wheelhouses() for path in sorted(folder.iterdir())):
            parse = parse_wheel_filename if path.suffix == ".whl" else parse_sdist_filename
            try:
                name, version = parse(path.name)[:2]
            except ValueError:
                continue
            if path.is_file():
                found.append(FileLink(name, str(version), path.name, path.as_uri()))
        return found

    def get(self, wheel: Wheel) -> Path:
        path = self._path(wheel.sha256, wheel.filename)
        for url in (wheel.url, wheel.index):
            if url and not urls.is_web(url):
                raise ConfigError(f"the lock is damaged: {url[:200]!r} is not an http or https address")
        if not self._holds(path, wheel.sha256):
            with self._files.locked(wheel.sha256):
                if not self._holds(path, wheel.sha256):
                    self._fetch(wheel, path)
        if damage := archives.damage(path, thorough=False):
            raise DamagedWheel(
                f"{wheel.filename} was already damaged when it was locked ({damage}). It came from "
                f"{wheel.url or 'a wheelhouse'}, and is in {path}. Start a new run to resolve the job again"
            )
        return path.readlink() if path.is_symlink() else path

    def sha256(self, found: FileLink, say: Say, refresh: bool = False) -> str:
        """Returns the hash of a file that a resolution chose.

        If its link carries no hash, the file is downloaded once, and again for `refresh`.
        """
        if not urls.is_web(found.url):
            file = urls.local_path(found.url)
            if damage := archives.damage(file, thorough=False):
                raise DamagedWheel(f"{file} is damaged ({damage}): replace or remove it")
            sha256 = found.sha256 or self._files.sha256(file)
            if not self._path(sha256, found.filename).exists():
                self._keep(file, sha256, found.filename, _link)
            return sha256
        if found.sha256:
            return found.sha256
        # Older releases used the URL alone as the key, and did not check the download.
        memo = self._files.section("hashes") / digest([found.url, found.metadata_sha256])
        with self._files.locked(found.url):
            known = memo.read_text() if mark_used(memo) else ""
            if known and not refresh and self._holds(self._path(known, found.filename), known):
                return known
            say(f"Fetching {found.filename}")
            sha256 = self._download_and_check(found)
            if known and sha256 != known:
                say(f"{found.filename} has changed on the index since it was last fetched")
            write_atomically(memo, sha256.encode())
            return sha256

    def _download_and_check(self, found: FileLink) -> str:
        with self._files.scratch() as scratch:
            file = scratch / found.filename
            if not self._network.download(found.url, file):
                raise InfrastructureError(f"the index lists {found.filename}, but {found.url} is not there")
            if damage := archives.damage(file):
                raise DamagedWheel(
                    f"the download of {found.url} is damaged ({damage}), and was not kept. "
                    "A proxy may have sent a page of its own"
                )
            sha256 = self._files.sha256(file)
            self._keep(file, sha256, found.filename, os.replace)
            return sha256

    def _path(self, sha256: str, filename: str) -> Path:
        return self._files.section("wheels") / checked_hash(sha256) / checked_filename(filename)

    def _holds(self, path: Path, sha256: str) -> bool:
        return mark_used(path.parent) and path.is_file() and self._files.sha256(path) == sha256

    def _keep(self, file: Path, sha256: str, filename: str, move: Callable[[Path, Path], object]) -> None:
        path = self._path(sha256, filename)
        path.parent.mkdir(exist_ok=True)
        with self._files.scratch() as scratch:
            move(file, scratch / filename)
            os.replace(scratch / filename, path)

    def _fetch(self, wheel: Wheel, path: Path) -> None:
        problems: list[str] = []
        with self._files.scratch() as scratch:
            download = scratch / wheel.filename
            for origin, file in self._copies(wheel, download, problems):
                if self._files.sha256(file) == wheel.sha256:
                    self._keep(file, wheel.sha256, path.name, os.replace if file == download else _link)
                    return
                problems.append(f"{origin} has a different file of that name")
                download.unlink(missing_ok=True)
        raise InfrastructureError(
            f"{wheel.filename} (sha256 {wheel.sha256[:12]}) is not available: "
            f"{'; '.join(problems) or 'no wheelhouse, index or store has it'}. "
            "Put it in a wheelhouse, or start a new run with --refresh if the index has replaced it. "
            "With `keep_wheels: true`, later runs keep their wheels in the store"
        )

    def _copies(self, wheel: Wheel, download: Path, problems: list[str]) -> Iterator[tuple[str, Path]]:
        """Yields each file that may be the wheel, with its origin. The quickest to get come first."""
        blob = self._files.section("blobs") / wheel.sha256
        if mark_used(blob):
            yield "the cache", Path(shutil.copyfile(blob, download))
        for folder in self.wheelhouses():
            if (folder / wheel.filename).is_file():
                yield str(folder), folder / wheel.filename
        if wheel.url:
            with _record_failure(problems):
                if self._network.download(wheel.url, download):
                    yield wheel.url, download
                else:
                    problems.append(f"{wheel.url} is gone")
        if self._fetch_blob(wheel.sha256, download):
            yield "the run's store", download
        if not wheel.built and not wheel.commit:
            for index in dict.fromkeys((wheel.index, "")):
                with _record_failure(problems):
                    for found in self._listed(wheel, index):
                        if not urls.is_web(found.url):
                            yield found.url, urls.local_path(found.url)
                        elif self._network.download(found.url, download):
                            yield found.url, download

    def _listed(self, wheel: Wheel, index: str) -> list[FileLink]:
        """Returns the other links to that file name on an index. "" is this host's default index."""
        pin = f"{wheel.name}=={wheel.version}"
        if not re.fullmatch(r"\w[\w.-]*==[\w.+!]+", pin):
            raise ConfigError(f"the lock is damaged: {pin[:200]!r} is not a name and a version")
        built_for = re.search(r"-cp3(\d+)-cp3", wheel.filename)
        options = ["--no-deps", "--universal", "--python-version", f"3.{built_for[1] if built_for else 14}"]
        host = self._uv.sources(index)
        sources = SearchPlaces(host.index, host.extra, tuple(filter(urls.is_web, host.links)), host.no_index)
        try:
            packages = with_retries(lambda: self._uv.compile([pin], options, sources), fail_fast=True)
        except Unsolvable:
            return []
        links = (found for package in packages for found in self._uv.links(package))
        return [found for found in links if found.filename == wheel.filename and found.url != wheel.url]


@contextlib.contextmanager
def _record_failure(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except OutOfReach as error:
        problems.append(str(error))


def _link(source: Path, destination: Path) -> None:
    """Gives a large file a second name, without copying it."""
    try:
        os.link(source.resolve(), destination)
    except OSError:
        destination.symlink_to(source.absolute())
