"""Lists the aten operators and the collectives that the device implements, and looks them up by name."""

import functools
import re
from typing import Any

import torch

_C: Any = torch._C

METADATA_ONLY = (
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
"""The CPU kernels of these operators never touch a tensor's memory, so they work for any device."""

COLLECTIVES = {
    "all_gather": (
        "allgather_",
        "_allgather_base_",
        "allgather_coalesced_",
        "allgather_into_tensor_coalesced_",
    ),
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "barrier": ("barrier",),
    "broadcast": ("broadcast_",),
    "gather": ("gather_",),
    "recv": ("recv_", "recv_any_source_"),
    "reduce": ("reduce_",),
    "reduce_scatter": ("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
    "scatter": ("scatter_",),
    "send": ("send",),
}
"""Each collective of torch.distributed, and the c10d operators that are its forms."""

WITHOUT_RESULT = ("distributed.barrier", "distributed.recv", "distributed.send")
"""gloo does not say when these have written a result, so a fault cannot change one."""

# torch's own generic kernels are right for these: they edit metadata, or return CPU tensors.
_GENERIC = re.compile(
    r"(as_strided|detach|squeeze|t|transpose|unsqueeze)_$|_unsafe_view|unsafe_split|sym_|_nested_|_sparse_"
    r"|.*_overrideable|_pack_padded_sequence|_has_same_storage_numel|is_same_size|is_pinned|_pin_memory"
)


def _registered(key: str) -> set[str]:
    return {name[6:] for name in _C._dispatch_get_registrations_for_dispatch_key(key) if name[:6] == "aten::"}


def overload(name: str) -> Any:
    """Returns the member of `torch.ops.aten` for a name such as `add.Tensor`."""
    packet, _, overload_name = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload_name or "default")


def handle(name: str) -> Any:
    """Returns the dispatcher's handle for an operator, which is quicker to get than its `overload`."""
    packet, _, overload_name = name.partition(".")
    return _C._dispatch_find_schema_or_throw(f"aten::{packet}", overload_name)


def has_out_argument(name: str) -> bool:
    return any(argument.is_out for argument in handle(name).schema().arguments)


@functools.cache
def computing() -> frozenset[str]:
    """Returns the operators, such as `add.Tensor`, that run as one kernel, and so can be given a fault."""
    names = _registered("CPU") | _registered("CompositeExplicitAutograd")
    names |= _registered("CompositeExplicitAutogradNonFunctional")
    names -= _registered("CompositeImplicitAutograd") | set(METADATA_ONLY)
    return frozenset(
        name
        for name in names
        if not _GENERIC.match(name.partition(".")[0]) and not handle(name).schema()._is_view_op()
    )
