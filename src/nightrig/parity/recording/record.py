"""Starts a program so that it, and every Python process that it starts, records its operator calls."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from nightrig.parity.exits import CannotCheckError, ParityExitCode, UsageError, describe_exit, say
from nightrig.parity.recording import formats

STARTUP = Path(__file__).parent / "startup"


def record(command: list[str], folder: Path, budget: int) -> ParityExitCode:
    """Runs `command` and records its calls in `folder`. `budget` is the bytes of real tensors to keep."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} is not an empty folder; remove it or choose another with --out")
    if shutil.which(command[0]) is None:
        raise UsageError(
            f"cannot run {command[0]!r}; give the complete command, such as `-- python train.py`"
        )
    formats.create_folder(folder, tensors=budget > 0)
    status = run(command, environment(folder, budget))
    recording = formats.read_folder(folder)
    if recording.calls:
        drawn = sum(any(tensor.quantiles for tensor in call.tensors()) for call in recording.calls)
        operators = len({call.op for call in recording.calls})
        say(f"recorded {len(recording.calls)} distinct calls of {operators} operators in {folder}")
        if budget and drawn:
            say(f"{drawn} of them did not fit the size given to --tensors and are kept as statistics")
        if recording.truncated:
            say("a process made more distinct calls than a recording holds; its later ones are missing")
    if status in (-signal.SIGINT, -signal.SIGTERM):
        return ParityExitCode.CANCELLED
    if status != 0:
        say(f"the program {describe_exit(status)}")
        return ParityExitCode.FAILED
    if not recording.calls:
        raise CannotCheckError(
            "no operator was recorded. The program must import torch in a Python that reads PYTHONPATH "
            "(no -I, -E or -S) and runs on this machine, outside any container that it starts."
        )
    return ParityExitCode.PASS


def environment(folder: Path, budget: int) -> dict[str, str]:
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")])),
        "NIGHTRIG_RECORDING": str(folder.resolve()),
        "NIGHTRIG_RECORDING_BUDGET": str(budget),
        "TORCHDYNAMO_DISABLE": "1",  # Compiled code calls no operators, so it runs eagerly here.
    }


def run(command: list[str], env: dict[str, str]) -> int:
    """Runs the program and returns its status.

    The terminal sends it Ctrl-C, and SIGTERM is passed on to it.
    """
    program = subprocess.Popen(command, env=env)
    previous = {
        signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: program.terminate()),
    }
    try:
        return program.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
