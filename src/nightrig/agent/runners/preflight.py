"""Loads torch as a test would, and reports each stage before it tries it."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import traceback

from nightrig_startup import device_use  # type: ignore[import-not-found]

from nightrig.agent.runners import Settings, device
from nightrig.agent.runners.channel import Channel, summary

_BACKEND = os.environ["NIGHTRIG_BACKEND"]


def run(settings: Settings, channel: Channel) -> int:
    def report(stage: str, problem: str = "", name: str = "") -> None:
        channel.send("stage", stage=stage, problem=problem, name=name)

    device_use.stop()
    problem = _load() or (_load_in_child() if settings["children"] and _BACKEND else "")
    if problem:
        report("import", problem)
        return 1
    report("device")
    problem = device.probe()
    if problem:
        report("device", problem)
        os._exit(1)  # a broken device may hang the interpreter's exit
    report("done", name=_device_name())
    return 0


def _load() -> str:
    try:
        importlib.import_module("torch")
    except Exception as error:
        traceback.print_exc()
        return summary(error.__cause__ or error)
    if _BACKEND and _BACKEND not in sys.modules:
        return "`import torch` did not load it; it needs an entry point in the group torch.backends"
    return ""


def _load_in_child() -> str:
    code = "import os, sys; sys.path[:] = filter(None, sys.path); import torch; "
    code += f"os._exit({_BACKEND!r} not in sys.modules)"
    env = {**os.environ, "NIGHTRIG_DEVICE": "cpu"}  # what it allocates as it loads is not the suite's use
    status = subprocess.run([sys.executable, "-c", code], env=env).returncode
    return f"`import torch` does not load it in a child process (status {status})" if status else ""


def _device_name() -> str:
    try:
        return str(getattr(sys.modules["torch"], device.TYPE).get_device_name(0))
    except Exception:
        return ""
