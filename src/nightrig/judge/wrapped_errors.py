"""Finds the error of a rank, a worker or a child process inside the error that reports it.

`torch.multiprocessing.spawn` raises one and the same exception whatever a rank did. The rank's own error
is the one that names the cause.
"""

import re

_WRAPPER = re.compile(
    r"ProcessRaisedException|ProcessExitedException|ChildFailedError|CalledProcessError|RemoteTraceback"
    r"|: Caught \S+ in |: (?:Process|Thread) \d+ exited with|: Caused by \w+ input at index"
    r"|Traceback \(most recent call last\)"
)
_RANK_PREFIX = re.compile(r"^(?:\[(?:rank|default)\d+\]:)+ ?", re.MULTILINE)
_PYTEST_PREFIX = re.compile(r"^E   ", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last)"
# In a traceback the frames are indented, and the exception is the first line after them that is not.
_EXCEPTION_AFTER_FRAMES = re.compile(r"^ .*\n\n?(?=(?:\w+\.|<locals>\.)*[A-Z]\w*(?::|$))", re.MULTILINE)
_END_OF_EXCEPTION = re.compile(
    r"^(?:(?P<chained>The above exception was the direct cause|During handling of the above)"
    r"|Traceback \(most|(?:Process|Thread) \d+ exited with)",
    re.MULTILINE,
)
# When one rank dies, the others fail in their next collective. Their errors are only a consequence.
_LOST_PEER = re.compile(r"(?i)connection (?:closed|reset) by (?:remote )?peer|remote process exited")


def is_wrapper(line: str) -> bool:
    """Returns whether the first line of an error only says that something else failed."""
    return bool(_WRAPPER.search(line))


def inner_error(message: str, detail: str, output: str) -> str:
    """Returns the whole message of the error that `message` wraps, or an empty string if there is none.

    It is looked for in the message, then among the exception's causes, and then in what the test printed.
    """
    if _TRACEBACK in message and (errors := _final_errors(message)):
        return errors[0]
    if not is_wrapper(message.partition("\n")[0]):
        return ""
    if "Caused by " in message and (causes := _errors(_PYTEST_PREFIX.sub("", detail))):
        return next((error for error, _ in causes if not is_wrapper(error.partition("\n")[0])), "")
    return printed_error(output)


def printed_error(output: str) -> str:
    """Returns the last error whose traceback is in a log, or an empty string if there is none."""
    errors = _final_errors(output[max(output.find(_TRACEBACK), 0) :]) if _TRACEBACK in output else []
    return errors[-1] if errors else ""


def _final_errors(text: str) -> list[str]:
    """Returns the errors that ended a process, without wrappers and without mere consequences."""
    errors = [
        error
        for error, is_chained in _errors(_RANK_PREFIX.sub("", text))
        if not is_chained and not is_wrapper(error.partition("\n")[0])
    ]
    return [error for error in errors if not _LOST_PEER.search(error)] or errors


def _errors(text: str) -> list[tuple[str, bool]]:
    """Returns the message of each exception, and whether another exception was raised while handling it."""
    errors, position = [], 0
    while start := _EXCEPTION_AFTER_FRAMES.search(text, position):
        end = _END_OF_EXCEPTION.search(text, start.end())
        error = text[start.end() : end.start() if end else None]
        errors.append((error.strip(), bool(end and end["chained"])))
        # A wrapper's message holds a further traceback. Any other message is passed over as a whole.
        position = start.end() if is_wrapper(error.partition("\n")[0]) else start.end() + len(error)
    return errors
