"""Defines the errors that end a command, with their exit codes. A failed test is a result, not an error."""

import enum
from collections.abc import Iterable, Sequence


class ExitCode(enum.IntEnum):
    PASS = 0
    TESTS_FAILED = 1
    USAGE = 2
    INFRASTRUCTURE = 3
    CANCELLED = 130


class NightrigError(Exception):
    """The message is shown as it is, without a traceback, so it names the cause and the fix."""

    exit_code = ExitCode.INFRASTRUCTURE


class ConfigError(NightrigError):
    """The command line or one of the user's files is wrong."""

    exit_code = ExitCode.USAGE


class InfrastructureError(NightrigError):
    """The host, an index, the engine or the store failed: nothing can be said about the tests."""


class SetupError(NightrigError):
    """The software under test does not build or install. Its job gets a failed check with this log."""

    exit_code = ExitCode.TESTS_FAILED

    def __init__(self, check: str, message: str, log: str = "") -> None:
        super().__init__(message)
        self.check = check
        self.log = log


class Cancelled(NightrigError):
    exit_code = ExitCode.CANCELLED

    def __init__(self) -> None:
        super().__init__("cancelled")


def short_list(names: Sequence[str], most: int) -> str:
    """Returns the first `most` names for a message, as in "a, b and 3 more"."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def suggest(word: str, choices: Iterable[str]) -> str:
    """Returns the end of a message about an unknown name: the closest choice, or all of them."""
    import difflib

    names = sorted(choices)
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean {close[0]!r}?"
    return f"choose from: {', '.join(names)}" if names else "there are none"
