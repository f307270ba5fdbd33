"""Hands the terminal to the user inside a recorded job: a shell, pdb, gdb, or gdb on a core."""

import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from nightrig.concurrency import unless_cancelled
from nightrig.errors import Cancelled, ExitCode, InfrastructureError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.values.attempt import Selection
from nightrig.values.events import Check, Infrastructure
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX

Mode = Literal["shell", "pdb", "gdb", "core"]


def hand_over(
    executor: Executor,
    run: str,
    lock: Lock,
    mode: Mode,
    tests: Sequence[str] = (),
    inputs: Sequence[Path] = (),
) -> ExitCode:
    """Call it within `on_signals`. What the user does there is not judged, and leaves no run folder."""
    prepared = unless_cancelled(lambda: executor.prepare(lock), executor.cancel)
    for note in prepared.notes:
        executor.progress.say(note)
    only = tuple(test for test in tests if not test.startswith(CHECK_PREFIX)) or None
    order = executor.order(prepared.lock, "1", Selection(only=only), on_cpu=mode == "core")
    signal.signal(signal.SIGINT, lambda *_: None)  # From here on, Ctrl-C is for the debugger.
    with tempfile.TemporaryDirectory(prefix="nightrig-out-") as name:
        folder = JobFolder(Path(name), executor.mask)
        ending = executor.run(prepared, replace(order, interactive=mode), folder, run, inputs=inputs)
        stopped = any(isinstance(event, Check | Infrastructure) for event in folder.events())
    if executor.cancel.is_set():
        raise Cancelled
    if ending.error:
        raise InfrastructureError(ending.error)
    return ExitCode.INFRASTRUCTURE if stopped else ExitCode.PASS
