"""Runs a command on this host, tied to the orchestrator's life."""

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import wait

from nightrig.concurrency import in_background, wait_for
from nightrig.errors import Cancelled
from nightrig.prepare.steps import LOG_LIMIT, StepResult

GRACE = 2.5
"""Seconds between SIGTERM and SIGKILL. The agent needs two."""


def run(
    command: Sequence[str],
    variables: Mapping[str, str],
    cancel: threading.Event,
    *,
    holding: Sequence[int] = (),
    terminal: bool = False,
) -> StepResult:
    """Standard input is the lifeline, and a new session keeps Ctrl-C away, unless on the `terminal`."""
    with tempfile.TemporaryFile() as log:
        output = None if terminal else log
        process = subprocess.Popen(
            command,
            env=variables,
            cwd="/",
            stdin=None if terminal else subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=holding,
            start_new_session=not terminal,
        )
        # WNOWAIT keeps the process id, and so the group's, ours until the group has been killed.
        ended = in_background(lambda: os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT))
        with process:
            try:
                wait_for(ended, cancel)
            except Cancelled:
                os.kill(process.pid, signal.SIGTERM)
                wait([ended], GRACE)
                raise
            finally:
                with contextlib.suppress(ProcessLookupError):
                    (os.kill if terminal else os.killpg)(process.pid, signal.SIGKILL)
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_LIMIT))
        return StepResult(process.returncode, log.read().decode(errors="replace"))
