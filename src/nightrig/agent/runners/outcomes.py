"""The outcome of one try of a test, as a runner reports it."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from typing import NamedTuple

from nightrig.agent.text import DETAIL_LIMIT, MESSAGE_LIMIT, clipped

_LIMITS = {"message": MESSAGE_LIMIT, "detail": DETAIL_LIMIT, "log": DETAIL_LIMIT, "teardown": MESSAGE_LIMIT}
_UNITTEST_STEPS = {"_callSetUp": "setup", "_callTearDown": "teardown", "_callCleanup": "teardown"}


class Outcome(NamedTuple):
    outcome: str
    message: str = ""
    detail: str = ""
    log: str = ""
    ran: bool = True
    """False if the body of the test never started."""
    teardown: str = ""
    used_device: bool | None = None
    shared_teardown: bool = False
    """The teardown that failed belongs to a class, a module or the session."""

    def fields(self) -> dict[str, object]:
        """Returns the fields for a message to the supervisor, with long texts cut."""
        fields = self._asdict()
        for name, limit in _LIMITS.items():
            if len(fields[name]) > limit:
                fields[name] = clipped(fields[name], limit)
        return fields


def error_summary(error: BaseException) -> str:
    """Returns `Type: message`, as in the last line of a traceback."""
    lines = traceback.format_exception_only(type(error), error)
    return lines[-1 if isinstance(error, SyntaxError) else 0].strip()


def joined_failures(messages: Sequence[str]) -> str:
    """Returns one message for several failures. One that will be cut ends with their number."""
    text = "\n".join(messages)
    if len(messages) > 1 and len(text) > MESSAGE_LIMIT:
        text += f"\n{len(messages)} failures in all"
    return text


def unittest_step(error: BaseException) -> str:
    """Returns `setup` or `teardown` if that step of a `TestCase` raised the error, and otherwise nothing.

    unittest reports such an error in the same way as one from the test itself.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name in _UNITTEST_STEPS:
            return _UNITTEST_STEPS[frame.f_code.co_name]
    return ""
