"""Defines `plan.json`, which names a run's jobs before any of them starts."""

import datetime
from typing import Literal

from nightrig.values.attempt import Shard
from nightrig.values.base import FORMAT, Value
from nightrig.values.job import Axes


class Choice(Value, frozen=True):
    """Holds what the command line selects from the matrix, and what it changes there."""

    devices: tuple[str, ...] = ()
    only: tuple[str, ...] = ()
    """Job ids."""
    suites: tuple[str, ...] = ()
    torches: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    """`[SUITE=]URL[@REF]`, `[SUITE=]@REF` or `[SUITE=]FOLDER`."""
    patches: tuple[str, ...] = ()
    """`[SUITE=]FILE`."""
    backend: str = ""
    repeats: str = ""
    """The run of which this one is a `repro`."""
    against: str = ""
    """The location of the run with which this one, a gate, is compared."""

    @property
    def is_experiment(self) -> bool:
        """Whether the jobs test other code under their usual ids. History must not record such a run."""
        return bool(self.sources or self.patches or self.backend or self.repeats or self.against)


class Limits(Value, frozen=True):
    """Holds the options that may leave some of a suite's tests out."""

    keywords: str = ""
    """The expression of `-k`."""
    budget: float = 0
    """Seconds for the whole command; 0 for no limit."""
    fail_fast: bool = False


class Planned(Value, frozen=True):
    """Names one job of a plan."""

    id: str
    axes: Axes
    error: str = ""
    """Why the job has no lock."""
    misconfigured: bool = False
    """The error is in the configuration, not the infrastructure."""
    check: str = ""
    """The error is in the software under test, and is shown as this failed set-up check."""
    history: Literal["", "local", "store"] = ""
    """Where the job's `history.json` comes from: the host's cache or a store. Empty if it has none."""
    started: str = ""
    """When the job's own plan was made, in a run that merges several plans."""
    notes: tuple[str, ...] = ()
    """What merging found, such as the failures of an earlier try."""


class Plan(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    started: str
    jobs: tuple[Planned, ...]
    choice: Choice = Choice()
    shard: Shard | None = None
    """Of `--shard I/N`."""
    part: str = ""
    """Names a run of only some of a saved plan's work. `report` merges such parts."""
    other_jobs: tuple[str, ...] = ()
    """The jobs of the saved plan that are not in this run."""
    try_id: str = ""
    """Tells two runs of one saved plan apart, and sorts by time. A resumed run keeps it."""
    rerun_disabled: bool = False
    limits: Limits = Limits()
    matrix: str = ""
    runtime: str = ""
    store: str = ""
    """These three are the defaults of `--resume`."""

    def day_of(self, job: Planned) -> datetime.date:
        """Returns the day by which a baseline's entries expire for the job, whenever it is judged."""
        return datetime.datetime.fromisoformat(job.started or self.started).date()
