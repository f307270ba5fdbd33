"""A recording as plain values, whichever tool wrote it, and the limits on one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_BYTES = 1 << 30
"""Of the JSON, without tensor files."""

MAX_CALLS = 1_000_000
MAX_NESTING = 8
MAX_DIMENSIONS = 64
MAX_ELEMENTS = 1 << 31
"""Of all the tensors of one call. A larger call is reported and not run."""

Number = int | float


class Malformed(Exception):
    """Raised without a position; the reader that catches it knows the file and the line or key."""


class Unreplayable(Exception):
    """One call cannot be checked, which says nothing about the device or the other calls."""


@dataclass(frozen=True)
class Tensor:
    """The contents are `values`, `file` or `quantiles`, and leave out dimensions whose stride is 0."""

    dtype: str
    shape: tuple[int, ...]
    device: str = ""
    """Its type, if known."""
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
        """The elements of storage from the first to the last."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape)
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


@dataclass(frozen=True)
class Named:
    """A dtype, layout, memory format or device; or, of kind `opaque`, something that was not kept."""

    kind: str
    name: str


@dataclass(frozen=True)
class Call:
    name: str
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    phase: str = "forward"
    where: str = ""
    upstream: tuple[Tensor, ...] = ()
    """With these gradients of its outputs, the call stands for its own backward pass."""

    def leaves(self) -> Iterator[Any]:
        return leaves([self.args, list(self.kwargs.values()), self.upstream])

    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, Tensor)]

    def devices(self) -> set[str]:
        """Their types, with "" for one that is not known."""
        named = {leaf.name for leaf in self.leaves() if isinstance(leaf, Named) and leaf.kind == "device"}
        unknown = {"" for leaf in self.leaves() if isinstance(leaf, Named) and leaf.kind == "opaque"}
        return named | unknown | {tensor.device for tensor in self.tensors()}


@dataclass(frozen=True)
class Recording:
    calls: tuple[Call, ...]
    digest: str
    truncated: bool = False

    @property
    def mixed(self) -> bool:
        """Whether the program used an accelerator, so that what it kept on the CPU must stay there."""
        return any(tensor.device not in ("", "cpu") for call in self.calls for tensor in call.tensors())


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def expect(value: Any, kind: Any, what: str) -> Any:
    if not isinstance(value, kind):
        raise Malformed(f"{what} is missing or of the wrong type")
    return value


def numbers(value: Any, what: str) -> tuple[Number, ...]:
    return tuple(expect(item, Number, f"an item of {what}") for item in expect(value, list, what))


def sizes(value: Any, what: str) -> tuple[int, ...]:
    found = tuple(expect(value, list, what))
    if len(found) > MAX_DIMENSIONS or not all(type(size) is int and 0 <= size < 1 << 63 for size in found):
        raise Malformed(f"{what} must be at most {MAX_DIMENSIONS} whole numbers, none negative")
    return found


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Malformed(f"arguments are nested more than {MAX_NESTING} deep")


def file_in(folder: Path, name: Any) -> Path:
    """`folder` is a real path, so a link at any level that leads elsewhere is refused."""
    if not expect(name, str, "a tensor's file name").isprintable() or len(name.encode()) > 255:
        raise Malformed(f"{name[:80]!r} is not a file name")
    path = Path(folder, name).resolve()
    if path.parent != folder:
        raise Malformed(f"the tensor file {name!r} is outside {folder}")
    if not path.is_file():
        raise Malformed(f"the tensor file {name!r} is missing from {folder}; copy the whole recording")
    return path
