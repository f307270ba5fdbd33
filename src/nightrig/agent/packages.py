"""What is installed in the job's environment, and whether its torch is the locked one."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from pathlib import Path

from nightrig.agent.context import AttemptContext, CheckFailed


def installed(context: AttemptContext) -> dict[str, str]:
    """Only the first lines of each file are read: importlib.metadata would add 0.2 s to every job."""
    found: dict[str, str] = {}
    for entry in (*context.env["PYTHONPATH"].split(os.pathsep), *sys.path):
        folder = context.cwd / entry
        for path in (*folder.glob("*.dist-info/METADATA"), *folder.glob("*.egg-info/PKG-INFO")):
            with contextlib.suppress(OSError, KeyError):
                headers = _headers(path)
                found.setdefault(re.sub(r"[-_.]+", "-", headers["Name"]).lower(), headers["Version"])
    return dict(sorted(found.items()))


def _headers(path: Path) -> dict[str, str]:
    headers: dict[str, str] = {}
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in itertools.takewhile(str.strip, file):
            name, _, value = line.partition(":")
            headers.setdefault(name, value.strip())
            if "Name" in headers and "Version" in headers:
                break
    return headers


def require_torch(context: AttemptContext, when: str) -> None:
    wanted = context.order.torch
    if not wanted:
        return
    version = installed(context).get("torch")
    if version != wanted:
        found = f"torch {version}" if version else "no torch"
        raise CheckFailed("torch-version", f"{when}, {found} is installed; the lock has {wanted}")
    context.process_log.read()
    require_imported_torch(context, when)


def require_imported_torch(context: AttemptContext, when: str) -> None:
    """Raises once for each other version that the trail has shown."""
    wanted = context.order.torch
    for version, origin in context.process_log.torches.items():
        if wanted and version not in context.wrong_torches and not _same_build(version, wanted):
            context.wrong_torches.add(version)
            message = f"{when}, torch {version} had been imported; the lock has {wanted}"
            raise CheckFailed("torch-version", message, f"It came from {origin}")


def _same_build(imported: str, locked: str) -> bool:
    """A wheel from PyPI has no local tag, such as +cu130, in its metadata, but has one in `__version__`."""
    return imported == locked or ("+" not in locked and imported.partition("+")[0] == locked)
