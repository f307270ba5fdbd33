"""What every runtime offers."""

import threading
from pathlib import Path
from typing import Protocol, runtime_checkable

from nightrig.values.attempt import Attempt, AttemptExit, Prepared
from nightrig.values.base import Say
from nightrig.values.lock import Lock


class Runtime(Protocol):
    """Its methods may be called from several threads at once."""

    name: str
    notes: tuple[str, ...]
    """What the user should know about running this way."""
    schedules: bool
    """It assigns chips itself, so attempts come without leases."""

    def pin(self, lock: Lock) -> Lock:
        """The lock with its base image's digest, where that can be learnt without a pull."""

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        """Raises InfrastructureError, SetupError or Cancelled; ConfigError for a faulty template."""

    def run(
        self, attempt: Attempt, prepared: Prepared, inbox: Path, outbox: Path, cancel: threading.Event
    ) -> AttemptExit:
        """Blocks while output appears in `outbox`. Within 4 s of a cancel, nothing is left running."""

    def sweep(self) -> None:
        """Removes what dead orchestrators left behind."""

    def prune(self, older_than_seconds: float, say: Say) -> None:
        """Removes the images or environments that no job has used for that long."""


@runtime_checkable
class Detached(Protocol):
    """A runtime whose attempts go on when the orchestrator is killed."""

    def rejoin(self, attempt: Attempt, outbox: Path, say: Say, cancel: threading.Event) -> AttemptExit | None:
        """Goes on with the `run` that had this outbox. None if that had not begun."""
