"""uv, with this host's settings. It finds files on the default index, and solves requirements."""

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
from nightrig.cache.files import Files, checked_filename, used
from nightrig.cache.network import Network, OutOfReach, inherited
from nightrig.errors import ConfigError
from nightrig.values.base import Value

# uv may run a package's build backend to learn its requirements, so it gets no variable but these.
_INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "LC_*", "TMPDIR", "XDG_*", "NETRC", "LD_LIBRARY_PATH", "PYENV_*"),
    *(
        "*_PROXY",
        "*_proxy",
        "SSL_C*",
        "SSH_AUTH_SOCK",
        "GIT_SS*",
        "UV_PYTHON_*",
        "UV_LINK_MODE",
        "UV_OFFLINE",
    ),
)
_NETWORK_FAILURE = re.compile(r"Failed to (fetch|download)\b(?! and build)|error sending request|HTTP status")
_PERMANENT = re.compile(r"certificate|\(40[0-7] |os error 2\b")
_REFUSED = re.compile(r"could not be queried|returned a 40[13]")


class Link(Value, frozen=True):
    """A file on an index or in a wheelhouse."""

    name: str
    version: str
    filename: str
    url: str
    sha256: str = ""
    has_metadata: bool = False
    """Whether `<url>.metadata` is worth asking for (PEP 658)."""
    metadata_sha256: str = ""
    """The hash of that metadata file, if the index gives one."""


class Sources(Value, frozen=True):
    """Where uv looks."""

    index: str = ""
    extra: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    no_index: bool = False


class Unsolvable(ConfigError):
    """Holds uv's own explanation."""


class Uv:
    def __init__(self, files: Files, network: Network) -> None:
        self._files = files
        self._network = network
        # Found now, before any thread starts: it reads sysconfig, whose first use is not thread-safe.
        self._program = find_uv_bin()

    def sources(self, default_index: str = "") -> Sources:
        pip = self._network.pip
        links = (*self._network.host.wheelhouses, *pip.find_links)
        return Sources(
            index=default_index or pip.index_url,
            extra=tuple(_existing(pip.extra_index_urls)),
            links=tuple(dict.fromkeys(_existing(links))),
            no_index=pip.no_index and not default_index,
        )

    def command(self, args: Sequence[str | Path], sources: Sources) -> tuple[list[str], dict[str, str]]:
        """The arguments and the whole environment of a uv process."""
        network = self._network
        used(self._files.folder / "uv")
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
        env = inherited(*_INHERITED) | network.proxy_variables()
        return argv, env | {name: value for name, value in settings.items() if value}

    def compile(
        self,
        requirements: Sequence[str],
        options: Sequence[str],
        sources: Sources,
        lists: Mapping[str, Sequence[str]] | None = None,
        prefer: Mapping[str, str] | None = None,
    ) -> list[dict[str, Any]]:
        """Solve once, with no retry, and return the packages of a pylock.toml.

        `lists` maps an option that takes a file, such as `--constraints`, to that file's lines.
        """
        with self._files.scratch() as scratch:
            (scratch / "in.txt").write_text("\n".join(requirements), encoding="utf-8")
            output = scratch / "pylock.toml"
            if prefer:
                output.write_text(_preferences(prefer), encoding="utf-8")
            args = ["pip", "compile", "in.txt", "-o", output.name, "--no-sources", *options]
            args += ["--python", sys.executable, "--no-python-downloads"]
            for option, lines in (lists or {}).items():
                if lines:
                    (scratch / f"{option[2:]}.txt").write_text("\n".join(lines), encoding="utf-8")
                    args += [option, f"{option[2:]}.txt"]
            argv, env = self.command(args, sources)
            env["UV_HTTP_RETRIES"] = "0"
            done = subprocess.run(
                argv, env=env, cwd=scratch, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
            )
            if done.returncode:
                raise _failure(done.stderr)
            packages: list[dict[str, Any]] = tomllib.loads(output.read_text("utf-8")).get("packages", [])
            for file in (file for package in packages for file in _files_of(package) if "path" in file):
                file["url"] = Path(os.path.normpath(scratch / file["path"])).as_uri()
            return packages

    def links(self, package: Mapping[str, Any]) -> list[Link]:
        """The files of one package that `compile` returned."""
        return [
            Link(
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
    """pip passes over a folder that is not there; uv would stop."""
    return [
        location if urls.is_web(location) else urls.local_path(location).as_uri()
        for location in locations
        if urls.is_web(location) or urls.local_path(location).exists()
    ]


def _preferences(versions: Mapping[str, str]) -> str:
    """uv keeps the versions that it finds in its output file, wherever they still fit."""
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
