"""Selects what the page shows of a failed test: its texts, each once, and the files of its crash."""

import functools
import re
from pathlib import Path
from urllib.parse import quote

import msgspec

from nightrig.report import commands
from nightrig.report.findings import failure_line
from nightrig.report.stacks import by_process, short_paths, short_stack, without
from nightrig.report.text import ends, headline, label, readable
from nightrig.values.events import Crash
from nightrig.values.result import JobResult, RunResult, TestResult

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_LONGEST_TEXT = 8000
_SHORT_MESSAGE = 200
_LINES_IN_VIEW = 16
"""The end of a longer traceback needs scrolling, so the message is shown above it."""


class CoreLink(msgspec.Struct, frozen=True):
    """Holds the ways to a crash's core."""

    address: str
    name: str
    """The text of the link, with the file's size."""
    command: str
    remark: str
    """Says whose core it is, if it belongs to another crash with the same signature."""


class JobEvidence:
    """Finds the texts and cores of one job's failures."""

    def __init__(self, run: RunResult, job: JobResult, folder: Path) -> None:
        self._run, self._job, self._folder = run, job, folder
        self._crashes = {crash.name: crash for crash in job.crashes}
        self._with_core = {crash.signature: crash for crash in reversed(job.crashes) if crash.core}
        self.core = functools.cache(self._core)

    def crash_of(self, test: TestResult) -> Crash | None:
        """Returns the crash of the test's last try that had one."""
        if not self._crashes:
            return None
        names = (test.crash, *(each.crash for each in reversed(test.earlier)))
        return next((self._crashes[name] for name in names if name in self._crashes), None)

    def place(self, test: TestResult) -> str:
        """Returns where the test crashed, such as `SIGSEGV in string_at`, to stand for its message.

        It is empty if the message says more than the signal, as it does for a rank or an earlier error.
        """
        crash = self._crashes.get(test.crash)
        if not crash or test.outcome != "crashed" or crash.signature == crash.cause:
            return ""
        says_more = test.message not in (crash.cause, f"the process ended with {crash.cause}")
        return "" if says_more else headline(crash.signature)

    def texts(self, test: TestResult) -> list[tuple[str, str]]:
        """Returns the titles and texts of a test's message, traceback, stacks, output and earlier tries."""
        crash = self.crash_of(test)
        stack = crash.python_stack.strip() if crash else ""
        parts = [("Not the failure that the baseline recorded", failure_line(test))] if test.was else []
        has_last_try = not (test.outcome == "flaky" and test.earlier)
        if has_last_try:
            parts += [("Message", _message(test)), ("Traceback", without(test.detail, stack))]
        if crash:
            is_needed = not self.core(crash) and crash.note not in test.detail
            parts += [*stacks_of(crash), ("Note", crash.note if is_needed else "")]
        if has_last_try:
            parts.append(("Output", without(test.output, test.detail)))
        if test.earlier:
            parts += _earlier_tries(test, [stack, *([test.detail, test.output] if has_last_try else [])])
        return [(title, _shown(text)) for title, text in parts if text.strip()]

    def _core(self, crash: Crash) -> CoreLink | None:
        """Returns the crash's core. Usually only the first crash with a signature has kept one."""
        owner = crash if crash.core else self._with_core.get(crash.signature)
        if owner is None:
            return None
        parts = ("jobs", self._job.id, "crashes", owner.name, owner.core)
        try:
            name = f"Core, {_file_size(self._folder.joinpath(*parts).stat().st_size)}"
        except (OSError, ValueError):
            name = "Core"
        is_own = owner.test == crash.test
        return CoreLink(
            "/".join(quote(part, safe="") for part in parts),
            name,
            commands.debug(self._run, self._job, owner),
            "" if is_own else f"The core is from the same crash in {label(owner.test or owner.name)}.",
        )


def stacks_of(crash: Crash) -> list[tuple[str, str]]:
    """Returns the title and text of each of the crash's stacks."""
    stacks = [
        (f"Python stack: {label(heading)}" if heading else "Python stack", stack)
        for heading, stack in by_process(crash.python_stack)
    ]
    stacks.append(("Native stack", crash.native_stack))
    return [(title, _shown(short_stack(stack))) for title, stack in stacks if stack]


def _message(test: TestResult) -> str:
    """Returns the message, unless the test's row or its traceback shows it well."""
    message = test.message.strip()
    if len(message) <= _SHORT_MESSAGE and "\n" not in message:
        return message if test.reason and message not in test.detail else ""
    helps = test.detail.count("\n") > _LINES_IN_VIEW and "Traceback (most recent" not in message
    lines = message[:_LONGEST_TEXT].splitlines()
    if not test.reason and len(lines[0]) <= _SHORT_MESSAGE:
        del lines[0]  # The row shows it.
    return message if helps or any(line.strip() not in test.detail for line in lines) else ""


def _earlier_tries(test: TestResult, shown: list[str]) -> list[tuple[str, str]]:
    """Returns what each earlier try adds to the texts that are shown before it."""
    seen = {_ADDRESS.sub("", text.strip()) for text in shown}
    if test.outcome != "flaky":
        seen.add(_ADDRESS.sub("", test.message.strip()))
    parts = []
    for number, earlier in enumerate(test.earlier, 1):
        texts = {
            _ADDRESS.sub("", text.strip()): text for text in (earlier.message, earlier.detail, earlier.output)
        }
        new = "\n\n".join(text for key, text in texts.items() if key and key not in seen)
        seen |= texts.keys()
        parts.append((f"Try {number}: {earlier.outcome}", new or "The same as above."))
    return parts


def _shown(text: str) -> str:
    return short_paths(readable(ends(text, _LONGEST_TEXT))).strip("\n")


def _file_size(size: int) -> str:
    unit, scale = ("GB", 1e9) if size >= 1e9 else ("MB", 1e6) if size >= 1e6 else ("kB", 1e3)
    return f"{size / scale:,.1f} {unit}"
