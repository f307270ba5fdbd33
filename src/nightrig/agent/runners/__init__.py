"""The runners: the processes that import the suite's code, and so may crash at any moment."""

from __future__ import annotations

import signal
from typing import TypedDict

from nightrig.agent.order import Selection

CHANNEL_VARIABLE = "NIGHTRIG_CHANNEL"
DEVICE_TESTS = "torch.testing._internal.common_device_type"
"""The module with which PyTorch's own tests are generated for each device."""
DUMP_SIGNAL = signal.SIGRTMAX - 3
"""Makes a runner write its Python stacks. Suites use SIGUSR1 and SIGUSR2 themselves."""


class RunnerSettings(TypedDict):
    task: str
    """`pytest`, `unittest` or `check`."""
    source: str
    dumps: str
    """The file for faulthandler."""
    fatal_handler: bool
    probes: bool
    files: list[str] | None
    """The only files to collect, or None for all."""
    batch: list[str] | None
    """The only tests that will run, or None if that is not known yet. Others need not be collected."""
    excluded: list[str]
    parameters: dict[str, str]
    """What the ids of an earlier process meant. See `identity.py`."""
    checks_on_import: bool
    """True if the device must be checked as soon as the suite has imported torch."""
    continues: bool
    """True if an earlier runner of this attempt has run a part of the suite."""
    is_shared: bool
    """True if other shards may take tests, so that the runner must ask which test follows."""
    wants_marks: bool
    selection: Selection
    """This is given only to a runner that a user starts, with no supervisor."""
