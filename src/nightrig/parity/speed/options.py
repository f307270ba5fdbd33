"""The settings of a speed run. They are variables, so that a suite can set them."""

import os
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from nightrig.parity import modes, settings
from nightrig.parity.exits import UsageError
from nightrig.parity.speed import workloads

Workloads = dict[str, Callable[[], tuple[Any, ...]]]
DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Options:
    device: str
    workloads: Workloads
    mode: str = modes.EAGER
    dtype: torch.dtype = torch.float32
    against: str = "cpu"
    max_slowdown: float | None = None

    @classmethod
    def from_environment(cls) -> "Options":
        mode = choice("MODE", (modes.EAGER, "compile"))
        return cls(
            device=settings.device(),
            workloads=selected(variable("FILE"), variable("ONLY")),
            mode=mode,
            dtype=getattr(torch, choice("DTYPE", DTYPES)),
            against=choice("AGAINST", ("cpu", "last", modes.EAGER, "compile")),
            max_slowdown=percentage(variable("MAX_SLOWDOWN")),
        )


def variable(name: str) -> str:
    return os.environ.get(f"NIGHTRIG_SPEED_{name}", "").strip()


def refuse(name: str, problem: str) -> UsageError:
    return UsageError(f"--{name.lower().replace('_', '-')} (NIGHTRIG_SPEED_{name}): {problem}")


def choice(name: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    value = variable(name) or choices[0]
    if value not in choices and not (value.startswith("compile:") and "compile" in choices):
        raise refuse(name, f"{value!r} is not one of {', '.join(choices)}")
    return value


def percentage(text: str) -> float | None:
    if not text:
        return None
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)? ?%", text):
        raise refuse("MAX_SLOWDOWN", f"write a percentage such as 10%, not {text!r}")
    return float(text[:-1]) / 100


def selected(file: str, only: str) -> Workloads:
    if file and not Path(file).is_file():
        raise refuse("FILE", f"{file} does not exist")
    try:
        names = runpy.run_path(file) if file else vars(workloads)
    except Exception as error:
        raise refuse("FILE", f"{file} raised {type(error).__name__}: {error}") from None
    found = {name[5:]: value for name, value in names.items() if name.startswith("time_") and callable(value)}
    if not found:
        raise refuse("FILE", f"{file} defines no function named time_NAME")
    patterns = only.replace(",", " ").split() or ["*"]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in found):
            raise refuse("ONLY", f"{pattern!r} matches none of {', '.join(found)}")
    return {name: make for name, make in found.items() if any(fnmatchcase(name, each) for each in patterns)}
