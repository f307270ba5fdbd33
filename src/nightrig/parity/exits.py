"""How a parity command ends and what it says meanwhile. The codes are those of every nightrig command."""

import enum
import signal
import sys


class ExitCode(enum.IntEnum):
    PASS = 0
    FAILED = 1
    USAGE = 2
    INFRASTRUCTURE = 3
    CANCELLED = 130


class CommandError(Exception):
    """The message is shown as it is, without a traceback."""

    exit_code: ExitCode


class UsageError(CommandError):
    exit_code = ExitCode.USAGE


class InfrastructureError(CommandError):
    exit_code = ExitCode.INFRASTRUCTURE


def printable(text: str) -> str:
    """One line, in which nothing from a recording or a backend can steer a terminal or GitHub's runner."""
    line = " ".join(text.split()).replace("##[", "## [")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def say(text: str) -> None:
    print(f"nightrig: {printable(text)}", file=sys.stderr, flush=True)


def ending(status: int) -> str:
    """In words, a child's exit status as Python reports it."""
    names = {-int(each): each.name for each in signal.Signals}
    return f"was killed by {names.get(status, -status)}" if status < 0 else f"exited with {status}"
