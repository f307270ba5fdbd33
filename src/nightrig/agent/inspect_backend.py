"""`python inspect_backend.py MODULE FILE` writes what a profile needs to know of an installed backend.

`nightrig init --backend` runs it in the vendor's own Python. The answer is JSON, and is written to a file
because a backend may print anything as it loads.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import sys
from importlib import metadata
from typing import Any
from urllib.parse import unquote, urlsplit


def inspect(module: str) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    has_entry_point = module in sys.modules
    before = set(sys.modules)
    importlib.import_module(module)
    owners = _owners()
    own = owners.get(module.partition(".")[0]) or _editable_owner(module)
    imported = {name.partition(".")[0] for name in set(sys.modules) - before}
    device = torch._C._get_privateuse1_backend_name()
    return {
        "torch": torch.__version__.partition("+")[0],
        "has_entry_point": has_entry_point,
        "type": "" if device == "privateuseone" else device,
        "package": _name(own) if own else "",
        "version": own.version if own else "",
        "folder": _source_folder(own) if own else "",
        "undeclared": _undeclared([owners[name] for name in imported if name in owners], own),
    }


def _name(package: metadata.Distribution) -> str:
    return _normalized(package.metadata["Name"])


def _normalized(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _owners() -> dict[str, metadata.Distribution]:
    """Returns the distribution that installed each top-level module."""
    return {
        file.parts[0].partition(".")[0]: package
        for package in metadata.distributions()
        for file in package.files or ()
        if file.suffix in (".py", ".so")
    }


def _source_folder(package: metadata.Distribution) -> str:
    """Returns the folder that pip installed the package from, if it did so (PEP 610)."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    return unquote(urlsplit(origin["url"]).path) if "dir_info" in origin else ""


def _editable_owner(module: str) -> metadata.Distribution | None:
    file = os.path.realpath(sys.modules[module].__file__ or "")
    folders = ((_source_folder(package), package) for package in metadata.distributions())
    return next(
        (own for folder, own in folders if folder and file.startswith(os.path.join(folder, ""))), None
    )


def _undeclared(imported: list[metadata.Distribution], own: metadata.Distribution | None) -> list[str]:
    """Returns pins of the imported packages that torch, the backend and the others do not require."""
    required = {_name(own)} if own else set()
    pending = [*imported, *metadata.distributions(name="torch"), *([own] if own else [])]
    while pending:
        for line in pending.pop().requires or ():
            if ";" not in line and _normalized(line) not in required:
                required.add(_normalized(line))
                with contextlib.suppress(metadata.PackageNotFoundError):
                    pending.append(metadata.distribution(_normalized(line)))
    versions = {_name(package): package.version for package in imported}
    return [f"{name}=={versions[name]}" for name in sorted(versions.keys() - required - {"torch"})]


if __name__ == "__main__":
    sys.path[0] = os.getcwd()  # Not this file's folder, whose modules would hide others.
    answer = json.dumps(inspect(sys.argv[1]))
    with open(sys.argv[2], "w", encoding="utf-8") as output:
        output.write(answer)
