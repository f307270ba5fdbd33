"""Removes credentials from addresses, and translates them to and from mirrors."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

_PASSWORD = re.compile(r"(https?://)[^/\s]*@|(?<=://)[^/\s:@]*:[^/\s]*@")


def scrub(text: str) -> str:
    """Returns `text` without the credentials of any URL in it. An ssh user name is kept."""
    return _PASSWORD.sub(r"\1", text)


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def portable(url: str) -> str:
    """Returns the address as another host can use it, or "" for a local one."""
    return scrub(url) if is_web(url) else ""


def local_path(location: str) -> Path:
    """Returns the path that a file:// URL, or a path, stands for."""
    is_url = location.startswith("file:")
    return Path(unquote(urlsplit(location).path) if is_url else os.path.expanduser(location)).absolute()


def mirrored(url: str, mirrors: Mapping[str, str]) -> str:
    prefix = max((prefix for prefix in mirrors if url.startswith(prefix)), key=len, default=None)
    return url if prefix is None else mirrors[prefix] + url.removeprefix(prefix)


def unmirrored(url: str, mirrors: Mapping[str, str]) -> str:
    return mirrored(scrub(url), {scrub(mirror): prefix for prefix, mirror in mirrors.items()})
