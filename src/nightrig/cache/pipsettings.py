"""Reads pip's configuration files and variables. uv reads none of them, so nightrig passes them on."""

import configparser
import os
import sys
from pathlib import Path

from nightrig.cache import urls
from nightrig.errors import ConfigError
from nightrig.values.base import Value
from nightrig.values.host import Host

_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}


class PipSettings(Value, frozen=True):
    index_url: str = ""
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    trusted_hosts: tuple[str, ...] = ()
    cert: str = ""
    constraints: tuple[str, ...] = ()
    proxy: str = ""
    timeout: float = 60


def read() -> PipSettings:
    found = _settings()
    try:
        timeout = float(found.get("timeout", 60))
    except ValueError:
        raise ConfigError(f"pip's timeout is {found['timeout']!r}: set it to a number of seconds") from None
    return PipSettings(
        index_url=found.get("index-url") or os.environ.get("UV_DEFAULT_INDEX", ""),
        extra_index_urls=tuple(found.get("extra-index-url", "").split()),
        find_links=tuple(found.get("find-links", "").split()),
        no_index=found.get("no-index", "").lower() in ("1", "y", "yes", "t", "true", "on"),
        trusted_hosts=tuple(found.get("trusted-host", "").split()),
        cert=os.path.expanduser(found.get("cert", "")),
        constraints=tuple(found.get("constraint", "").split()),
        proxy=found.get("proxy", ""),
        timeout=timeout,
    )


def ca_bundle(host: Host) -> str:
    """Returns the file of certificates to trust, or "" to let each tool use its default."""
    chosen = os.path.expanduser(host.ca_bundle) or read().cert
    if chosen and not os.path.exists(chosen):
        raise ConfigError(f"the CA bundle {chosen} does not exist: fix `ca_bundle` or pip's `cert`")
    names = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
    return chosen or next(filter(os.path.isfile, (os.environ.get(name, "") for name in names)), "")


def index_environment(host: Host) -> dict[str, str]:
    """Returns variables that point a job's pip and uv at this host's indexes, without paths or logins."""
    pip = read()

    def public(*addresses: str) -> str:
        return " ".join(filter(None, (urls.portable(urls.mirrored(a, host.mirrors)) for a in addresses)))

    index, extra, trusted = public(pip.index_url), public(*pip.extra_index_urls), " ".join(pip.trusted_hosts)
    links = public(*pip.find_links)
    variables = {
        "PIP_INDEX_URL": index,
        "UV_DEFAULT_INDEX": index,
        "PIP_EXTRA_INDEX_URL": extra,
        "UV_INDEX": extra,
        "UV_INDEX_STRATEGY": "unsafe-best-match" if extra else "",
        "PIP_FIND_LINKS": links,
        "UV_FIND_LINKS": links.replace(" ", ","),
        "PIP_TRUSTED_HOST": trusted,
        "UV_INSECURE_HOST": trusted,
        "PIP_NO_INDEX": "1" if pip.no_index else "",
    }
    return {name: value for name, value in variables.items() if value}


def _files() -> list[Path]:
    """Returns pip's configuration files in its order: a later file wins."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    system = [Path(d, "pip/pip.conf") for d in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files = [*system, Path("/etc/pip.conf")]
    if not os.path.isfile(named):
        config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        files += [Path(os.path.expanduser("~/.pip/pip.conf")), Path(config, "pip/pip.conf")]
    files.append(Path(sys.prefix, "pip.conf"))
    return [*files, Path(named)] if named else files


def _settings() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    for path in _files():
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, UnicodeDecodeError) as error:
            raise ConfigError(f"pip's settings in {path} cannot be read: {urls.scrub(str(error))}") from None
    pairs = [pair for name in ("global", "install") if name in parser for pair in parser.items(name)]
    pairs += [(name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")]
    named = ((name.lower().replace("_", "-").removeprefix("--"), value.strip()) for name, value in pairs)
    return {_ALIASES.get(name, name): value for name, value in named if value}
