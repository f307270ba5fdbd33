"""The exit codes, errors and messages of the parity commands."""

import enum
import signal
import sys


class ParityExitCode(enum.IntEnum):
    """The same codes as every other nightrig command uses."""

    PASS = 0
    FAILED = 1
    USAGE = 2
    INFRASTRUCTURE = 3
    CANCELLED = 130


class ParityError(Exception):
    """An error whose message is shown to the user without a traceback."""

    exit_code: ParityExitCode


class UsageError(ParityError):
    exit_code = ParityExitCode.USAGE


class CannotCheckError(ParityError):
    """Nothing is known about the device, because of the environment or because nothing was compared."""

    exit_code = ParityExitCode.INFRASTRUCTURE


def printable(text: str) -> str:
    """Returns `text` as one line, with terminal control characters and GitHub commands made harmless."""
    line = " ".join(text.split()).replace("##[", "## [")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def say(text: str) -> None:
    print(f"nightrig: {printable(text)}", file=sys.stderr, flush=True)


def describe_exit(status: int) -> str:
    """Describes a child's exit status in words. A negative status is a signal, as in `subprocess`."""
    names = {-int(each): each.name for each in signal.Signals}
    return f"was killed by {names.get(status, -status)}" if status < 0 else f"exited with {status}"
