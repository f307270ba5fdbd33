"""Settings, which come from the environment so that a suite's `env` and a shell give them alike."""

import os
import zlib
from collections.abc import Collection
from pathlib import Path


class SettingError(ValueError):
    pass


def device() -> str:
    """The device under test. It is the CPU only when the CPU is named."""
    import torch

    if name := os.environ.get("NIGHTRIG_DEVICE", "").strip():
        try:
            return str(torch.device(name))
        except RuntimeError:
            raise SettingError(
                f"NIGHTRIG_DEVICE: torch knows no {name!r}; is its backend installed?"
            ) from None
    if torch.accelerator.is_available():
        return str(torch.accelerator.current_accelerator())
    raise SettingError("torch sees no accelerator; set NIGHTRIG_DEVICE to a device, such as npu or cuda:1")


def seed(purpose: str = "") -> int:
    """Each purpose has its own seed, so that a test draws the same inputs whichever others run."""
    return zlib.crc32(purpose.encode(), number("NIGHTRIG_SEED", 0, least=0) % 2**32)


def artifacts() -> Path:
    folder = Path(os.environ.get("NIGHTRIG_ARTIFACTS") or "parity-artifacts")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def number(variable: str, default: int, least: int = 1) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal() or int(text) < least:
        raise SettingError(f"{variable}: {text!r} is not a whole number of at least {least}")
    return int(text)


def words(variable: str, choices: Collection[str] = ()) -> tuple[str, ...]:
    """A list, separated by commas or spaces; empty if the variable is."""
    given = tuple(dict.fromkeys(os.environ.get(variable, "").replace(",", " ").split()))
    for word in given:
        if choices and word not in choices:
            raise SettingError(f"{variable}: {word!r} is not one of {', '.join(choices)}")
    return given
