"""What a look at the host finds."""

from nightrig.values.base import Value


class Chip(Value, frozen=True):
    id: str
    problem: str = ""
    """Why the chip cannot be used now; empty if it can."""
    busy: bool = False
    """The problem is another program, so it may pass."""


class Survey(Value, frozen=True):
    chips: tuple[Chip, ...] = ()
    """In numeric order."""
    driver: str = ""
    missing: tuple[str, ...] = ()
    """The device nodes and mounts that the profile needs and the host lacks."""
    failures: tuple[str, ...] = ()
    """Files that could not be read, and commands that failed."""
