"""Runs uv with this host's settings, to solve requirements and to find files on an index."""

import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from uv import find_uv_bin

from nightrig.cache import urls
from nightrig.cache.network import Network, OutOfReach
from nightrig.cache.storage import CacheFolder, checked_filename, mark_used
from nightrig.errors import ConfigError
from nightrig.values.base import Value

# uv may run a package's build backend to learn its requirements, so it gets no variable but these.
_INHERITED = re.compile(
    r"PATH|HOME|USER|LANG|TMPDIR|NETRC|LD_LIBRARY_PATH|SSH_AUTH_SOCK|UV_LINK_MODE|UV_OFFLINE"
    r"|(LC_|XDG_|PYENV_|SSL_C|GIT_SS|UV_PYTHON_).*|.*_(PROXY|proxy)"
)
_NETWORK_FAILURE = re.compile(r"Failed to (fetch|download)\b(?! and build)|error sending request|HTTP status")
_PERMANENT = re.compile(r"certificate|\(40[0-7] |os error 2\b")
_REFUSED = re.compile(r"could not be queried|returned a 40[13]")

BLOB = "blob:"
"""With a hash after it, this is the URL of a file that travels with the run, such as a git requirement."""


class FileLink(Value, frozen=True):
    """A file on an index or in a wheelhouse."""

    name: str
    version: str
    filename: str
    url: str
    sha256: str = ""
    has_metadata: bool = False
    """Whether the index may serve `<url>.metadata` (PEP 658)."""
    metadata_sha256: str = ""
    """The hash of that metadata file, if the index gives one."""


class SearchPlaces(Value, frozen=True):
    """The indexes and the `--find-links` locations that uv searches."""

    index: str = ""
    extra: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    no_index: bool = False


class Unsolvable(ConfigError):
    """The requirements cannot be met. The message is uv's own explanation."""


class Uv:
    def __init__(self, files: CacheFolder, network: Network) -> None:
        self._files = files
        self._network = network
        # This must run before any thread starts. It reads sysconfig, whose first use is not thread-safe.
        self._program = find_uv_bin()

    def sources(self, default_index: str = "") -> SearchPlaces:
        pip = self._network.pip
        links = (*self._network.host.wheelhouses, *pip.find_links)
        return SearchPlaces(
            index=default_index or pip.index_url,
            extra=tuple(_existing(pip.extra_index_urls)),
            links=tuple(dict.fromkeys(_existing(links))),
            no_index=pip.no_index and not default_index,
        )

    def command(self, args: Sequence[str | Path], sources: SearchPlaces) -> tuple[list[str], dict[str, str]]:
        """Returns the arguments and the whole environment of a uv process."""
        network = self._network
        mark_used(self._files.folder / "uv")
        settings = {
            "UV_NO_CONFIG": "1",
            "UV_NO_PROGRESS": "1",
            "UV_NO_WRAP": "1",
            "NO_COLOR": "1",
            "UV_CACHE_DIR": str(self._files.folder / "uv"),
            "UV_HTTP_TIMEOUT": str(max(1, round(network.pip.timeout))),
            "UV_INSECURE_HOST": " ".join(network.pip.trusted_hosts),
            "UV_DEFAULT_INDEX": network.address(sources.index),
            "UV_INDEX": " ".join(map(network.address, sources.extra)),
            "UV_INDEX_STRATEGY": "unsafe-best-match" if sources.extra else "",
            "UV_FIND_LINKS": ",".join(network.address(link).replace(",", "%2C") for link in sources.links),
            "SSL_CERT_DIR" if os.path.isdir(network.ca_bundle) else "SSL_CERT_FILE": network.ca_bundle,
        }
        argv = [self._program, *map(str, args)]
        reads_index = argv[1:3] in (["pip", "install"], ["pip", "compile"], ["pip", "sync"])
        if sources.no_index and reads_index and "--no-index" not in argv:
            argv.append("--no-index")
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        return argv, env | network.proxy_variables() | {
            name: value for name, value in settings.items() if value
        }

    def compile(
        self,
        requirements: Sequence[str],
        options: Sequence[str],
        sources: SearchPlaces,
        constraints: Sequence[str] = (),
        overrides: Sequence[str] = (),
        prefer: Mapping[str, str] | None = None,
        build_constraints: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> list[dict[str, Any]]:
        """Solves once, without a retry, and returns the packages of the resulting pylock.toml.

        `variables` are for the build backends that uv runs. Those that would change uv itself are left out.
        """
        with self._files.scratch() as scratch:
            (scratch / "in.txt").write_text("\n".join(requirements), encoding="utf-8")
            output = scratch / "pylock.toml"
            if prefer:
                output.write_text(_preferences(prefer), encoding="utf-8")
            args = ["pip", "compile", "in.txt", "-o", output.name, "--no-sources", *options]
            args += ["--python", sys.executable, "--no-python-downloads"]
            files = {
                "constraints": constraints,
                "overrides": overrides,
                "build-constraints": build_constraints,
            }
            for name, lines in files.items():
                if lines:
                    (scratch / f"{name}.txt").write_text("\n".join(lines), encoding="utf-8")
                    args += [f"--{name}", f"{name}.txt"]
            argv, env = self.command(args, sources)
            env["UV_HTTP_RETRIES"] = "0"
            for name, value in (variables or {}).items():
                if not name.startswith("UV_") and not _INHERITED.fullmatch(name):
                    env.setdefault(name, value)
            done = subprocess.run(
                argv, env=env, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
            )
            if done.returncode:
                raise _failure(done.stderr)
            packages: list[dict[str, Any]] = tomllib.loads(output.read_text("utf-8")).get("packages", [])
            for file in (file for package in packages for file in _files_of(package) if "path" in file):
                file["url"] = Path(os.path.normpath(scratch / file["path"])).as_uri()
            return packages

    def links(self, package: Mapping[str, Any]) -> list[FileLink]:
        """Returns the files of one package that `compile` returned."""
        return [
            FileLink(
                name=package["name"],
                version=package.get("version", ""),
                filename=checked_filename(unquote(urlsplit(file["url"]).path.rpartition("/")[2])),
                url=urls.unmirrored(file["url"], self._network.host.mirrors),
                sha256=file.get("hashes", {}).get("sha256", ""),
                has_metadata=urls.is_web(file["url"]),
            )
            for file in _files_of(package)
        ]


def _files_of(package: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [*package.get("wheels", ()), *(package[key] for key in ("sdist", "archive") if key in package)]


def _existing(locations: Sequence[str]) -> list[str]:
    """Returns the locations that exist, as URLs. pip skips a missing folder, but uv would stop."""
    return [
        location if urls.is_web(location) else urls.local_path(location).as_uri()
        for location in locations
        if urls.is_web(location) or urls.local_path(location).exists()
    ]


def _preferences(versions: Mapping[str, str]) -> str:
    """Returns a pylock.toml. uv keeps the versions that it finds in its output file, where they fit."""
    packages = "".join(f'[[packages]]\nname = "{n}"\nversion = "{v}"\n' for n, v in versions.items())
    return f'lock-version = "1.0"\ncreated-by = "nightrig"\n{packages}'


def _failure(stderr: str) -> OutOfReach | Unsolvable:
    text = urls.scrub(re.split(r"(?m)^error: ", stderr, maxsplit=1)[-1].strip())[-4000:]
    if _REFUSED.search(text):
        return OutOfReach(f"the package index refused the request: {text}", transient=False)
    if _NETWORK_FAILURE.search(text):
        message = f"the package index is out of reach: {text}"
        return OutOfReach(message, transient=not _PERMANENT.search(text), answered="HTTP status" in text)
    return Unsolvable(text)
