"""Runs the suite's set-up commands, and checks that the job has a working device and the locked torch."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import sys
from pathlib import Path

from nightrig.agent import process_tree
from nightrig.agent.context import AttemptContext, CheckFailed, DeviceLost
from nightrig.agent.process import Message, ProcessExit
from nightrig.agent.text import last_line

_TOOLKIT_SECONDS = 60
_DEVICE_SECONDS = 300


def run_setup(context: AttemptContext) -> None:
    for script in context.order.setup:
        context.output.say(f"--- setup: {script}")
        with context.shell(script) as process:
            ending = process.wait(context.deadline)
            if ending.timed_out or ending.signal:
                crash = context.crashes.examine(process, ending, "")
                raise CheckFailed("setup", f"`{script}` ended with {crash.cause}", crash.output, crash.crash)
            output = context.output.cut()
            if ending.code:
                message = f"`{script}` exited with {ending.code}: {last_line(output)}"
                raise CheckFailed("setup", message, output)
            context.services = process_tree.descendants()


def toolkit_version(context: AttemptContext) -> str:
    if not context.order.toolkit:
        return ""
    with context.shell(context.order.toolkit) as process:
        ending = process.wait(context.limit(_TOOLKIT_SECONDS))
        version = last_line(context.output.cut())
    return version if ending.clean else ""


def require_device(context: AttemptContext) -> None:
    """Proves that a fresh process can load the backend and compute a right value on the device.

    Raises `CheckFailed` if the backend does not load, and `DeviceLost` if the device does not work.
    """
    order = context.order
    if not context.device.expected or context.out_of_time():
        return
    context.output.say(f"--- checking {order.device} in a fresh process")
    last: Message = {"kind": "started", "problem": ""}
    with context.runner("check") as process:
        deadline = context.limit(order.timeout["startup"])
        while not isinstance(step := process.next(deadline), ProcessExit):
            last = step
            deadline = context.limit(min(order.timeout["startup"], _DEVICE_SECONDS))
        problem = last["problem"]
        if problem or (last["kind"] == "checked" and step.clean):
            output, crash = context.output.cut(), ""
        else:
            found = context.crashes.examine(process, step, "")
            problem, output, crash = f"the check ended with {found.cause}", found.output, found.crash
    if not problem:
        context.device_works(last["name"], last["observable"], last["detector_problem"])
    elif last["kind"] == ("checked" if last["problem"] else "loaded"):
        raise DeviceLost(f"{order.device} does not work in a fresh process: {problem}")
    else:
        message = f"{order.backend or 'torch'} does not load: {problem}"
        raise CheckFailed("backend-import", message, output, crash)


def installed_packages(context: AttemptContext) -> dict[str, str]:
    """Returns each package's version. This reads the files itself, as importlib.metadata takes 0.2 s more."""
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
    """Raises `CheckFailed` if the installed torch, or one that was imported, is not the locked one."""
    wanted = context.order.torch
    if not wanted:
        return
    version = installed_packages(context).get("torch")
    if version != wanted:
        found = f"torch {version}" if version else "no torch"
        raise CheckFailed("torch-version", f"{when}, {found} is installed; the lock has {wanted}")
    context.process_log.read()
    require_imported_torch(context, when)


def require_imported_torch(context: AttemptContext, when: str) -> None:
    """Raises `CheckFailed` once for each other version of torch that a process has imported."""
    wanted = context.order.torch
    for version, origin in context.process_log.torches.items():
        # A wheel from PyPI has a local tag, such as +cu130, in `__version__` but not in its metadata.
        is_locked = wanted in ("", version, version.partition("+")[0])
        if not is_locked and version not in context.wrong_torches:
            context.wrong_torches.add(version)
            message = f"{when}, torch {version} had been imported; the lock has {wanted}"
            raise CheckFailed("torch-version", message, f"It came from {origin}")
