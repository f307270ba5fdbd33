"""Maps a name in a recording to a function, allowing only those that compute on their arguments."""

import re
from collections.abc import Callable
from typing import Any

import torch

from nightrig.parity.recording.recorded_calls import Unreplayable

DATA_TYPES = {"Tensor", "int", "SymInt", "float", "bool", "complex", "number", "Device", "Generator"}
OPTIONS = {
    *("approximate", "driver", "equation", "indexing", "interpolation", "mode", "norm", "ord", "p"),
    *("pad_mode", "padding", "padding_side", "reduce", "rounding_mode", "side", "UPLO"),
}
"""The only string arguments that an operator may take. None of them names a file or is printed."""

METHODS = {
    *("bfloat16", "bool", "byte", "char", "cpu", "double", "float", "half", "int", "long", "short"),
    *("__getitem__", "__setitem__", "__truediv__", "__itruediv__", "__rtruediv__", "__rdiv__", "__invert__"),
    *("__floordiv__", "__rfloordiv__", "__mod__", "__rmod__"),
}
"""Tensor methods that have no aten operator of their name."""


def resolve(name: str) -> Callable[..., Any]:
    """Returns the function for a recorded name. Raises Unreplayable if it is not allowed."""
    prefix, _, rest = name.partition(".")
    found = _RESOLVERS[prefix](rest) if prefix in _RESOLVERS and re.fullmatch(r"[\w.]+", rest, re.A) else None
    if not callable(found):
        raise Unreplayable(f"{name} is not among the operators that a recording may call")
    return found  # type: ignore[no-any-return]


def _aten(name: str) -> Any:
    """Returns an overload that the dispatcher serves.

    This excludes TorchScript's `save`, `warn` and so on.
    """
    packet, _, overload = name.partition(".")
    if f"aten::{packet}.{overload}".removesuffix(".default") not in _DISPATCHED:
        return None
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    return op if all(map(_is_data, op._schema.arguments)) else None


def _is_data(argument: Any) -> bool:
    kinds = set(re.findall(r"\w+", str(argument.type))) - {"Optional", "List"}
    return kinds <= DATA_TYPES or (kinds == {"str"} and argument.name in OPTIONS)


def _is_operator(packet: str) -> bool:
    return any(_aten(f"{packet}.{overload}") for overload in _overloads(packet))


def _overloads(packet: str) -> list[str]:
    return [
        schema.overload_name or "default"
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{packet}")
    ]


def _torch(name: str) -> Any:
    module, _, function = name.rpartition(".")
    if module not in ("", "fft", "linalg", "special") or not _is_operator(name.replace(".", "_")):
        return None
    return getattr(getattr(torch, module) if module else torch, function, None)


def _functional(name: str) -> Any:
    function = vars(torch.nn.functional).get(name)
    listed = torch.overrides.get_overridable_functions()[torch.nn.functional]
    return function if any(function is each for each in listed) or _is_operator(name) else None


def _method(name: str) -> Any:
    """Returns an allowed tensor method. `__radd__` and `__iadd__` are allowed because `add` is."""
    stems = {name, name.strip("_"), re.sub(r"^__[ir](\w+)__$", r"\1", name), re.sub(r"^__[ir]", "__", name)}
    allowed = name in METHODS or any(map(_is_operator, stems))
    return getattr(torch.Tensor, name, None) if allowed and name != "backward" else None


def _dumped_aten(name: str) -> Any:
    return getattr(torch.ops.aten, name) if _is_operator(name) else _aten(name)


_DISPATCHED = frozenset(torch._C._dispatch_get_all_op_names())
_RESOLVERS: dict[str, Callable[[str], Any]] = {
    "aten": _aten,
    "Aten": _dumped_aten,
    "Torch": _torch,
    "VF": lambda name: getattr(torch._VF, name, None) if _is_operator(name) else None,
    "Functional": _functional,
    "Tensor": _method,
}
