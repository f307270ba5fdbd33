"""Rewrites calls that make sense only on the device that recorded them.

Each device saves its own things for a backward pass (statistics, pooling indices, a workspace), and picks
its own attention kernel. Such a call is replayed as the public operator above it, and its backward call as
that operator's gradient, so that each side computes its own saved state.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nightrig.parity.recording.calls import Call, Tensor, Unreplayable
from nightrig.parity.recording.replay.operators import resolve

Arguments = dict[str, Any]

_PRIVATE = re.compile(
    r"_?(mkldnn|cudnn|miopen|thnn_fused)_.*|_embedding_bag_.*backward|_ctc_loss_backward"
    r"|_(flash|efficient)_attention_.*"
)
_DIFFERENTIATED = ("input", "self", "other", "weight", "bias", "query", "key", "value")


def portable(call: Call) -> Call:
    if not call.op.startswith("aten."):
        return call
    packet = call.op.split(".")[1]
    forward = packet.removesuffix("_backward")
    for pattern, rewrite in _REWRITES.items():
        if re.fullmatch(pattern, packet) and not call.op.endswith(("out", "grad_input")):
            given = by_name(call)
            try:
                public, extra = rewrite(forward, given)
            except (KeyError, AttributeError, IndexError) as error:
                raise Unreplayable(f"the arguments do not fit {call.op}: {error!r}") from None
            return _as_public(call, public, given | extra, backward=packet != forward)
    if _PRIVATE.fullmatch(packet):
        raise Unreplayable("it belongs to one vendor's library, or reads state that only its device can make")
    return _blocking(call)


def _blocking(call: Call) -> Call:
    """The program waited for such a copy later. A replay would read its result too soon."""
    if not by_name(call).get("non_blocking"):
        return call
    given = by_name(call) | {"non_blocking": False}
    args = tuple(given[name] for name in _parameters(call.op)[: len(call.args)])
    return replace(call, args=args, kwargs={name: given[name] for name in call.kwargs})


def by_name(call: Call) -> Arguments:
    return dict(zip(_parameters(call.op), call.args, strict=False)) | call.kwargs


def _parameters(op: str) -> list[str]:
    return [argument.name for argument in resolve(op)._schema.arguments]  # type: ignore[attr-defined]


def _as_public(call: Call, public: str, given: Arguments, *, backward: bool) -> Call:
    kwargs = {name: given[name] for name in _parameters(public) if name in given}
    upstream = [given[name] for name in given if name.startswith("grad") and isinstance(given[name], Tensor)]
    for name in _DIFFERENTIATED if backward else ():
        if isinstance(kwargs.get(name), Tensor):
            kwargs[name] = replace(kwargs[name], requires_grad=True)
    first = kwargs.pop(_parameters(public)[0], None)  # A keyword cannot be called `self`.
    return replace(call, op=public, args=(first,), kwargs=kwargs, upstream=tuple(upstream[:1]))


def _attention(forward: str, given: Arguments) -> tuple[str, Arguments]:
    grouped = given["query"].shape[-3] != given["key"].shape[-3]
    mask = given.get("attn_mask") or given.get("attn_bias")
    return "aten.scaled_dot_product_attention.default", {"attn_mask": mask, "enable_gqa": grouped}


def _batch_norm(forward: str, given: Arguments) -> tuple[str, Arguments]:
    return "aten.batch_norm.default", {
        "bias": given.get("bias", given["weight"]),
        "training": given.get("training", given.get("train", True)),
        "momentum": given.get("momentum", given.get("exponential_average_factor", 0.1)),
        "eps": given.get("eps", given.get("epsilon")),
        "cudnn_enabled": True,
    }


def _group_norm(forward: str, given: Arguments) -> tuple[str, Arguments]:
    return "aten.group_norm.default", {
        "num_groups": given["group"],
        "bias": given.get("bias", given["weight"]),
    }


def _adaptive_pool(forward: str, given: Arguments) -> tuple[str, Arguments]:
    return f"aten.{forward}.default", {"output_size": list(given["grad_output"].shape[-int(forward[-2]) :])}


_REWRITES: dict[str, Callable[[str, Arguments], tuple[str, Arguments]]] = {
    r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*": _attention,
    r"(native|cudnn|miopen)_batch_norm(_backward)?": _batch_norm,
    r"native_group_norm(_backward)?": _group_norm,
    r"native_layer_norm(_backward)?": lambda *_: ("aten.layer_norm.default", {}),
    r"matmul_backward": lambda *_: ("aten.matmul.default", {}),
    r"linear_backward": lambda _, given: ("aten.linear.default", {"input": given["self"]}),
    r"log_sigmoid_(for|back)ward": lambda *_: ("aten.log_sigmoid.default", {}),
    r"max_pool[23]d_with_indices_backward": lambda forward, _: (f"aten.{forward}.default", {}),
    r"adaptive_max_pool[23]d_backward": _adaptive_pool,
}
