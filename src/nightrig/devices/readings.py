"""Reads facts about chips from this host's files and commands, as a device's profile describes them."""

import re
import subprocess
from pathlib import Path

from nightrig.errors import ConfigError
from nightrig.values.base import Value
from nightrig.values.device import Reading

_COMMAND_SECONDS = 30


class Chip(Value, frozen=True):
    id: str
    problem: str = ""
    """Why the chip cannot be used now. It is empty if the chip can be used."""
    busy: bool = False
    """Whether the problem is only that another program uses the chip."""


def matches(reading: Reading, text: str, chip: str = "") -> list[str]:
    """Returns the first group of every match in `text`, or the whole match if the pattern has no group."""
    try:
        pattern = re.compile(reading.pattern.replace("{chip}", re.escape(chip)), re.MULTILINE)
    except re.error as error:
        raise ConfigError(f"a device profile's pattern {reading.pattern!r} is wrong: {error}") from None
    return [(match[min(1, pattern.groups)] or "").strip() for match in pattern.finditer(text)]


class HostReader:
    """Reads the host once: each command runs a single time, however many chips are asked about."""

    def __init__(self) -> None:
        self._outputs: dict[tuple[str, ...], str] = {}
        self.failures: list[str] = []

    def output(self, command: tuple[str, ...]) -> str:
        if command not in self._outputs:
            self._outputs[command] = self._run(command)
        return self._outputs[command]

    def values(self, reading: Reading | None, chip: str = "") -> list[str]:
        if reading is None:
            return []
        text = self._read(reading.file.replace("{chip}", chip)) if reading.file else ""
        if not text:
            text = self.output(tuple(word.replace("{chip}", chip) for word in reading.command))
        return matches(reading, text, chip)

    def _read(self, file: str) -> str:
        try:
            return Path(file).read_text("utf-8-sig", "replace")
        except OSError as error:
            self.failures.append(f"cannot read {file}: {error.strerror}")
            return ""

    def _run(self, command: tuple[str, ...]) -> str:
        if not command:
            return ""
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                timeout=_COMMAND_SECONDS,
            )
        except OSError as error:
            self.failures.append(f"cannot run {command[0]}: {error.strerror}")
            return ""
        except subprocess.TimeoutExpired:
            self.failures.append(f"{command[0]} did not answer in {_COMMAND_SECONDS} s")
            return ""
        if done.returncode:
            self.failures.append(f"{command[0]} failed: {' '.join(done.stdout.split())[:300]}")
        return done.stdout
