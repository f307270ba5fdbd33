"""System packages: their names under apt and yum, and whether this host has them."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.templates import suite_for
from nightrig.values.lock import Lock


class Library(NamedTuple):
    apt: tuple[str, ...]
    yum: tuple[str, ...]
    linked_as: tuple[str, ...]


LIBRARIES = {
    # OpenCV, the usual reason to ask for libGL, needs GLib and XCB with it.
    "libgl": Library(("libgl1", "libglib2.0-0"), ("mesa-libGL", "glib2"), ("GL", "gthread-2.0", "xcb")),
    "libsndfile": Library(("libsndfile1",), ("libsndfile",), ("sndfile",)),
}

# What a build says when it finds no such tool, and the packages that bring it under apt and yum.
_NOT_FOUND = (
    r"No such file or directory: '{0}'|command '{0}' failed: No such file|\b{0}: (command )?not found"
)
_TOOLS = {
    "a C or C++ compiler": (
        _NOT_FOUND.format(r"(\S*[-/])?(gcc|cc|g\+\+|c\+\+)") + r"|No CMAKE_C(XX)?_COMPILER could be found",
        {"apt": "g++", "yum": "gcc-c++"},
    ),
    "Python's headers": (r"\bPython\.h: No such file", {"apt": "python3-dev", "yum": "python3-devel"}),
    "git": (_NOT_FOUND.format("git"), {"apt": "git", "yum": "git"}),
}

_INSTALL = {"apt": "sudo apt-get install --no-install-recommends", "yum": "sudo yum install"}
_PACKAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+:=~-]*")


def packages(names: Sequence[str], manager: str) -> list[str]:
    """Sorted, so that their order in a file does not change an image's hash."""
    if manager not in _INSTALL:
        raise ConfigError(f"package_manager is {manager!r}; write apt or yum")
    found: set[str] = set()
    for name in names:
        if not _PACKAGE.fullmatch(name):
            raise ConfigError(f"{name!r} is not a system package's name; give one name in each list entry")
        library = LIBRARIES.get(name.lower())
        found.update(getattr(library, manager) if library else [name])
    return sorted(found)


def wanted(lock: Lock) -> tuple[str, ...]:
    return lock.device.system + suite_for(lock.suite, lock.device.type, lock.settings).system


def missing_tool(last_lines: str) -> str:
    """Advice, if a build that ended with these lines lacked a tool."""
    for tool, (pattern, names) in _TOOLS.items():
        if re.search(pattern, last_lines):
            return (
                f"needs {tool}. Install {names['apt']} (with yum, {names['yum']}) on this host, "
                "or for containers list it under `system`"
            )
    return ""


def check_host(names: Sequence[str]) -> list[str]:
    """Raises if a known library cannot be loaded. Other packages only earn a note: conda may supply them."""
    if not names:
        return []
    manager = "yum" if shutil.which("rpm") and not shutil.which("apt-get") else "apt"

    def advice(missing: list[str]) -> str:
        command = " ".join([_INSTALL[manager], *packages(missing, manager)])
        return f"this host lacks {', '.join(missing)}. Use --runtime docker, or run: {command}"

    packages(names, manager)
    missing = [name for name in dict.fromkeys(names) if not _present(name, manager)]
    if any(name.lower() in LIBRARIES for name in missing):
        raise InfrastructureError(advice(missing))
    return [advice(missing)] if missing else []


def _present(name: str, manager: str) -> bool:
    if library := LIBRARIES.get(name.lower()):
        import ctypes.util

        return all(map(ctypes.util.find_library, library.linked_as))
    name = name.partition("=")[0]
    if shutil.which(name):
        return True
    query = ["dpkg-query", "--show", "-f${Status}"] if manager == "apt" else ["rpm", "-q", "--whatprovides"]
    if not shutil.which(query[0]):
        return False
    answer = subprocess.run([*query, name], capture_output=True, check=False)
    return answer.returncode == 0 and (manager == "yum" or b"ok installed" in answer.stdout)
