"""Parses and applies the faults that NIGHTRIG_SIM_FAULTS or `planted` puts on operators and collectives."""

import contextlib
import ctypes
import dataclasses
import difflib
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from nightrig_sim import device, operators

GARBAGE = 77
KINDS = ("scale", "element", "nan", "missing", "segfault", "hang", "poison", "mixed", "fallback", "slow")
_CHANGE_RESULTS = ("scale", "element", "nan")
_WHEN = ("backward", "noncontiguous", "compiled")


@dataclasses.dataclass(frozen=True)
class Fault:
    """One entry of the list of faults, such as `scale:gelu:by=1.1`."""

    kind: str
    operators: frozenset[str]
    by: float = 1.01
    seconds: float = 0.01
    when: str = ""
    chip: int | None = None
    rank: int | None = None
    dtype: torch.dtype | None = None

    def applies(self, arguments: dict[Any, Any]) -> bool:
        if self.chip is not None and self.chip != device._chip():
            return False
        if self.rank is not None and self.rank != _rank():
            return False
        tensors = tensors_in(arguments.values())
        if self.dtype and self.dtype not in (arguments.get("dtype"), *(tensor.dtype for tensor in tensors)):
            return False
        if self.when == "backward":
            return torch._C._current_graph_task_id() != -1
        if self.when == "noncontiguous":
            return not all(tensor.is_contiguous() for tensor in tensors)
        return self.when != "compiled" or _in_traced_graph()

    def before(self, name: str, arguments: dict[Any, Any]) -> None:
        """Raises, warns, crashes or waits, before the operator runs."""
        operator = name if name.startswith("distributed.") else f"aten::{name}"
        if self.kind == "missing":
            raise NotImplementedError(f"Could not run '{operator}' with arguments from the 'sim' backend.")
        if self.kind == "poison":
            state.poisoned = True
            raise RuntimeError(f"SIM FATAL: {operator} raised a simulated device error")
        if self.kind == "mixed" and any(tensor.is_cpu for tensor in tensors_in(arguments.values())):
            raise mixed_devices(name)
        if self.kind == "fallback":
            warnings.warn(
                f"CAUTION: The operator '{operator}' is not currently supported on the sim backend"
                " and will fall back to run on the CPU.",
                stacklevel=4,
            )
        if self.kind == "segfault":
            ctypes.string_at(0)
        if self.kind == "slow":
            time.sleep(self.seconds)
        while self.kind == "hang":
            time.sleep(3600)

    def after(self, outputs: list[Tensor]) -> None:
        """Changes the operator's outputs in place."""
        floating = [output for output in outputs if output.is_floating_point() or output.is_complex()]
        if self.kind == "scale":
            for output in floating:
                output.mul_(self.by)
        elif self.kind == "nan" and floating:
            _middle(floating[0]).fill_(math.nan)
        elif self.kind == "element" and floating:
            finite = floating[0].nan_to_num(0, 0, 0)
            _middle(floating[0]).copy_(_middle(finite) + 1 + finite.abs().max() / 2)
        elif self.kind == "element" and outputs:
            _middle(outputs[0]).bitwise_xor_(True)


class FaultState:
    """The planted faults. All threads share them, since torch runs the backward pass in its own thread."""

    def __init__(self) -> None:
        self.by_operator: dict[str, tuple[Fault, ...]] = {}
        self.poisoned = False


state = FaultState()


def active(name: str, arguments: dict[Any, Any]) -> tuple[Fault, ...]:
    return tuple(fault for fault in state.by_operator.get(name, ()) if fault.applies(arguments))


def plant(text: str) -> None:
    by_operator = state.by_operator.copy()
    for entry in filter(None, map(str.strip, text.split(","))):
        try:
            fault = _parse(entry)
        except ValueError as error:
            raise ValueError(f"bad simulated fault {entry!r}: {error}") from None
        for name in fault.operators:
            by_operator[name] = (*by_operator.get(name, ()), fault)
    state.by_operator = by_operator


@contextlib.contextmanager
def planted(faults: str) -> Iterator[None]:
    """Adds faults, written as in NIGHTRIG_SIM_FAULTS, for a block. Poisoning ends with the block too."""
    before = state.by_operator, state.poisoned
    plant(faults)
    try:
        yield
    finally:
        state.by_operator, state.poisoned = before


def mixed_devices(name: str) -> RuntimeError:
    return RuntimeError(
        "Expected all tensors to be on the same device, but found at least two devices, sim:0 and cpu!"
        f" (in aten::{name})"
    )


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """Returns the tensors among the values, and in lists of any depth."""
    found = []
    for value in values:
        if isinstance(value, list):
            found += tensors_in(value)
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _rank() -> int | None:
    """Returns this process's rank in the default process group, or None while it has no group."""
    dist = torch.distributed
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else None


def _middle(tensor: Tensor) -> Tensor:
    return tensor[tuple(size // 2 for size in tensor.shape)]


def _in_traced_graph() -> bool:
    """Returns whether code from torch.fx is running, which is how torch.compile and make_fx run graphs."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<eval_with_key>"):
        frame = frame.f_back
    return frame is not None


def _parse(entry: str) -> Fault:
    kind, *rest = (part.strip() for part in entry.replace("aten::", "").split(":"))
    if not rest or not rest[0]:
        raise ValueError("write KIND:OPERATOR[:key=value...], such as scale:gelu:by=1.1")
    _choose("kind", kind, KINDS)
    own = {"scale": ("by",), "slow": ("seconds",)}.get(kind, ())
    options: dict[str, Any] = {}
    for option in rest[1:]:
        key, _, value = (part.strip() for part in option.partition("="))
        _choose("key", key, (*own, "when", "chip", "rank", "dtype"))
        if key in options:
            raise ValueError(f"{key} is given twice")
        options[key] = _OPTIONS[key](value)
    names = _operators(rest[0].removeprefix("aten."))
    if kind in _CHANGE_RESULTS and not names.isdisjoint(operators.WITHOUT_RESULT):
        raise ValueError(
            f"{kind} cannot change the result of {rest[0]}: name all_reduce or another collective"
        )
    return Fault(kind, names, **options)


def _operators(name: str) -> frozenset[str]:
    """Returns the overloads that a name stands for: `add` means all of them, and those of `add_` too.

    A collective is written `all_reduce` or `distributed.all_reduce`. Plain `gather` and `scatter` are aten's.
    """
    collective = name.removeprefix("distributed.")
    if collective != name or (name in operators.COLLECTIVES and not hasattr(torch.ops.aten, name)):
        return frozenset({f"distributed.{_choose('collective', collective, tuple(operators.COLLECTIVES))}"})
    known = operators.computing()
    if "." in name:
        found = known & {name.removesuffix(".default")}
    else:
        found = frozenset(other for other in known if other.partition(".")[0] in (name, f"{name}_"))
        # Of `linear`, only `linear.out` is a kernel. A fault there would never take effect, so refuse it.
        if all(map(operators.has_out_argument, found)):
            found = frozenset()
    if found:
        return found
    close = difflib.get_close_matches(
        name, {other.partition(".")[0] for other in (*known, *operators.COLLECTIVES)}
    )
    hint = f" Close names: {', '.join(close)}." if close else ""
    if hasattr(torch.ops.aten, name):
        raise ValueError(f"aten::{name} is a view or is made of other operators: name one of those.{hint}")
    raise ValueError(f"there is no operator aten::{name}.{hint}")


def _choose(what: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{what} {value!r} is not one of {', '.join(choices)}")
    return value


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError("seconds must be a number, 0 or more")
    return float(text)


def _whole_number(key: str, text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{key} must be a whole number, 0 or more")
    return int(text)


def _dtype(text: str) -> torch.dtype:
    dtype = vars(torch).get(text.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{text!r} is not a dtype, such as float16")
    return dtype


_OPTIONS: dict[str, Callable[[str], object]] = {
    "by": float,
    "seconds": _seconds,
    "when": lambda text: _choose("when", text, _WHEN),
    "chip": lambda text: _whole_number("chip", text),
    "rank": lambda text: _whole_number("rank", text),
    "dtype": _dtype,
}
