"""Reads the checks' settings from environment variables, and writes tables to the artifacts folder."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from nightrig.agent import contract


class SettingError(ValueError):
    """An environment variable has an invalid value."""


def device() -> str:
    """Returns the device under test. It is the CPU only if NIGHTRIG_DEVICE says so."""
    try:
        torch = contract.current().load()
    except contract.ContractError as error:
        raise SettingError(str(error)) from None
    if name := os.environ.get("NIGHTRIG_DEVICE", "").strip():
        try:
            return str(torch.device(name))
        except RuntimeError:
            raise SettingError(
                f"NIGHTRIG_DEVICE: torch knows no {name!r}; is its backend installed?"
            ) from None
    with contextlib.suppress(Exception):  # It raises for a backend that cannot count its devices.
        if torch.accelerator.is_available():
            return str(torch.accelerator.current_accelerator())
    raise SettingError("torch sees no accelerator; set NIGHTRIG_DEVICE to a device, such as npu or cuda:1")


def seed(purpose: str = "") -> int:
    """Returns the seed for `purpose`, so that a test draws the same inputs whichever other tests run."""
    return zlib.crc32(purpose.encode(), number("NIGHTRIG_SEED", 0, least=0) % 2**32)


def artifacts() -> Path:
    """Creates and returns the folder for reproducers and tables."""
    folder = Path(os.environ.get("NIGHTRIG_ARTIFACTS") or "parity-artifacts")
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def number(variable: str, default: int, least: int = 1) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise SettingError(f"{variable}: {text!r} is not a whole number of at least {least}")
    return int(text)


def words(variable: str, choices: Collection[str] = ()) -> tuple[str, ...]:
    """Returns the distinct words of a variable, which are separated by commas or spaces."""
    given = tuple(dict.fromkeys(os.environ.get(variable, "").replace(",", " ").split()))
    for word in given:
        if choices and word not in choices:
            raise SettingError(f"{variable}: {word!r} is not one of {', '.join(choices)}")
    return given


def file_name(label: str) -> str:
    """Returns a test's label as a safe part of a file's name."""
    return re.sub(r"[^A-Za-z0-9_.-]", "_", label)[:200]


def table_path(file_stem: str) -> Path:
    return artifacts() / f"{file_stem}.table.json"


def write_table(
    file_stem: str, title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], **notes: object
) -> None:
    """Writes a table for the job's report to the artifacts folder. The report ignores `notes`."""
    table = {"title": title, "columns": columns, "rows": list(rows), **notes}
    overwrite(table_path(file_stem), json.dumps(table).encode())


def overwrite(path: Path, text: bytes) -> None:
    """Replaces a file's text in one write, so that a crash leaves the old text or the new one.

    It writes in place and pads with spaces. The sweep does this for every sample, and ext4 waits for the disk
    when a file is replaced or truncated.
    """
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
        file.write(text.ljust(os.fstat(file.fileno()).st_size))
