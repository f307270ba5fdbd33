"""A recording as plain values, whichever tool wrote it, with its limits and the checks that readers share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_BYTES = 1 << 30
"""The largest size of a recording's JSON. Tensor files do not count."""

MAX_CALLS = 1_000_000
MAX_NESTING = 8
MAX_DIMENSIONS = 64
MAX_ELEMENTS = 1 << 31
"""The most elements in all the tensors of one call. A larger call is reported and not run."""

Number = int | float


class MalformedRecording(Exception):
    """Part of a recording is invalid. The reader that catches this adds the file and the line or key."""


class Unreplayable(Exception):
    """One call cannot be checked. This says nothing about the device or the other calls."""


@dataclass(frozen=True)
class RecordedTensor:
    """A tensor whose contents are in `values`, `file` or `quantiles`, without dimensions of stride 0."""

    dtype: str
    shape: tuple[int, ...]
    device: str = ""
    """The device type, or empty if it is not known."""
    strides: tuple[int, ...] | None = None
    offset: int = 0
    requires_grad: bool = False
    values: tuple[Number, ...] | None = None
    file: Path | None = None
    quantiles: tuple[Number, ...] = ()
    extremes: tuple[Number, ...] = ()
    ascending: bool = False

    @property
    def span(self) -> int:
        """The number of storage elements from the tensor's first element to its last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class NamedValue:
    """A dtype, layout, memory format or device. The kind `opaque` is a value that was not recorded."""

    kind: str
    name: str


@dataclass(frozen=True)
class RecordedCall:
    name: str
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    phase: str = "forward"
    where: str = ""
    upstream: tuple[RecordedTensor, ...] = ()
    """Gradients of the outputs. If there are any, the call's backward pass is what gets checked."""

    def leaves(self) -> Iterator[Any]:
        return leaves([self.args, list(self.kwargs.values()), self.upstream])

    def tensors(self) -> list[RecordedTensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, RecordedTensor)]

    def devices(self) -> set[str]:
        """Returns the device types that the call used, with "" for one that is not known."""
        named = {
            leaf.name for leaf in self.leaves() if isinstance(leaf, NamedValue) and leaf.kind == "device"
        }
        unknown = {"" for leaf in self.leaves() if isinstance(leaf, NamedValue) and leaf.kind == "opaque"}
        return named | unknown | {tensor.device for tensor in self.tensors()}


@dataclass(frozen=True)
class Recording:
    calls: tuple[RecordedCall, ...]
    digest: str
    truncated: bool = False

    @property
    def mixed(self) -> bool:
        """Whether the program used an accelerator. If so, what it kept on the CPU stays there in a replay."""
        return any(tensor.device not in ("", "cpu") for call in self.calls for tensor in call.tensors())


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def expect(value: Any, kind: Any, what: str) -> Any:
    """Returns `value`, or raises MalformedRecording if it is not an instance of `kind`."""
    if not isinstance(value, kind):
        raise MalformedRecording(f"{what} is missing or of the wrong type")
    return value


def numbers(value: Any, what: str) -> tuple[Number, ...]:
    return tuple(expect(item, Number, f"an item of {what}") for item in expect(value, list, what))


def sizes(value: Any, what: str) -> tuple[int, ...]:
    found = tuple(expect(value, list, what))
    if len(found) > MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < 1 << 63 for size in found):
        raise MalformedRecording(f"{what} must be at most {MAX_DIMENSIONS} whole numbers, none negative")
    return found


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise MalformedRecording(f"arguments are nested more than {MAX_NESTING} deep")


def file_in(folder: Path, name: Any) -> Path:
    """Returns the path of a tensor file, which must be directly in `folder` after links are resolved."""
    if not expect(name, str, "a tensor's file name").isprintable() or len(name.encode()) > 255:
        raise MalformedRecording(f"{name[:80]!r} is not a file name")
    path = Path(folder, name).resolve()
    if path.parent != folder:
        raise MalformedRecording(f"the tensor file {name!r} is outside {folder}")
    if not path.is_file():
        raise MalformedRecording(
            f"the tensor file {name!r} is missing from {folder}; copy the whole recording"
        )
    return path
