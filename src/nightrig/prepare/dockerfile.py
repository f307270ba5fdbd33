"""Renders a device's Dockerfile template."""

import json
import shlex
from collections.abc import Sequence

from nightrig.paths import builtin_folder
from nightrig.prepare import system
from nightrig.templates import render
from nightrig.values.lock import Lock


def for_system(lock: Lock, base: str) -> str:
    return _rendered(lock.template or _builtin(), lock, base, system.wanted(lock))


def for_gdb(lock: Lock, base: str) -> str:
    return _rendered(_builtin(), lock, base, ["gdb"])


def _builtin() -> str:
    return (builtin_folder() / "images" / "Dockerfile.j2").read_text(encoding="utf-8")


def _rendered(template: str, lock: Lock, base: str, names: Sequence[str]) -> str:
    # A script may be missing here, since the template may be what installs the toolkit.
    scripts = map(shlex.quote, lock.device.activate)
    activate = "".join(f"if [ -r {script} ]; then . {script}; fi; " for script in scripts)
    variables = {
        **lock.settings,
        "profile": lock.settings["device"],
        "device": lock.device.type,
        "base": base,
        "shell": json.dumps(["bash", "-c", activate + 'eval "$0"'] if activate else ["bash", "-c"]),
        "package_manager": lock.device.package_manager,
        "packages": system.packages(names, lock.device.package_manager),
    }
    return render(template, variables)
