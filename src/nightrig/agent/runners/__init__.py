"""The processes that import the suite's code, and so may die at any moment."""

from __future__ import annotations

import signal
from typing import TypedDict

from nightrig.agent.order import Selection

CHANNEL_VARIABLE = "NIGHTRIG_CHANNEL"
DUMP_SIGNAL = signal.SIGRTMAX - 3
"""Makes a runner write its Python stacks. Suites use SIGUSR1 and SIGUSR2 themselves."""
PASSED = b"nightrig:passed"
START = b"nightrig:start "
"""A plain pass, and what comes before a starting id. They are most of all messages, so they skip JSON."""


class Settings(TypedDict):
    task: str
    """`pytest`, `unittest` or `preflight`."""
    source: str
    dumps: str
    """The file for faulthandler."""
    fatal_handler: bool
    probes: bool
    files: list[str] | None
    """Collect only these."""
    excluded: list[str]
    children: bool
    """The preflight also loads the backend in a child process."""
    selection: Selection
    """For a runner that a user starts, with no supervisor."""
