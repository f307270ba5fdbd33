"""`plan.json`: which jobs a run answers for, written before any of them starts."""

from nightrig.values.attempt import Shard
from nightrig.values.base import FORMAT, Value
from nightrig.values.job import Axes


class Choice(Value, frozen=True):
    """What the command line selects from the matrix, and changes in it."""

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

    @property
    def is_experiment(self) -> bool:
        """The jobs keep their ids while testing other code, so history must not record them."""
        return bool(self.sources or self.patches or self.backend or self.repeats)


class Planned(Value, frozen=True):
    id: str
    axes: Axes
    error: str = ""
    """Why the job has no lock."""
    misconfigured: bool = False
    """The error is in the configuration, not the infrastructure."""
    check: str = ""
    """The error is in the software under test, and is shown as this failed set-up check."""


class Plan(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str
    started: str
    jobs: tuple[Planned, ...]
    choice: Choice = Choice()
    shard: Shard | None = None
    """Of `--shard I/N`."""
    part: str = ""
    """Names a run of only some of a saved plan's work. `report` makes the parts whole."""
    rerun_disabled: bool = False
    matrix: str = ""
    runtime: str = ""
    store: str = ""
    """These three are the defaults of `--resume`."""
