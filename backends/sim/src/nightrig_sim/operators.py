"""Which aten operators the device implements, and how."""

import functools
import re
from typing import Any

import torch

_C: Any = torch._C

DESCRIPTIONS = (
    "_reshape_alias",
    "as_strided",
    "is_set_to",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
)
"""Their CPU kernels never touch a tensor's memory, so they serve any device."""

# torch's own generic kernels are right for these: they edit descriptions, or return CPU tensors.
_GENERIC = re.compile(
    r"(as_strided|detach|squeeze|t|transpose|unsqueeze)_$|_unsafe_view|unsafe_split|sym_|_nested_|_sparse_"
    r"|.*_overrideable|_pack_padded_sequence|_has_same_storage_numel|is_same_size|is_pinned|_pin_memory"
)


def _registered(key: str) -> set[str]:
    return {name[6:] for name in _C._dispatch_get_registrations_for_dispatch_key(key) if name[:6] == "aten::"}


def handle(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return _C._dispatch_find_schema_or_throw(f"aten::{packet}", overload)


def has_out_argument(name: str) -> bool:
    return any(argument.is_out for argument in handle(name).schema().arguments)


@functools.cache
def computing() -> frozenset[str]:
    """The operators, such as `add.Tensor`, that run as one kernel, and so can be given a fault."""
    names = _registered("CPU") | _registered("CompositeExplicitAutograd")
    names |= _registered("CompositeExplicitAutogradNonFunctional")
    names -= _registered("CompositeImplicitAutograd") | set(DESCRIPTIONS)
    return frozenset(
        name
        for name in names
        if not _GENERIC.match(name.partition(".")[0]) and not handle(name).schema()._is_view_op()
    )
