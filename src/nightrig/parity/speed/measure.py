"""Measures the workloads that the NIGHTRIG_SPEED_* variables select, and keeps the table of their speeds."""

import json
import math
import os
import re
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

from nightrig.agent import contract
from nightrig.parity import backend, modes, settings
from nightrig.parity.calls import Call, Placement, named_tensors, random_like, returned
from nightrig.parity.checking import describe_error
from nightrig.parity.exits import ParityError, ParityExitCode, UsageError, printable, say
from nightrig.parity.rule import dtype_name
from nightrig.parity.speed import workloads
from nightrig.parity.speed.timing import MAX_BATCH, RelativeSpeed, TimedWork, TimeEstimate, take_samples

Workloads = dict[str, Callable[[], tuple[Any, ...]]]
DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class SpeedOptions:
    """The settings of a speed run. They come from variables, so that a suite can set them."""

    device: str
    workloads: Workloads
    mode: str = modes.EAGER
    dtype: torch.dtype = torch.float32
    against: str = "cpu"
    max_slowdown: float | None = None

    @classmethod
    def from_environment(cls) -> "SpeedOptions":
        mode = _choice("MODE", (modes.EAGER, "compile"))
        return cls(
            device=settings.device(),
            workloads=selected(_variable("FILE"), _variable("ONLY")),
            mode=mode,
            dtype=getattr(torch, _choice("DTYPE", DTYPES)),
            against=_choice("AGAINST", ("cpu", "last", modes.EAGER, "compile")),
            max_slowdown=percentage(_variable("MAX_SLOWDOWN")),
        )


def _variable(name: str) -> str:
    return os.environ.get(f"NIGHTRIG_SPEED_{name}", "").strip()


def _setting_error(name: str, problem: str) -> UsageError:
    return UsageError(f"--{name.lower().replace('_', '-')} (NIGHTRIG_SPEED_{name}): {problem}")


def _choice(name: str, choices: tuple[str, ...]) -> str:
    """Returns the variable's value, which must be one of `choices`. The first is the default."""
    value = _variable(name) or choices[0]
    if value not in choices and not (value.startswith("compile:") and "compile" in choices):
        raise _setting_error(name, f"{value!r} is not one of {', '.join(choices)}")
    return value


def percentage(text: str) -> float | None:
    if not text:
        return None
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)? ?%", text):
        raise _setting_error("MAX_SLOWDOWN", f"write a percentage such as 10%, not {text!r}")
    return float(text[:-1]) / 100


def selected(file: str, only: str) -> Workloads:
    """Returns the workloads of `file`, or the default ones, whose names match the globs in `only`."""
    if file and not Path(file).is_file():
        raise _setting_error("FILE", f"{file} does not exist")
    try:
        names = runpy.run_path(file) if file else vars(workloads)
    except Exception as error:
        raise _setting_error("FILE", f"{file} raised {type(error).__name__}: {error}") from None
    found = {
        name.removeprefix("time_"): value
        for name, value in names.items()
        if name.startswith("time_") and callable(value)
    }
    if not found:
        raise _setting_error("FILE", f"{file} defines no function named time_NAME")
    patterns = only.replace(",", " ").split() or ["*"]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in found):
            raise _setting_error("ONLY", f"{pattern!r} matches none of {', '.join(found)}")
    return {name: make for name, make in found.items() if any(fnmatchcase(name, each) for each in patterns)}


COLUMNS = ["workload", "ms", "spread", "against", "its ms", "relative speed", "range", "verdict"]


@dataclass(frozen=True)
class SpeedRow:
    """One workload's time and its reference's, as a row of the table."""

    name: str
    own: TimeEstimate
    against: str
    reference: TimeEstimate | None

    @property
    def relative(self) -> RelativeSpeed | None:
        return RelativeSpeed.of(self.own, self.reference) if self.reference else None

    def exceeds(self, slowdown: float | None) -> bool:
        return slowdown is not None and self.relative is not None and self.relative.exceeds(slowdown)

    def cells(self) -> list[str]:
        start = [self.name, f"{self.own.seconds * 1000:.4g}", f"{self.own.spread:.1%}", self.against]
        if self.reference is None or (relative := self.relative) is None:
            return [*start, "", "", "", "no earlier run"]
        figures = f"{relative.speed:.2f}x", f"{relative.low:.2f} to {relative.high:.2f}"
        return [*start, f"{self.reference.seconds * 1000:.4g}", *figures, relative.verdict]


def _title(device: str) -> str:
    return f"Speed on {device}"


def rows_in(folder: Path, device: str) -> dict[str, list[str]]:
    """Returns the device's rows from the tables in `folder`, by name."""
    rows: dict[str, list[str]] = {}
    for path in sorted(folder.glob("*.table.json")):
        try:
            table = json.loads(path.read_bytes())
            if table["title"] == _title(device):
                rows |= {
                    row[0]: [row[table["columns"].index(each)] for each in COLUMNS] for row in table["rows"]
                }
        except (ValueError, KeyError, TypeError, IndexError) as error:
            raise UsageError(f"{path} is not a table that nightrig wrote: {error!r}") from None
    return rows


def earlier_estimate(folder: Path, device: str, name: str) -> TimeEstimate | None:
    """Returns the time that an earlier run's table gives for the row `name`, if it has one."""
    if (cells := rows_in(folder, device).get(name)) is None:
        return None
    try:
        found = TimeEstimate(float(cells[1]) / 1000, float(cells[2].removesuffix("%")) / 100)
    except (ValueError, TypeError, AttributeError):
        found = None
    if found is None or not (0 < found.seconds < math.inf and 0 <= found.spread < 100):
        raise UsageError(f"{folder}: the row {name!r} does not contain a valid time and spread")
    return found


def as_text(rows: list[list[str]]) -> str:
    lines = [COLUMNS, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


DIRECTIONS = ("forward", "backward")


def measure(name: str, direction: str, options: SpeedOptions) -> SpeedRow:
    """Measures a workload in one direction and adds it to the table.

    A slowdown beyond the limit is measured again, and the second result counts.
    """
    row = _measure(name, direction, options)
    if row.exceeds(options.max_slowdown):
        row = _measure(name, direction, options)
    if folder := os.environ.get("NIGHTRIG_ARTIFACTS"):
        # Keep the existing rows, which another process may have written before a crash.
        rows = rows_in(Path(folder), options.device) | {row.name: row.cells()}
        settings.write_table("speed", _title(options.device), COLUMNS, list(rows.values()))
    return row


def slowdown_message(row: SpeedRow, options: SpeedOptions) -> str:
    """Describes a slowdown that exceeds the limit, or returns ""."""
    if not row.exceeds(options.max_slowdown):
        return ""
    name, own, _, against, reference, speed, span, _ = row.cells()
    return (
        f"{name} takes {own} ms, against {reference} ms ({against}): {speed} the speed ({span} with noise), "
        f"which exceeds the allowed slowdown of {options.max_slowdown:.0%}"
    )


@backend.cpu_side()
def _measure(name: str, direction: str, options: SpeedOptions) -> SpeedRow:
    label = f"{name} {direction} {dtype_name(options.dtype)} {options.mode}"
    call = _call(name, options)
    placements = [(options.device, options.mode)]
    if options.against != "last":
        placements.append(
            ("cpu", modes.EAGER) if options.against == "cpu" else (options.device, options.against)
        )
    backward = direction == "backward"
    counts = contract.current().fallback_counts()
    with torch.set_grad_enabled(backward):
        own, *others = map(
            TimeEstimate.of, take_samples([_work(call, *placement, backward) for placement in placements])
        )
    if fallbacks := contract.current().fallbacks_since(counts):
        say(f"{label} ran these operators on the CPU: {', '.join(fallbacks)}")
    if others:
        return SpeedRow(label, own, options.against, others[0])
    previous = os.environ.get("NIGHTRIG_PREVIOUS")
    return SpeedRow(
        label, own, "last run", earlier_estimate(Path(previous), options.device, label) if previous else None
    )


def _call(name: str, options: SpeedOptions) -> Call:
    def cast(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().to(options.dtype).requires_grad_()
        return value.to(options.dtype) if isinstance(value, torch.nn.Module) else value

    torch.manual_seed(0)
    return Call(name, lambda function, *inputs: function(*inputs), list(map(cast, options.workloads[name]())))


def _work(call: Call, device: str, mode: str, backward: bool) -> TimedWork:
    """Prepares a call for timing. For the backward direction, the forward passes are not timed."""
    on_device = partial(backend.device_side, device)
    function = modes.prepare(call.function, mode)
    backend.open_device(device)
    with on_device():
        args, _ = Placement(device).arguments(call, gradients=backward)
    inputs = [tensor for _, tensor in named_tensors(args, {}) if tensor.requires_grad]

    def outputs() -> list[torch.Tensor]:
        with on_device():
            return [tensor for _, tensor in returned(function(*args)) if tensor.requires_grad]

    gradients = random_like(outputs()) if backward else []
    if backward and not gradients:
        raise NoGradient(f"{call.name} has no gradient")
    with on_device():
        upstream = [gradient.to(device) for gradient in gradients]

    def batch(count: int) -> Callable[[], object]:
        *earlier, last = (
            partial(torch.autograd.grad, outputs(), inputs, upstream, allow_unused=True)
            if backward
            else partial(function, *args)
            for _ in range(count)
        )

        def run() -> object:
            with on_device():
                for step in earlier:
                    step()
                return last()

        return run

    # A backend with its own way to synchronize may be lazy. It would compute a batch of equal calls once.
    may_be_lazy = device != "cpu" and "synchronize" in contract.current().terms
    return TimedWork(batch, partial(contract.current().synchronize, device), 1 if may_be_lazy else MAX_BATCH)


class NoGradient(Exception):
    """A workload has no backward pass to time."""


def run_speed(options: SpeedOptions) -> ParityExitCode:
    """Runs `parity speed`: measures every workload without pytest, and prints the table."""
    rows, problems = [], []
    for name, direction in product(options.workloads, DIRECTIONS):
        say(f"timing {name} {direction}")
        try:
            row = measure(name, direction, options)
        except NoGradient as reason:
            say(str(reason))
        except (ParityError, OSError):
            raise
        except Exception as error:
            problems.append(f"{name} {direction} failed: {describe_error(error)}")
        else:
            rows.append(row.cells())
            problems += filter(None, [slowdown_message(row, options)])
    print(as_text(rows), flush=True)
    for problem in problems:
        say(problem)
    return ParityExitCode.FAILED if problems else ParityExitCode.PASS
