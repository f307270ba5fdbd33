"""Names system packages for apt and yum, and checks whether this host has them."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.templates import suite_for
from nightrig.values.lock import Lock
from nightrig.values.suite import SYSTEM_PACKAGE


class SystemLibrary(NamedTuple):
    apt: tuple[str, ...]
    yum: tuple[str, ...]
    linked_as: tuple[str, ...]


LIBRARIES = {
    # OpenCV, the usual reason to ask for libGL, needs GLib and XCB with it.
    "libgl": SystemLibrary(("libgl1", "libglib2.0-0"), ("mesa-libGL", "glib2"), ("GL", "gthread-2.0", "xcb")),
    "libsndfile": SystemLibrary(("libsndfile1",), ("libsndfile",), ("sndfile",)),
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


def packages(names: Sequence[str], manager: str) -> list[str]:
    """Returns the manager's package names, sorted so that their order does not change an image's hash."""
    if manager not in _INSTALL:
        raise ConfigError(f"package_manager is {manager!r}; write apt or yum")
    found: set[str] = set()
    for name in names:
        if not SYSTEM_PACKAGE.fullmatch(name):
            raise ConfigError(f"{name!r} is not a system package's name; give one name in each list entry")
        library = LIBRARIES.get(name.lower())
        found.update(getattr(library, manager) if library else [name])
    return sorted(found)


def wanted(lock: Lock) -> tuple[str, ...]:
    """Returns the system packages that the job's profile and suite ask for."""
    return lock.device.system + suite_for(lock.suite, lock.device.type, lock.settings).system


def missing_tool(last_lines: str) -> str:
    """Returns advice if a build that ended with these lines lacked a tool, and "" if not."""
    for tool, (pattern, names) in _TOOLS.items():
        if re.search(pattern, last_lines):
            return (
                f"needs {tool}. Install {names['apt']} (with yum, {names['yum']}) on this host, "
                "or for containers list it under `system`"
            )
    return ""


def check_host(names: Sequence[str]) -> list[str]:
    """Returns a note on the packages that this host lacks; conda may still supply them.

    Raises InfrastructureError if one of LIBRARIES cannot be loaded.
    """
    if not names:
        return []
    manager = "yum" if shutil.which("rpm") and not shutil.which("apt-get") else "apt"

    packages(names, manager)  # This refuses a name that is not safe in a command.
    missing = [name for name in dict.fromkeys(names) if not _is_installed(name, manager)]
    if not missing:
        return []
    command = " ".join([_INSTALL[manager], *packages(missing, manager)])
    advice = f"this host lacks {', '.join(missing)}. Use --runtime docker, or run: {command}"
    if any(name.lower() in LIBRARIES for name in missing):
        raise InfrastructureError(advice)
    return [advice]


def _is_installed(name: str, manager: str) -> bool:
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
