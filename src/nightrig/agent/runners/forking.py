"""Runs one test in a forked child, in place of pytest-forked.

That plugin passes a test whose subtests failed, and takes a crash in an xfail test for the expected failure.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import traceback
from collections.abc import Callable

from nightrig.agent.runners.outcomes import Outcome, error_summary


def tries_in_child(test: Callable[[Callable[[Outcome], None]], None]) -> list[Outcome]:
    """`test` gets a function to report each try with. The child reports to its parent alone."""
    with tempfile.TemporaryFile("w+", buffering=1) as notes:
        child = os.fork()
        if not child:
            _be_child(test, lambda outcome: print(json.dumps(outcome), file=notes))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        notes.seek(0)
        lines = [json.loads(line) for line in notes if line.endswith("\n")]
    tries = [Outcome(*line) for line in lines if line]
    if tries and lines[-1] is None:
        return tries
    from nightrig.agent.process import signal_name

    cause = signal_name(-status) if status < 0 else f"exit {status}"
    return [*tries, Outcome("crashed", f"the forked process ended with {cause}")]


def _be_child(test: Callable[[Callable[[Outcome], None]], None], write: Callable[[object], None]) -> None:
    pid = os.getpid()

    def note(value: object) -> None:
        if os.getpid() == pid:
            write(value)

    try:
        try:
            test(note)
        except BaseException as error:
            note(
                Outcome(
                    "error",
                    f"pytest was stopped in this test by {error_summary(error)}",
                    traceback.format_exc(),
                )
            )
        note(None)
        sys.stdout.flush()
    finally:
        os._exit(0)
